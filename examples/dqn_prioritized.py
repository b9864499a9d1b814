"""Double DQN in plain PyTorch, on prioritized n-step replay: `python examples/dqn_prioritized.py`."""

import copy
import statistics

import gymnasium
import torch
from torch import nn

from canter import NStepBuffer, PrioritizedReplayBuffer, RlHandle, double_dqn_loss

GAMMA, BATCH_SIZE, LEARNING_STARTS, TRAIN_EVERY, SYNC_EVERY = 0.99, 128, 1000, 4, 200


def train(total_steps: int = 30_000, seed: int = 0, device: str = "cpu") -> list[float]:
    """Learn CartPole, and give the return of each training episode."""
    torch.manual_seed(seed)
    env = gymnasium.make("CartPole-v1")
    env.action_space.seed(seed)
    q = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)).to(device)
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), 2e-3)
    handle = RlHandle(device, seed, backend="torch")
    replay = PrioritizedReplayBuffer(50_000, env.observation_space, env.action_space, handle=handle)
    n_step = NStepBuffer(5, GAMMA)

    obs, returns = env.reset(seed=seed)[0], [0.0]
    for step in range(total_steps):
        progress = step / total_steps
        if torch.rand(()) < max(0.02, 1 - 5 * progress):
            action = env.action_space.sample()
        else:
            with torch.no_grad():
                action = q(torch.as_tensor(obs, device=device)).argmax().item()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        for transition in n_step.push(obs, action, reward, next_obs, terminated, truncated):
            replay.push_transition(transition)
        obs, returns[-1] = next_obs, returns[-1] + reward
        if terminated or truncated:
            obs = env.reset()[0]
            returns.append(0.0)

        if step >= LEARNING_STARTS and step % TRAIN_EVERY == 0:
            replay.beta = 0.4 + 0.6 * progress
            batch = replay.sample(BATCH_SIZE)
            q_taken = q(batch.obs).gather(1, batch.action[:, None])[:, 0]
            with torch.no_grad():
                next_qs = q(batch.next_obs), target(batch.next_obs)
            # Each transition has its own discount: near an episode's end it sums fewer steps.
            loss, td_errors = double_dqn_loss(
                q_taken, batch.reward, *next_qs, batch.terminated, gamma=batch.discount, weights=batch.weights
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            replay.update_priorities(batch.indices, td_errors)
        if step % SYNC_EVERY == 0:
            target.load_state_dict(q.state_dict())
    return returns[:-1]


if __name__ == "__main__":
    torch.set_num_threads(1)
    returns = train()
    print(f"Mean return: {statistics.mean(returns[:10]):.0f} at first, {statistics.mean(returns[-10:]):.0f} at last")

"""PPO on CartPole in plain PyTorch, with Canter's envs, rollout buffer, distribution and loss."""

from collections import deque

import gymnasium
import numpy as np
import torch
from torch import nn

from canter import CategoricalPolicy, RlHandle, RolloutBuffer, VecEnv, normalize_advantages, ppo_loss

N_ENVS, N_STEPS, EPOCHS, BATCH_SIZE, LEARNING_RATE = 8, 128, 10, 256, 2e-3


def mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


def train(iterations: int = 60, seed: int = 0, device: str = "cpu") -> float:
    """Returns the mean return of the last 20 episodes."""
    torch.manual_seed(seed)
    handle = RlHandle(device, seed, backend="torch")
    envs = VecEnv([gymnasium.make("CartPole-v1") for _ in range(N_ENVS)])
    rollout = RolloutBuffer(N_STEPS, N_ENVS, envs.observation_space, envs.action_space, handle=handle)
    actor, critic = mlp(4, 2).to(device), nn.Sequential(mlp(4, 1), nn.Flatten(0)).to(device)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, iterations)
    obs = torch.as_tensor(envs.reset_all(seed), device=device)
    running, finished = np.zeros(N_ENVS), deque(maxlen=20)

    for iteration in range(1, iterations + 1):
        rollout.reset()
        with torch.no_grad():
            while not rollout.is_full:
                action, log_prob = CategoricalPolicy(actor(obs)).sample_and_log_prob(handle)
                step = envs.step(action.cpu().numpy())
                rollout.append(
                    obs=obs,
                    action=action,
                    reward=step.rewards,
                    value=critic(obs),
                    # At a time limit, step.obs is already the next episode's.
                    next_value=critic(torch.as_tensor(step.final_obs, device=device)),
                    log_prob=log_prob,
                    terminated=step.terminated,
                    truncated=step.truncated,
                )
                obs = torch.as_tensor(step.obs, device=device)
                running += step.rewards
                finished.extend(running[step.dones])
                running[step.dones] = 0
        rollout.finalize(gamma=0.98, lam=0.8)

        for _ in range(EPOCHS):
            for batch in rollout.minibatches(BATCH_SIZE):
                policy, advantages = CategoricalPolicy(actor(batch.obs)), normalize_advantages(batch.advantages)
                log_probs, values = policy.log_prob(batch.action), critic(batch.obs)
                loss = ppo_loss(log_probs, batch.log_prob, advantages, values, batch.returns, policy.entropy())
                optimizer.zero_grad()
                loss.total.backward()
                optimizer.step()
        schedule.step()
        if iteration % 10 == 0:
            print(f"{iteration * N_STEPS * N_ENVS:>7,} steps: mean return {np.mean(finished):.0f}")

    envs.close()
    return float(np.mean(finished))


if __name__ == "__main__":
    torch.set_num_threads(1)  # Networks this small run faster on one.
    train(device="cuda" if torch.cuda.is_available() else "cpu")

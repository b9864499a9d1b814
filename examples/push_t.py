"""Compares Diffusion Policy with behavior cloning on the Push-T demonstrations: `python examples/push_t.py FILE.npz`.

The file holds `state`, `action` and `episode_ends` of the data of Chi et al. (arXiv:2303.04137).
"""

import sys

import numpy as np

from canter import Dataset, Trainer, load_dataset

RATE = {"start": 3e-3, "end": 1e-4}
CONFIGS = {
    "bc": {"hidden_sizes": [128, 128]},
    "diffusion": {"horizon": 8, "n_action_steps": 1, "channels": [24, 48], "hidden_sizes": [128], "batch_size": 64},
}


def action_error(trainer: Trainer, episodes: list[tuple[np.ndarray, np.ndarray]]) -> float:
    """The mean distance from the person's action, when the policy is shown the person's episode step by step."""
    policy, distances = trainer.policy(), []
    for observations, actions in episodes:
        policy.reset()
        distances += [np.linalg.norm(policy.act(obs) - shown) for obs, shown in zip(observations, actions, strict=True)]
    return float(np.mean(distances))


def main(file: str, updates: int = 10_000) -> dict[str, float]:
    data = load_dataset(file)
    starts = np.cumsum(data.episode_lengths)[:-1]
    episodes = list(zip(np.split(data.observations, starts), np.split(data.actions, starts), strict=True))
    held_out, kept = episodes[::10], np.repeat(np.arange(data.n_episodes) % 10 > 0, data.episode_lengths)
    ends = (data.terminated | data.truncated)[kept]
    training = Dataset.from_arrays(data.observations[kept], data.actions[kept], None, np.zeros_like(ends), ends)
    errors = {}
    for name, config in CONFIGS.items():
        config = config | {"total_timesteps": updates, "learning_rate": RATE, "validation_percent": 0}
        trainer = Trainer(name, config=config, dataset=training)
        trainer.train()
        errors[name] = action_error(trainer, held_out)
    return errors


if __name__ == "__main__":
    print(main(sys.argv[1]))

"""Scoring a policy on whole episodes."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass

import numpy as np

from canter.envs.vec_env import HostEnvs
from canter.errors import NonFiniteError
from canter.inference.policy import Policy


@dataclass(frozen=True)
class Evaluation(Mapping[str, float]):
    """Undiscounted episode returns, in the env's own units. Read a field as an attribute or as a key."""

    mean_reward: float
    std_reward: float
    min_reward: float
    max_reward: float
    mean_length: float
    n_episodes: int

    def __getitem__(self, name: str) -> float:
        return asdict(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(asdict(self))

    def __len__(self) -> int:
        return len(asdict(self))


def evaluate(policy: Policy, envs: HostEnvs, n_episodes: int, seed: int, max_steps: int) -> Evaluation:
    """Episode i starts from `seed + i`. Each env plays one episode for each round, so short ones gain no weight."""
    rounds = [
        _play_round(policy, envs, min(envs.n_envs, n_episodes - done), seed + done, max_steps)
        for done in range(0, n_episodes, envs.n_envs)
    ]
    returns, lengths = (np.concatenate(part) for part in zip(*rounds, strict=True))
    statistics = (returns.mean(), returns.std(), returns.min(), returns.max(), lengths.mean())
    mean, std, low, high, length = map(float, statistics)
    return Evaluation(mean, std, low, high, length, n_episodes)


def _play_round(policy: Policy, envs: HostEnvs, n: int, seed: int, max_steps: int) -> tuple[np.ndarray, np.ndarray]:
    policy.reset()
    obs, rewards = envs.reset_all(seed), np.zeros(envs.n_envs)
    returns, lengths, playing = np.zeros(envs.n_envs), np.zeros(envs.n_envs, int), np.arange(envs.n_envs) < n
    while playing.any() and lengths.max() < max_steps:
        counted = playing if envs.resetting is None else playing & ~envs.resetting
        step = envs.step(policy.act_on_whole(obs, rewards))
        obs, rewards = step.obs, step.rewards
        if not np.isfinite(rewards[counted]).all():
            raise NonFiniteError(
                f"A reward was NaN or infinite at step {lengths.max() + 1:,} of an evaluation episode."
            )
        returns[counted] += rewards[counted]
        lengths += counted
        playing = playing & ~step.dones
    if playing.any():
        warnings.warn(f"Evaluation cut off episodes that had not ended after max_steps={max_steps:,}.", stacklevel=5)
    return returns[:n], lengths[:n]

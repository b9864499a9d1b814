"""Scoring a policy on whole episodes."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass

import numpy as np

from canter.envs.vec_env import HostEnvs
from canter.errors import NonFiniteError
from canter.inference.playing import Player, rounds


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


def evaluate(policy: Player, envs: HostEnvs, n_episodes: int, seed: int, max_steps: int) -> Evaluation:
    played = []
    for round_ in rounds(policy, envs, n_episodes, seed, max_steps):
        for _ in round_.moves():
            if not np.isfinite(round_.returns).all():
                raise NonFiniteError(
                    f"A reward was NaN or infinite at step {round_.lengths.max():,} of an evaluation episode."
                )
        played.append((round_.returns, round_.lengths, round_.cut_off))
    returns, lengths, cut_off = map(np.concatenate, zip(*played, strict=True))
    if cut_off.any():
        warnings.warn(f"Evaluation cut off episodes that had not ended after max_steps={max_steps:,}.", stacklevel=3)
    statistics = (returns.mean(), returns.std(), returns.min(), returns.max(), lengths.mean())
    mean, std, low, high, length = map(float, statistics)
    return Evaluation(mean, std, low, high, length, n_episodes)

"""Reads an episode's true return from the env's recorder, since outer wrappers may change its rewards or its end."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium import wrappers

from canter.envs.values import BadValue, as_reward
from canter.envs.wrappers import is_monitor, keeps_rewards, layers

EPISODE = "episode"
Recorded: TypeAlias = Mapping[int, float | None]
"""For envs whose episode ends in a step: the return on record, or None if the game goes on with another life."""


def return_in(info: Any) -> float | None:
    """The return in `info["episode"]["r"]`, where `RecordEpisodeStatistics` and `Monitor` write it, or None."""
    record = info.get(EPISODE) if isinstance(info, Mapping) else None
    with contextlib.suppress(BadValue):  # Then the env means something else by it.
        return as_reward(record["r"]) if isinstance(record, Mapping) and "r" in record else None
    return None


def has_recorder(env: Any) -> bool:
    return any(map(is_recorder, layers(env)))


def is_recorder(layer: Any) -> bool:
    return isinstance(layer, wrappers.RecordEpisodeStatistics) or is_monitor(layer)


def return_so_far(env: Any) -> float | None:
    """The recorded return of the env's current episode, or None if no wrapper may have changed its rewards."""
    return ReturnReader(env).total


class ReturnReader:
    """Reads one env's recorder itself, since that writes nothing when a wrapper around it ends the episode.

    It is made as an episode ends, since a wrapper may put in a new env, with a new recorder, at any reset.
    """

    def __init__(self, env: Any) -> None:
        self._env, chain = env, list(layers(env))
        places = [place for place, layer in enumerate(chain) if is_recorder(layer)]
        self._recorder = chain[places[-1]] if places else None
        # Then the rewards are the true ones, and a recorder may sum them less exactly.
        self._is_needless = bool(places) and all(map(keeps_rewards, chain[: places[-1]]))
        self.total: float | None
        self.total, self._length = self._so_far() if places and not self._is_needless else (None, 0)

    def after_reset(self, index: int, info: Any, terminated: bool) -> Recorded:
        if self._is_needless:
            return {}
        written = return_in(info)
        if self._recorder is None:
            return {} if written is None else {index: written}
        is_replaced = not any(layer is self._recorder for layer in layers(self._env))
        if written is not None or is_replaced or self._so_far()[1] < self._length:
            return {index: self.total}
        return {index: None} if terminated else {}

    def _so_far(self) -> tuple[float, int]:
        recorder: Any = self._recorder
        if is_monitor(recorder):
            return math.fsum(recorder.rewards), len(recorder.rewards)
        return as_reward(recorder.episode_returns), recorder.episode_lengths


def true_ends(recorded: Recorded, ended: np.ndarray, returns: np.ndarray) -> np.ndarray:
    """Which of the episodes that `ended` ended a whole game, not a life. Writes recorded returns into `returns`."""
    if recorded:
        ended = ended.copy()
    for index, total in recorded.items():
        if index < len(ended) and ended[index]:
            if total is None:
                ended[index] = False
            else:
                returns[index] = total
    return ended

"""An episode's true return: the one that the env records, where wrappers may have changed its rewards or its end."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium import wrappers

from canter.envs.values import as_reward
from canter.envs.wrappers import is_monitor, keeps_rewards, layers

EPISODE = "episode"
Recorded: TypeAlias = Mapping[int, float | None]
"""For envs whose episode ends in a step: the return on record, or None if the game goes on with another life."""


def return_in(info: Any) -> float | None:
    """As Gymnasium's `RecordEpisodeStatistics` and Stable-Baselines3's `Monitor` write it."""
    record = info.get(EPISODE) if isinstance(info, Mapping) else None
    return as_reward(record["r"]) if isinstance(record, Mapping) and "r" in record else None


def has_recorder(env: Any) -> bool:
    return any(map(_is_recorder, layers(env)))


def _is_recorder(layer: Any) -> bool:
    return isinstance(layer, wrappers.RecordEpisodeStatistics) or is_monitor(layer)


class ReturnReader:
    """Reads one env's recorder itself, since that writes nothing when a wrapper around it ends the episode."""

    def __init__(self, env: Any) -> None:
        chain = list(layers(env))
        places = [place for place, layer in enumerate(chain) if _is_recorder(layer)]
        self._recorder = chain[places[-1]] if places else None
        # Then the rewards are the true ones, and a recorder may sum them less exactly.
        self._is_needless = bool(places) and all(map(keeps_rewards, chain[: places[-1]]))

    def before_reset(self) -> None:
        if self._recorder and not self._is_needless:
            self._at_end = self._so_far()

    def after_reset(self, index: int, info: Any, terminated: bool) -> Recorded:
        if self._is_needless:
            return {}
        written = return_in(info)
        if self._recorder is None:
            return {} if written is None else {index: written}
        total, length = self._at_end
        if written is not None or self._so_far()[1] < length:
            return {index: total}
        return {index: None} if terminated else {}

    def _so_far(self) -> tuple[float, int]:
        recorder: Any = self._recorder
        if is_monitor(recorder):
            return math.fsum(recorder.rewards), len(recorder.rewards)
        return as_reward(recorder.episode_returns), recorder.episode_lengths


def true_ends(recorded: Recorded, ended: np.ndarray, returns: np.ndarray) -> np.ndarray:
    """Which of the episodes that `ended` are over. Where one has a return on record, that is put in `returns`."""
    if recorded:
        ended = ended.copy()
    for index, total in recorded.items():
        if index < len(ended) and ended[index]:
            if total is None:
                ended[index] = False
            else:
                returns[index] = total
    return ended

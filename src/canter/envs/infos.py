"""The numbers that an env reports in the `info` of an episode's last step."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from canter.envs.values import BadValue, as_reward
from canter.team import OWN_RETURNS

SUCCESS = "is_success"
Reported: TypeAlias = Mapping[int, dict[str, float]]
"""For envs whose episode ends in a step: the numbers that were asked for, if its info has any."""
_ENDS_BEFORE_DOUBT = 10


class InfoReader:
    """Reads `keys` and `is_success` from infos. With `warns`, it warns if the first episodes all lack a key."""

    def __init__(self, keys: Sequence[str] = (), warns: bool = False) -> None:
        self.keys = tuple(keys)
        self._unseen, self._n_ends = set(keys) if warns else set(), 0

    def read(self, index: int, info: Mapping[str, Any]) -> Reported:
        if not self.keys and SUCCESS not in info:
            return {}
        found = {}
        for key in (*self.keys, SUCCESS):
            if (value := entry_of(info, key)) is None:
                continue
            try:
                found[key] = as_reward(value)
            except BadValue:
                if key in self.keys:
                    raise BadValue(f"info[{key!r}] must be one number to be reported, got {value!r}.") from None
        if self._unseen:
            self._doubt(found, info)
        return {index: {key: value for key, value in found.items() if math.isfinite(value)}}

    def _doubt(self, found: Mapping[str, float], info: Mapping[str, Any]) -> None:
        self._unseen, self._n_ends = self._unseen - found.keys(), self._n_ends + 1
        if self._unseen and self._n_ends == _ENDS_BEFORE_DOUBT:
            message = f"No episode has yet ended with {sorted(self._unseen)} in its info. The last had {list(info)}."
            warnings.warn(message, stacklevel=1)


def entry_of(info: Any, key: str) -> Any:
    """The value of `key` in `info`, or None. A dot in the key leads into a nested dict."""
    if not isinstance(info, Mapping):
        return None
    outer, dot, inner = key.partition(".")
    return info[key] if key in info else entry_of(info.get(outer), inner) if dot else None


def column_of(episodes: Sequence[Mapping[str, float]], key: str) -> np.ndarray:
    """Each episode's value, or NaN. A missing flag counts as 0, since envs often set one only when it is true."""
    values = np.array([episode.get(key, math.nan) for episode in episodes])
    given = values[~np.isnan(values)]
    is_flag = given.size and not key.startswith(OWN_RETURNS) and ((given == 0) | (given == 1)).all()
    return np.nan_to_num(values) if is_flag or (given.size and key == SUCCESS) else values


def means_of(columns: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Each column's mean over the episodes that have a value, by metric name."""
    names = {key: key if key.startswith(OWN_RETURNS) else f"info/{key}" for key in columns} | {SUCCESS: "success_rate"}
    return {names[key]: float(np.nanmean(x)) for key, x in columns.items() if not np.isnan(x).all()}


def reported_at(ended: np.ndarray, infos: Mapping[str, np.ndarray]) -> dict[int, dict[str, float]]:
    """The finite info values of each env that has `ended`, by env index. Each array of `infos` is `[n_envs]`."""
    indices = np.flatnonzero(ended).tolist() if infos else ()
    return {index: {key: float(x[index]) for key, x in infos.items() if np.isfinite(x[index])} for index in indices}

"""Encoding observations and actions as unit-free vectors."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from canter.spaces import leaves
from canter.steps import Tree

_MOST_OPTIONS, _MOST_IN_ALL = 256, 2048
_HEAVY = 5


def split(space: Space, rows: Tree) -> tuple[np.ndarray, np.ndarray]:
    """The discrete and the continuous entries of each row, both as `[n, entries]`."""
    parts = [(isinstance(leaf, spaces.Box), np.reshape(x, (len(x), -1))) for leaf, x in leaves(space, rows)]

    def joined(real: bool, dtype: Any) -> np.ndarray:
        found = [x for is_real, x in parts if is_real == real]
        return np.concatenate([np.zeros((len(parts[0][1]), 0)), *found], axis=1, dtype=dtype, casting="unsafe")

    return joined(False, np.int64), joined(True, np.float64)


def coder(space: Space, like: Tree) -> Callable[[Tree], np.ndarray]:
    """An encoder: discrete entries become one-hot, and the rest are scaled as in `like`, with outliers squashed."""
    choices, reals = split(space, like)
    most = min(_MOST_OPTIONS, _MOST_IN_ALL // max(choices.shape[1], 1) + 1)  # Rarer options pass for one.
    counted = (np.unique(column, return_counts=True) for column in choices.T)
    options = [values[np.argsort(-counts, kind="stable")[:most]] for values, counts in counted]
    # Where a few huge values set the spread, as with money, the rest would be one point. Those go on a log scale.
    spread, median = spread_of(reals), np.median(reals, axis=0)
    typical = np.median(np.abs(reals - median), axis=0)
    is_heavy = (typical > 0) & (spread > _HEAVY * typical)
    centre, knee = np.where(is_heavy, median, reals.mean(axis=0)), np.where(is_heavy, typical, 3 * spread)
    gain = np.where(is_heavy, 1 / spread_of(np.arcsinh((reals - centre) / knee)), 3)

    def encode(rows: Tree) -> np.ndarray:
        choices, reals = split(space, rows)
        hot = [column[:, None] == values for column, values in zip(choices.T, options, strict=True)]
        return np.concatenate([*hot, gain * np.arcsinh((reals - centre) / knee)], axis=1, dtype=np.float32)

    return encode


def spread_of(columns: np.ndarray) -> np.ndarray:
    """The standard deviation of each; for a constant one, a hundredth of its size."""
    size = np.abs(columns[0])
    return np.where(np.ptp(columns, axis=0) > 0, columns.std(axis=0), np.where(size > 0, size, 1) / 100)

"""Inferring spaces from data, and converting data to given spaces."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from canter.data.rows import first_row, is_fraction, map_rows, show
from canter.errors import DatasetError
from canter.spaces import leaves
from canter.steps import Tree

# Rounding in a file can leave an action this far past its bound, relative to the bound.
_ROUNDING = 1e-5


def infer_observations(observations: Tree, finals: Tree) -> Space:
    return _as_space(map_rows(_observation_leaf, observations, finals))


def infer_actions(actions: Tree) -> Space:
    """The action space. Continuous actions are bounded by their range in the data: no more is known to be allowed."""
    return _as_space(map_rows(_action_leaf, actions))


def _as_space(tree: Tree) -> Space:
    if isinstance(tree, dict):
        return spaces.Dict({key: _as_space(part) for key, part in tree.items()})
    return spaces.Tuple(map(_as_space, tree)) if isinstance(tree, tuple) else tree


def _observation_leaf(rows: np.ndarray, finals: np.ndarray) -> Space:
    shape = rows.shape[1:] or (1,)
    if rows.dtype == bool:
        return spaces.MultiBinary(shape)
    if rows.dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, shape, np.result_type(rows, np.float32).type)
    if rows.ndim == 1:
        return _action_leaf(np.array([rows.min(), rows.max(), finals.min(), finals.max()]))
    return spaces.Box(np.iinfo(rows.dtype).min, np.iinfo(rows.dtype).max, shape, rows.dtype.type)


def _action_leaf(rows: np.ndarray) -> Space:
    low, high = np.atleast_1d(rows.min(axis=0), rows.max(axis=0))
    if rows.dtype.kind == "f":
        dtype = np.result_type(rows, np.float32)
        return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype.type)
    if rows.dtype == bool:
        return spaces.Discrete(2) if low.size == 1 else spaces.MultiBinary(low.shape)
    start = np.minimum(low.astype(np.int64), 0)
    sizes = high.astype(np.int64) - start + 1
    return (
        spaces.Discrete(sizes.item(), start=start.item()) if low.size == 1 else spaces.MultiDiscrete(sizes, start=start)
    )


def widest(alike: Sequence[Any]) -> Space:
    """The smallest space that holds each of these, which have one `outline`."""
    first = alike[0]
    if isinstance(first, spaces.Dict):
        return spaces.Dict({key: widest([space[key] for space in alike]) for key in first.spaces})
    if isinstance(first, spaces.Tuple):
        return spaces.Tuple(widest(parts) for parts in zip(*alike, strict=True))
    if isinstance(first, spaces.MultiBinary):
        return first
    limits = np.array([limit for space in alike for limit in _limits(space)])
    if isinstance(first, spaces.Box):
        return spaces.Box(limits.min(axis=0), limits.max(axis=0), dtype=limits.dtype.type)
    return _action_leaf(limits)


def outline(space: Space, exact: bool) -> Any:
    """What two spaces must share to hold the same data: kinds and shapes, and if `exact` their options and bounds."""
    if isinstance(space, spaces.Dict):
        return {key: outline(part, exact) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return [outline(part, exact) for part in space.spaces]
    limits = [np.float32(limit).tolist() for limit in _limits(space)] if exact else None
    is_pixels = isinstance(space, spaces.Box) and space.dtype == np.uint8
    return type(space).__name__, space.shape, is_pixels, limits


def holds(space: Space, other: Space, real_bounds: bool) -> bool:
    """Whether all that is in `other` is in `space`. Without `real_bounds`, any two Boxes of one shape are alike."""
    if outline(space, exact=False) != outline(other, exact=False):
        return False
    for (outer,), (inner,) in zip(leaves(space), leaves(other), strict=True):
        (low, high), (inner_low, inner_high) = (map(np.float32, _limits(leaf)) for leaf in (outer, inner))
        if (real_bounds or not isinstance(outer, spaces.Box)) and np.any((inner_low < low) | (inner_high > high)):
            return False
    return True


def fit(name: str, space: Space, rows: Tree, bounds: Literal["ignore", "clip", "refuse"] = "ignore") -> Tree:
    """`rows` in the shapes and dtypes of `space`. `bounds` is for a Box: a choice must always be one of its options."""
    leaves(space)
    if isinstance(space, spaces.Dict) and isinstance(rows, Mapping) and rows.keys() == space.spaces.keys():
        return {key: fit(f"{name}[{key!r}]", space[key], rows[key], bounds) for key in sorted(rows)}
    if isinstance(space, spaces.Tuple) and isinstance(rows, tuple) and len(rows) == len(space):
        return tuple(fit(f"{name}[{index}]", space[index], part, bounds) for index, part in enumerate(rows))
    if space.shape is None or not isinstance(rows, np.ndarray) or not _can_take(space.shape, rows.shape[1:]):
        raise DatasetError(f"{name} has rows of shape {map_rows(lambda x: x.shape[1:], rows)}, unlike {space}.")
    rows, dtype, (low, high) = rows.reshape(-1, *space.shape), np.dtype(space.dtype), _limits(space)

    def fault(is_bad: Callable[[np.ndarray], np.ndarray]) -> str | None:
        row = first_row(is_bad, rows)
        return None if row is None else f"{name} is {show(rows[row])} in row {row}, which is outside {space}."

    if rows.dtype == np.uint8 and dtype.kind == "f":
        bounds = "refuse"  # Raw pixels must not pass for scaled ones.
    if dtype.kind != "f":
        if isinstance(space, spaces.Box) and dtype.kind != "b" and bounds == "ignore":
            low, high = np.iinfo(dtype.name).min, np.iinfo(dtype.name).max
        if found := fault(lambda x: (x < low) | (x > high) | (x.dtype.kind == "f" and is_fraction(x))):
            raise DatasetError(found)
    elif bounds != "ignore" and fault(lambda x: (x < low) | (x > high)):
        slack_low, slack_high = (_ROUNDING * np.maximum(1, np.abs(limit)) for limit in (low, high))
        if found := fault(lambda x: (x < low - slack_low) | (x > high + slack_high)):
            if bounds == "refuse":
                raise DatasetError(found)
            warnings.warn(f"{found} All such actions are clipped.", stacklevel=4)
        rows = np.clip(rows, low, high)
    return rows.astype(dtype, copy=False)


def _can_take(shape: tuple[int, ...], found: tuple[int, ...]) -> bool:
    """A flat row takes any shape of its size. Two axes or more are never rearranged, which would scramble an image."""
    return found == shape or (len(found) <= 1 and math.prod(found) == math.prod(shape))


def _limits(leaf: Any) -> tuple[Any, Any]:
    if isinstance(leaf, spaces.Box):
        return leaf.low, leaf.high
    if isinstance(leaf, spaces.MultiBinary):
        return 0, 1
    return leaf.start, leaf.start + (leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec) - 1

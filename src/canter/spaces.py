"""Walking Gymnasium spaces, which may nest Dict and Tuple, and writing them as JSON."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from canter.errors import DimensionMismatch, EnvError

MASK = "action_mask"
_LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def map_space(fn: Callable[..., Any], space: Space, *values: Any) -> Any:
    """`fn(leaf_space, *leaf_values)` for each leaf, in the space's structure. Dict keys go in sorted order."""
    if type(space) in _LEAF_SPACES:  # Env steps come through here, and isinstance is slow on Dict and Tuple.
        return fn(space, *values)
    if isinstance(space, spaces.Dict):
        parts = space.spaces
        for value in values:
            if not (type(value) is dict or isinstance(value, Mapping)) or not value.keys() >= parts.keys():
                found = f"the keys {list(value)}" if isinstance(value, Mapping) else type(value).__name__
                raise DimensionMismatch(f"A Dict space needs the keys {list(parts)}, got {found}.")
        if len(values) == 1:  # Unpacking would take most of the time.
            return {key: map_space(fn, parts[key], values[0][key]) for key in sorted(parts)}
        return {key: map_space(fn, parts[key], *[value[key] for value in values]) for key in sorted(parts)}
    if isinstance(space, spaces.Tuple):
        for value in values:
            if not hasattr(value, "__len__") or len(value) != len(space):
                raise DimensionMismatch(f"A Tuple space needs {len(space)} parts, got {value!r}.")
        return tuple([map_space(fn, *part) for part in zip(space.spaces, *values, strict=True)])
    if not isinstance(space, _LEAF_SPACES):
        raise EnvError(
            f"{space!r} is not a supported space. Use Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple "
            "of them."
        )
    return fn(space, *values)


def leaves(space: Space, *values: Any) -> list[tuple[Any, ...]]:
    """`(leaf_space, *leaf_values)` for each leaf, in the order of `map_space`."""
    if type(space) in _LEAF_SPACES:
        return [(space, *values)]
    found: list[tuple[Any, ...]] = []
    map_space(lambda *leaf: found.append(leaf), space, *values)
    return found


def entry_paths(space: Space) -> dict[str, tuple[Any, ...]]:
    """The keys that lead to each entry of nested Dicts, by its name: those keys, joined by dots."""
    parts = space.spaces if isinstance(space, spaces.Dict) else {}
    inner = {f"{key}.{name}": (key, *path) for key in parts for name, path in entry_paths(parts[key]).items()}
    return inner | {str(key): (key,) for key in parts}


def only_entries(space: Space, paths: Collection[tuple[Any, ...]]) -> Space:
    """Nested Dicts with just the entries that `paths` lead to, each in its place."""
    if () in paths:
        return space
    assert isinstance(space, spaces.Dict)
    below = {key: [path[1:] for path in paths if path[0] == key] for key in space.spaces}
    return spaces.Dict([(key, only_entries(space[key], rest)) for key, rest in below.items() if rest])


def choice_sizes(leaf: Space) -> list[int]:
    """The number of options in each entry of a leaf space; none for a Box."""
    if isinstance(leaf, spaces.Discrete):
        return [int(leaf.n)]
    if isinstance(leaf, spaces.MultiDiscrete):
        return leaf.nvec.ravel().tolist()
    return [2] * math.prod(leaf.shape) if isinstance(leaf, spaces.MultiBinary) else []


def has_choices(space: Space) -> bool:
    return any(not isinstance(leaf, spaces.Box) for (leaf,) in leaves(space))


def whole_range(leaf: Any) -> tuple[Any, Any]:
    """The least and the greatest value of an integer space. For a Box that is the dtype's range, not its bounds."""
    if isinstance(leaf, spaces.Discrete):
        return int(leaf.start), int(leaf.start) + int(leaf.n) - 1
    if isinstance(leaf, spaces.MultiDiscrete):
        return leaf.start, leaf.start + (leaf.nvec - 1)
    if isinstance(leaf, spaces.MultiBinary) or leaf.dtype == bool:
        return 0, 1
    return np.iinfo(leaf.dtype).min, np.iinfo(leaf.dtype).max


def text_entries(space: Space) -> list[str]:
    """The keys, in nested Dicts, of entries that hold text."""
    parts = space.spaces.items() if isinstance(space, spaces.Dict) else ()
    return [name for key, part in parts for name in ([key] if _is_text(part) else text_entries(part))]


def without_text(space: Space) -> Space:
    """The space without the text entries of a Dict, which a policy cannot read, unless nothing else would be left."""
    if not text_entries(space) or _is_text(space):
        return space
    assert isinstance(space, spaces.Dict)
    return spaces.Dict([(key, without_text(part)) for key, part in space.spaces.items() if not _is_text(part)])


def _is_text(space: Space) -> bool:
    if isinstance(space, spaces.Dict):
        return bool(space.spaces) and all(map(_is_text, space.spaces.values()))
    return space.dtype is not None and space.dtype.kind == "U"


def split_mask(space: Space, obs: Any) -> tuple[Any, Any]:
    """An observation as `space` declares it, and the action mask that came in it undeclared, or else None."""
    is_dict = isinstance(space, spaces.Dict)
    if not isinstance(obs, Mapping) or MASK not in obs or (is_dict and MASK in space.spaces):  # type: ignore[attr-defined]
        return obs, None
    rest = {key: part for key, part in obs.items() if key != MASK}
    is_nested = len(rest) == 1 and not (is_dict and rest.keys() >= space.spaces.keys())  # type: ignore[attr-defined]
    return next(iter(rest.values())) if is_nested else rest, obs[MASK]


def space_to_json(space: Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": [[key, space_to_json(space[key])] for key in sorted(space.spaces)]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "spaces": [space_to_json(part) for part in space.spaces]}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "shape": list(space.shape)}
    assert isinstance(space, spaces.Box)
    low, high = (_bound_to_json(bound) for bound in (space.low, space.high))
    return {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype), "low": low, "high": high}


def _bound_to_json(bound: np.ndarray) -> list[Any]:
    """One value if all are alike. JSON has no infinity, so that is written as text."""
    values = bound.ravel()[:1] if len(np.unique(bound)) == 1 else bound.ravel()
    return [value if np.isfinite(value) else str(value) for value in values.tolist()]


def space_from_json(data: Mapping[str, Any]) -> Space:
    match data["type"]:
        case "Dict":
            return spaces.Dict({key: space_from_json(part) for key, part in data["spaces"]})
        case "Tuple":
            return spaces.Tuple(map(space_from_json, data["spaces"]))
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], start=data["start"])
        case "MultiBinary":
            return spaces.MultiBinary(data["shape"])
    dtype, shape = np.dtype(data["dtype"]), tuple(data["shape"])
    low, high = (np.resize(np.array(data[side], object).astype(dtype), shape) for side in ("low", "high"))
    return spaces.Box(low, high, shape, dtype.type)

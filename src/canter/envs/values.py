"""Checks and converts what a Python env returns. Any container or dtype is accepted, if a cast keeps the value."""

import reprlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from canter.arrays import framework_of
from canter.spaces import map_space, whole_range
from canter.steps import Tree


class BadValue(ValueError):
    """An env returned an invalid value. `index` is the env's place in its batch, if one env is to blame."""

    def __init__(self, message: str, index: int | None = None) -> None:
        super().__init__(message)
        self.index = index


def as_numbers(name: str, value: Any) -> np.ndarray:
    """A real NumPy array from a number, nested lists, or any framework's array."""
    if framework_of(value) == "torch":
        value = (value.float() if value.dtype == sys.modules["torch"].bfloat16 else value).numpy(force=True)
    try:
        x = np.asarray(value)
        if x.dtype.kind == "O" and not any(isinstance(entry, str | None) for entry in x.flat):
            x = x.astype(float)
    except (TypeError, ValueError, RuntimeError):
        x = np.asarray(None)
    if x.dtype.name == "bfloat16":
        return x.astype(np.float32)
    if x.dtype.kind not in "biuf":
        raise BadValue(f"{name} must hold real numbers, got {reprlib.repr(value)}.")
    return x


def without_tensors(value: Any) -> Any:
    """`value` with PyTorch tensors converted to NumPy arrays, also inside dicts and tuples."""
    if type(value) is np.ndarray or (torch := sys.modules.get("torch")) is None:
        return value
    if isinstance(value, Mapping):
        return {key: without_tensors(part) for key, part in value.items()}
    if type(value) is tuple:
        return tuple(map(without_tensors, value))
    return as_numbers("A tensor", value) if isinstance(value, torch.Tensor) else value


def as_leaf(leaf: Any, value: Any, leading: tuple[int, ...] = (), name: str = "its observation") -> np.ndarray:
    """`value` in the dtype of the space `leaf`. It may share memory with `value`."""
    x = as_numbers(name, value)
    if x.shape != leading + leaf.shape:
        raise BadValue(f"{name} has shape {x.shape}, but its space is {leaf}.")
    if leaf.dtype.kind != "f" and not (x.dtype == leaf.dtype and isinstance(leaf, spaces.Box)):
        low, high = whole_range(leaf)
        # As floats, the largest int64 rounds up to a number that int64 lacks.
        fits = (x >= low) & (x < high + 1.0) & (np.trunc(x) == x) if x.dtype.kind == "f" else (x >= low) & (x <= high)
        if not fits.all():
            place = tuple(np.argwhere(~fits)[0])
            raise BadValue(misfit(leaf, x[place].item(), name), int(place[0]) if leading else None)
    return x.astype(leaf.dtype, copy=False)


def misfit(leaf: Space, found: float, name: str = "its observation") -> str:
    """The error message for a number that an integer space cannot hold."""
    if not float(found).is_integer():
        return f"{name} holds {found:.7g}, but must hold whole numbers for {leaf}. Scaled values need a float Box."
    return f"{name} holds {int(found)}, which is outside its space, {leaf}."


def as_observations(space: Space, obs: Tree, n_envs: int) -> Tree:
    """A checked copy of a batch of observations."""
    return map_space(lambda leaf, x: as_leaf(leaf, x, (n_envs,)).copy(), space, obs)


def as_reward(value: Any) -> float:
    return float(_single("its reward", value))


def as_flag(name: str, value: Any) -> bool:
    """A checked bool. `name` is "terminated" or "truncated"."""
    if value is None or isinstance(value, str) or (flag := _single(name, value)) not in (0, 1):
        raise BadValue(not_a_flag(name, reprlib.repr(value)))
    return bool(flag)


def not_a_flag(name: str, found: str) -> str:
    return f"{name} must be True or False, got {found}."


def as_rewards(values: Any, n_envs: int) -> np.ndarray:
    if type(values) is np.ndarray and values.shape == (n_envs,) and values.dtype.kind in "biuf":
        return values.astype(float)
    return np.array(_each("the reward", values, n_envs, as_reward), float)


def as_flags(name: str, values: Any, n_envs: int) -> np.ndarray:
    if type(values) is np.ndarray and values.shape == (n_envs,) and values.dtype == bool:
        return values.copy()
    return np.array(_each(name, values, n_envs, lambda value: as_flag(name, value)), bool)


def _single(name: str, value: Any) -> Any:
    if (x := as_numbers(name, value)).size != 1:
        raise BadValue(f"{name} must be a single value, got {reprlib.repr(x.tolist())}.")
    return x.item()


def _each(name: str, values: Any, n_envs: int, convert: Callable[[Any], Any]) -> list[Any]:
    rows = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(rows, list | tuple) or len(rows) != n_envs:
        raise BadValue(f"{name} needs an entry for each of {n_envs} envs, got {reprlib.repr(rows)}.")
    converted = []
    for index, row in enumerate(rows):
        try:
            converted.append(convert(row))
        except BadValue as error:
            raise BadValue(str(error), index) from None
    return converted

"""What a buffer stores: a shape or a Gymnasium space as flat leaves, and values brought to the buffer's backend."""

import functools
import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from canter.arrays import Array, framework_of, is_readable
from canter.errors import DimensionMismatch, EnvError, InvalidHyperparameter
from canter.handle import RlHandle
from canter.primitives import checks
from canter.primitives.shapes import as_shape
from canter.spaces import leaves, map_space


class Leaf(NamedTuple):
    """One array of one step. `name` is for messages and saved state, as in "obs" or "obs.image".

    Integer storage takes only what it holds exactly. With `keeps_integers`, so does any storage that is given integers.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    keeps_integers: bool = False

    @property
    def n_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def scalar_leaf(name: str, dtype: type) -> Leaf:
    return Leaf(name, (), np.dtype(dtype))


class Field:
    """An observation or an action. An int or a tuple means float32; a space keeps its dtypes and its nesting."""

    def __init__(self, name: str, shape: Any) -> None:
        self._nesting = shape if isinstance(shape, spaces.Dict | spaces.Tuple) else None
        if not isinstance(shape, spaces.Space):
            self.leaves = [Leaf(name, as_shape(f"{name}_shape", shape), np.dtype(np.float32), True)]
            return
        try:
            parts = zip(_names(name, shape), leaves(shape), strict=True)
        except EnvError as error:
            raise InvalidHyperparameter(f"{name}_shape: {error}") from None
        self.leaves = [Leaf(path, tuple(part.shape), np.dtype(part.dtype), True) for path, (part,) in parts]

    @property
    def is_nested(self) -> bool:
        return self._nesting is not None

    def flatten(self, value: Any) -> list[Any]:
        """The parts of `value`, in the order of `leaves`."""
        return [value] if self._nesting is None else [part for _, part in leaves(self._nesting, value)]

    def nest(self, parts: Iterable[Any]) -> Any:
        """The inverse of `flatten`. From an iterator it takes only its own parts."""
        remaining = iter(parts)
        return next(remaining) if self._nesting is None else map_space(lambda _: next(remaining), self._nesting)


def _names(name: str, space: spaces.Space) -> list[str]:
    if isinstance(space, spaces.Dict):
        return [path for key in sorted(space.spaces) for path in _names(f"{name}.{key}", space[key])]
    if isinstance(space, spaces.Tuple):
        return [path for index, part in enumerate(space.spaces) for path in _names(f"{name}.{index}", part)]
    return [name]


class Backend:
    """Makes and takes in arrays where `handle` says: NumPy arrays, or PyTorch tensors on its device."""

    def __init__(self, handle: RlHandle | None) -> None:
        if not isinstance(handle, RlHandle | None):
            raise InvalidHyperparameter(f"handle must be an RlHandle or None, got {handle!r}.")
        self.handle = handle or RlHandle()
        self.is_torch = self.handle.backend == "torch"

    def dtype(self, dtype: Any) -> Any:
        """The backend's name for a NumPy dtype."""
        return getattr(sys.modules["torch"], np.dtype(dtype).name) if self.is_torch else np.dtype(dtype)

    def check_fits(self, what: str, n_bytes: int) -> None:
        on_gpu = self.handle.sm_version is not None
        memory = sys.modules["torch"].cuda.get_device_properties(self.handle.device).total_memory if on_gpu else None
        checks.fits_in_memory(what, n_bytes, memory)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        if self.is_torch:
            return sys.modules["torch"].zeros(shape, dtype=self.dtype(dtype), device=self.handle.device)
        return np.zeros(shape, dtype)

    def full(self, shape: tuple[int, ...], value: float, dtype: Any) -> Array:
        if self.is_torch:
            return sys.modules["torch"].full(shape, value, dtype=self.dtype(dtype), device=self.handle.device)
        array = np.empty(shape, dtype)
        array.fill(value)  # A third of the cost of np.full.
        return array

    def arange(self, start: int, stop: int) -> Array:
        if self.is_torch:
            return sys.modules["torch"].arange(start, stop, device=self.handle.device)
        return np.arange(start, stop)

    def copy(self, x: Array) -> Array:
        return x.clone() if self.is_torch else x.copy()

    def accept(self, leaf: Leaf, value: Any, leading: tuple[int, ...] = ()) -> Array:
        """`value` as a detached array of the leaf's dtype and the shape `leading + leaf.shape`; maybe not a copy."""
        is_ready = type(value) is np.ndarray and value.dtype is leaf.dtype and value.shape == leading + leaf.shape
        if is_ready and not self.is_torch:
            return value
        is_tensor = type(value) is not np.ndarray and framework_of(value) == "torch"
        value = value.detach() if is_tensor else as_numbers(leaf.name, value)
        if value.shape != leading + leaf.shape:
            raise DimensionMismatch(f"{leaf.name} has shape {tuple(value.shape)}, but needs {leading + leaf.shape}.")
        if is_tensor and self.is_torch:
            check_held(leaf, value)
            return value.to(self.handle.device, self.dtype(leaf.dtype))
        if is_tensor:
            value = _on_host(value)
        if value.dtype != leaf.dtype:
            value = _cast(leaf, value)
        # PyTorch takes neither negative strides nor read-only memory.
        return sys.modules["torch"].from_numpy(value.copy()).to(self.handle.device) if self.is_torch else value

    def saved(self, state: Mapping[str, Any], leaf: Leaf, leading: tuple[int, ...] = ()) -> Array:
        """`accept` for the leaf's entry in a state dict."""
        if leaf.name not in state:
            raise DimensionMismatch(f"state needs the key {leaf.name!r}, but has {sorted(state)}.")
        return self.accept(leaf, state[leaf.name], leading)


def as_numbers(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise DimensionMismatch(f"{name} must be an array, got rows of unequal lengths.") from None
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise InvalidHyperparameter(f"{name} must hold real numbers, got {type(value).__name__} of {array.dtype}.")
    return array


def needs_check(leaf: Leaf, value: Array) -> bool:
    """Whether storing `value`, of any framework, could wrap or cut it in a way that the leaf refuses."""
    if not (leaf.keeps_integers or leaf.dtype.kind in "iu"):
        return False
    dtype = _numpy_dtype(value.dtype)
    if dtype.kind not in "iu":
        return leaf.dtype.kind in "iu" and dtype.kind != "b"
    if leaf.dtype.kind in "biu":
        return not np.can_cast(dtype, leaf.dtype)
    # Integers for float storage are too common to wait on a GPU for each, or to refuse under `jit`.
    return is_readable(value)


def check_held(leaf: Leaf, value: Array) -> None:
    """Refuse a `value` that the leaf would wrap or cut, and one that might be and cannot be read to tell."""
    if not needs_check(leaf, value):
        return
    is_traced = framework_of(value) == "jax" and isinstance(value, sys.modules["jax"].core.Tracer)
    if is_traced or not (is_readable(value) or _numpy_dtype(value.dtype).kind in "iu"):
        raise InvalidHyperparameter(
            f"{leaf.name} is stored as {leaf.dtype}, but got {value.dtype}, whose values cannot be checked "
            f"when traced or on a GPU. Cast it to {leaf.dtype}, or store it as {value.dtype}."
        )
    _cast(leaf, _on_host(value))


@functools.cache
def _numpy_dtype(dtype: Any) -> np.dtype:
    """Of any framework's dtype. Every float counts as float32, since NumPy lacks some."""
    name = str(dtype).removeprefix("torch.")
    return np.dtype(np.float32 if "float" in name else name)


def _on_host(value: Array) -> np.ndarray:
    if framework_of(value) != "torch":
        return np.asarray(value)
    return (value.float() if value.dtype == sys.modules["torch"].bfloat16 else value).cpu().numpy()


def _cast(leaf: Leaf, value: np.ndarray) -> np.ndarray:
    if not needs_check(leaf, value):
        return value.astype(leaf.dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = value.astype(leaf.dtype)
        # Compared with an integer, a float would be widened to float64, and the integer rounded to match.
        lost = (cast if leaf.dtype.kind in "iu" else cast.astype(value.dtype)) != value
    # Otherwise pixels scaled to [0, 1] would be stored as zeros, and the ids above 2**24 as their neighbours.
    if lost.any():
        raise InvalidHyperparameter(
            f"{leaf.name} is stored as {leaf.dtype}, which cannot hold {value[lost][0]}. "
            f"Make the buffer with a dtype that can, or cast {leaf.name} yourself."
        )
    return cast

"""Argument checks. Shapes and plain numbers are always checked; nothing is read back from a device for one."""

import math
from typing import Any

import numpy as np

from canter.arrays import PLAIN_NUMBER, Array, Scalar, framework_of, is_readable
from canter.errors import DimensionMismatch, InvalidHyperparameter
from canter.machine import usable_memory


def same_shape(**arrays: Array | None) -> None:
    """All but the None arguments have the shape of the first. Nothing is ever broadcast."""
    (first, reference), *others = arrays.items()
    assert reference is not None
    for name, array in others:
        if array is not None and array.shape != reference.shape:
            raise DimensionMismatch(
                f"{name} has shape {tuple(array.shape)}, but needs the shape of {first}, {tuple(reference.shape)}."
            )


def in_range(name: str, value: Scalar, low: float, high: float = math.inf, *, above: bool = False) -> None:
    """A plain number lies in [low, high], or in (low, high] with `above`. An array must be zero-dimensional."""
    if type(value) is float and low < value <= high:
        return
    if isinstance(value, PLAIN_NUMBER):
        if not (low <= value <= high) or (above and value == low):
            bounds = f"{'(' if above else '['}{low:g}, {high:g}]"
            raise InvalidHyperparameter(f"{name} must be in {bounds}, got {value}.")
    elif not hasattr(value, "shape"):
        raise InvalidHyperparameter(f"{name} must be a number, got {value!r}.")
    elif value.shape != ():
        raise DimensionMismatch(f"{name} must be one number, got an array of shape {tuple(value.shape)}.")
    elif isinstance(value, np.ndarray):
        in_range(name, value.item(), low, high, above=above)


def discount(gamma: Scalar, shape: tuple[int, ...], mask: Array | None = None) -> None:
    """`gamma` is one number in [0, 1], or one for each entry, as n-step batches have."""
    if isinstance(gamma, PLAIN_NUMBER) or np.ndim(gamma) == 0:
        in_range("gamma", gamma, 0, 1)
    elif tuple(np.shape(gamma)) != tuple(shape):
        raise DimensionMismatch(f"gamma has shape {tuple(np.shape(gamma))}, but needs () or {tuple(shape)}.")
    elif framework_of(gamma) == "numpy" and is_readable(mask):
        used = np.asarray(gamma) if mask is None else np.asarray(gamma)[np.asarray(mask)]
        for extreme in (used.min(initial=0), used.max(initial=0)):
            in_range("gamma", float(extreme), 0, 1)


def count(name: str, value: Any, least: int = 1) -> int:
    """A whole number, which may be written as a float such as 1e6."""
    is_number = isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)
    if not (is_number and least <= value < math.inf and value == int(value)):
        raise InvalidHyperparameter(f"{name} must be a whole number of at least {least}, got {value!r}.")
    return int(value)


def fits_in_memory(what: str, n_bytes: int, available: int | None = None) -> None:
    """Refuse storage that exceeds `available` bytes, by default the usable memory, before allocating any of it."""
    available = available or usable_memory()
    if n_bytes > available:
        raise InvalidHyperparameter(
            f"{what} would need {n_bytes:,} bytes ({n_bytes / 1e9:,.1f} GB), "
            f"but there are only {available / 1e9:,.1f} GB of memory."
        )

"""A shape, however the caller wrote it."""

from typing import Any

from gymnasium import spaces

from canter.primitives import checks


def as_shape(name: str, shape: Any) -> tuple[int, ...]:
    """From an int, a tuple or list, or a Gymnasium space."""
    if isinstance(shape, spaces.Space) and shape.shape is not None:
        shape = shape.shape
    return tuple(checks.count(name, size) for size in (shape if isinstance(shape, tuple | list) else (shape,)))

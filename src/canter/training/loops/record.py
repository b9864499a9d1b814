"""Small arrays side by side in one piece of memory, where to keep or check them all costs one call."""

from collections.abc import Sequence
from math import isfinite
from typing import Any

import jax
import numpy as np

from canter.steps import Tree

_FEW = 48


class Record:
    """`tree` holds arrays of the shapes and dtypes in `like`, which are its `leaves`. `copy()` gives their bytes."""

    def __init__(self, like: Tree) -> None:
        shapes, self._structure = jax.tree.flatten(like)
        self._names = [str(place) for place in range(len(shapes))]
        fields = [(name, x.dtype, x.shape) for name, x in zip(self._names, shapes, strict=True)]
        self._dtype = np.dtype(sorted(fields, key=lambda field: field[1] != np.float32), align=True)
        memory = np.zeros(self._dtype.itemsize, np.uint8)
        self.leaves = [memory.view(self._dtype)[name].reshape(shape) for name, _, shape in fields]
        self.tree: Any = jax.tree.unflatten(self._structure, self.leaves)
        self.copy = memory.tobytes
        floats = memory[: sum(x.nbytes for x in self.leaves if x.dtype == np.float32)].view(np.float32)
        self._floats: Any = floats.data if floats.size <= _FEW else floats
        if any(x.dtype.kind == "f" and x.dtype != np.float32 for x in self.leaves):
            self._floats = np.array([np.nan])

    def is_surely_finite(self) -> bool:
        """Never, if it has floats of another size than float32."""
        floats = self._floats
        return isfinite(sum(floats)) if type(floats) is memoryview else b"\0" not in np.isfinite(floats).tobytes()

    def stacked(self, copies: Sequence[bytes]) -> Any:
        """As `tree`, with a first axis for the copies."""
        rows = np.frombuffer(bytearray().join(copies), self._dtype)
        return jax.tree.unflatten(self._structure, [rows[name] for name in self._names])


def assign(arrays: Tree, values: Tree) -> None:
    if type(arrays) is np.ndarray:
        arrays[...] = values
    else:
        for place, value in zip(jax.tree.leaves(arrays), jax.tree.leaves(values), strict=True):
            place[...] = value

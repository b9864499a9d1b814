"""Leaves packed into one row of bytes per item, so that a random read touches one place in memory and not one each."""

import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from canter.arrays import Array
from canter.primitives.buffers.fields import Backend, Leaf


class Packing(ABC):
    """Moves one array per leaf into and out of rows, `[n_rows, row_bytes]` of uint8. It trusts shapes and indices."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self.leaves = list(leaves)
        *self.starts, self.row_bytes = 0, *itertools.accumulate(leaf.n_bytes for leaf in leaves)

    @abstractmethod
    def write(self, rows: Array, first: int, values: Sequence[Array]) -> None:
        """Write `values`, each `[n, ...]`, to the n rows from `first`, wrapping at the end."""

    @abstractmethod
    def read(self, rows: Array, indices: Array) -> list[Array]:
        """A contiguous copy of each leaf, `[*indices.shape, ...]`."""


class _NumpyPacking(Packing):
    def __init__(self, leaves: Sequence[Leaf]) -> None:
        from canter.kernels.cpu.rows import gather, scatter

        super().__init__(leaves)
        self._gather, self._scatter = gather, scatter
        # A batch is one allocation. With the widest items first, every field in it is aligned without padding.
        places, used = [0] * len(leaves), 0
        for index in sorted(range(len(leaves)), key=lambda index: -leaves[index].dtype.itemsize):
            places[index], used = used, used + leaves[index].n_bytes
        self._spans = [(start, leaf.n_bytes) for leaf, start in zip(leaves, self.starts, strict=True)]
        self._fields = np.column_stack([self._spans, places])
        self._views = [(leaf.shape, leaf.dtype, place) for leaf, place in zip(leaves, places, strict=True)]

    def write(self, rows: Array, first: int, values: Sequence[Array]) -> None:
        for (start, size), value in zip(self._spans, values, strict=True):
            # As bytes, all dtypes and shapes share one compiled kernel.
            self._scatter(rows, first, len(value), start, size, value.ravel().view(np.uint8))

    def read(self, rows: Array, indices: Array) -> list[Array]:
        n, leading = indices.size, indices.shape
        out = np.empty(n * self.row_bytes, np.uint8)
        self._gather(rows, indices.ravel(), self._fields, out)
        return [np.ndarray(leading + shape, dtype, out, n * place) for shape, dtype, place in self._views]


class _TorchPacking(Packing):
    def write(self, rows: Array, first: int, values: Sequence[Array]) -> None:
        torch, n = sys.modules["torch"], len(values[0])
        packed = torch.cat([_flat(value).view(torch.uint8).view(n, -1) for value in values], dim=1)
        fitting = min(n, len(rows) - first)
        rows[first : first + fitting] = packed[:fitting]
        if fitting < n:
            rows[: n - fitting] = packed[fitting:]

    def read(self, rows: Array, indices: Array) -> list[Array]:
        torch, packed = sys.modules["torch"], rows.index_select(0, indices.reshape(-1))
        return [
            packed.narrow_copy(1, start, leaf.n_bytes)
            .view(getattr(torch, leaf.dtype.name))
            .view(*indices.shape, *leaf.shape)
            for leaf, start in zip(self.leaves, self.starts, strict=True)
        ]


def _flat(tensor: Array) -> Array:
    """With stride 1, which a view as bytes needs, and which `contiguous` does not give a tensor of one entry."""
    return tensor.contiguous().as_strided((tensor.numel(),), (1,))


def packing_for(backend: Backend, leaves: Sequence[Leaf]) -> Packing:
    return _TorchPacking(leaves) if backend.is_torch else _NumpyPacking(leaves)

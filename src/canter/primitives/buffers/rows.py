"""Leaves packed into one row of bytes per item, so that a random read touches one place in memory and not one each."""

import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.arrays import Array
from canter.primitives.buffers.fields import Backend, Leaf

_LARGEST_RECORD = 2**31 - 1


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
        sizes = [leaf.n_bytes for leaf in leaves]
        self._read_fields, self._write_fields = (
            np.column_stack([self.starts, sizes, x]) for x in (places, self.starts)
        )
        self._places = places
        self._last_record: tuple[tuple[int, ...] | None, Any] = None, None

    def write(self, rows: Array, first: int, values: Sequence[Array]) -> None:
        # As one run of bytes, any dtypes and shapes take one call of one compiled kernel.
        try:
            batch = b"".join(values)
        except TypeError:  # One is not contiguous.
            batch = b"".join([value.tobytes() for value in values])
        self._scatter(rows, first, len(values[0]), self._write_fields, np.frombuffer(batch, np.uint8))

    def read(self, rows: Array, indices: Array) -> list[Array]:
        n, leading = indices.size, indices.shape
        batch = np.empty(n * self.row_bytes, np.uint8)
        self._gather(rows, indices.ravel(), self._read_fields, batch)
        if len(batch) > _LARGEST_RECORD:
            return [
                np.ndarray(leading + x.shape, x.dtype, batch, n * at)
                for x, at in zip(self.leaves, self._places, strict=True)
            ]
        # Seen as one record, the batch gives its fields much faster.
        known, dtype = self._last_record
        if known != leading:
            formats, offsets = [(x.dtype, leading + x.shape) for x in self.leaves], [n * at for at in self._places]
            dtype = np.dtype({"names": [f"f{i}" for i in range(len(formats))], "formats": formats, "offsets": offsets})
            self._last_record = leading, dtype
        record = np.ndarray((), dtype, batch)
        return [record[name] for name in dtype.names]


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

"""Copies between packed rows, `[rows, row_bytes]` of uint8, and one contiguous array per field."""

import numpy as np

from canter.kernels.cpu.compiling import kernel
from canter.kernels.cpu.memory import CACHE_LINE, copy_bytes, prefetch

_ROWS_AHEAD = 16
# Further into a long row, the processor's own prefetcher has taken over.
_PREFETCHED_BYTES = 4 * CACHE_LINE


@kernel
def _copy_field(target: np.ndarray, to: int, source: np.ndarray, start: int, size: int) -> None:
    # A constant size compiles to one move, where any other is a call.
    if size == 4:
        copy_bytes(target, to, source, start, 4)
    elif size == 1:
        copy_bytes(target, to, source, start, 1)
    else:
        copy_bytes(target, to, source, start, size)


@kernel
def gather(rows: np.ndarray, indices: np.ndarray, fields: np.ndarray, out: np.ndarray) -> None:
    """For each `(start, size, place)` in `fields`, copy those bytes of the n indexed rows to `out[n * place :]`."""
    n, width = len(indices), rows.shape[1]
    reach = min(width, _PREFETCHED_BYTES)
    for i in range(-_ROWS_AHEAD, n):
        if i + _ROWS_AHEAD < n:
            ahead = indices[i + _ROWS_AHEAD] * width
            for offset in range(0, reach, CACHE_LINE):
                prefetch(rows, ahead + offset)
            prefetch(rows, ahead + reach - 1)
        if i >= 0:
            row = indices[i] * width
            for field in range(len(fields)):
                start, size, place = fields[field, 0], fields[field, 1], fields[field, 2]
                _copy_field(out, n * place + i * size, rows, row + start, size)


@kernel
def scatter(rows: np.ndarray, first: int, n: int, start: int, size: int, values: np.ndarray) -> None:
    """Write the contiguous `values` to bytes `start:start + size` of `n` rows from `first`, wrapping at the end."""
    row = first
    for i in range(n):
        _copy_field(rows, row * rows.shape[1] + start, values, i * size, size)
        row = row + 1 if row + 1 < rows.shape[0] else 0

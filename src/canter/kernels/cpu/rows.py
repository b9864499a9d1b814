"""Copies between packed rows, `[rows, row_bytes]` of uint8, and a batch that holds one field after another.

Each row of `fields` is `(start, size, place)`: the field's bytes in a row, and that it begins at `n * place` in a batch
of n.
"""

import functools
from typing import Any

import numpy as np

from canter.kernels.cpu.compiling import kernel
from canter.kernels.cpu.memory import CACHE_LINE, copy_bytes, prefetch

_ROWS_AHEAD = 16
# Further into a long row, the processor's own prefetcher has taken over.
_PREFETCHED_BYTES = 4 * CACHE_LINE
# This many short rows stay in the nearest cache while their fields are written in turn.
_BLOCK = 64


@functools.partial(kernel, _nrt=False, forceinline=True)
def _copy_in_moves(target: Any, to: int, step: int, source: Any, start: int, size: int, n: int, move: int) -> None:
    for i in range(n):
        copy_bytes(target, to + i * step, source, start + i * size, move)
        if move < size:
            copy_bytes(target, to + i * step + size - move, source, start + i * size + size - move, move)


@functools.partial(kernel, _nrt=False, forceinline=True)
def _copy_items(target: Any, to: int, step: int, source: Any, start: int, size: int, n: int) -> None:
    """Copy n adjacent items of `size` bytes to places `step` apart."""
    # A constant size compiles to a move, where any other is a call. Two moves that overlap cover the sizes between.
    if size == 1:
        _copy_in_moves(target, to, step, source, start, 1, n, 1)
    elif size == 4:
        _copy_in_moves(target, to, step, source, start, 4, n, 4)
    elif 8 <= size < 16:
        _copy_in_moves(target, to, step, source, start, size, n, 8)
    elif 16 <= size < 32:
        _copy_in_moves(target, to, step, source, start, size, n, 16)
    elif 32 <= size < 64:
        _copy_in_moves(target, to, step, source, start, size, n, 32)
    elif 64 <= size < 128:
        _copy_in_moves(target, to, step, source, start, size, n, 64)
    else:
        _copy_in_moves(target, to, step, source, start, size, n, size)


@functools.partial(kernel, _nrt=False)
def gather(rows: np.ndarray, indices: np.ndarray, fields: np.ndarray, batch: np.ndarray) -> None:
    """Copy the indexed rows to `batch`."""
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
                _copy_items(batch, n * place + i * size, 0, rows, row + start, size, 1)


@functools.partial(kernel, _nrt=False)
def scatter(rows: np.ndarray, first: int, n: int, fields: np.ndarray, batch: np.ndarray) -> None:
    """Copy `batch` to the n rows from `first`, wrapping at the end."""
    done, width = 0, rows.shape[1]
    while done < n:
        row = (first + done) % len(rows)
        block = min(_BLOCK, n - done, len(rows) - row)
        if width <= _PREFETCHED_BYTES:
            for offset in range(row * width, (row + block) * width, CACHE_LINE):
                prefetch(rows, offset)
        for field in range(len(fields)):
            start, size, place = fields[field, 0], fields[field, 1], fields[field, 2]
            _copy_items(rows, row * width + start, width, batch, n * place + done * size, size, block)
        done += block

"""Moving a block of replay between the host and a device: only its filled rows, and a chunk at a time."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canter.training.backend import first_of, jit_for

_CHUNK_BYTES = 16 * 2**20


@dataclass(frozen=True, eq=False)
class Rows:
    """A block of `shape`, whose first `filled` rows `read(start, stop)` gives. The others are zeros.

    It takes the array's place in the state of a run that is loaded or in a sweep, until that run trains alone.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    filled: int
    read: Callable[[int, int], np.ndarray]

    @classmethod
    def of(cls, block: "jax.Array | Rows", filled: int, *member: int) -> "Rows":
        """Valid until the block is next trained on. With a `member`, it is a stack of blocks."""
        if isinstance(block, Rows):
            return block
        return cls(block.shape[-2:], np.dtype(block.dtype), filled, functools.partial(_read, block, member))

    @classmethod
    def on_host(cls, like: Any, rows: np.ndarray | None = None) -> "Rows":
        """A block `like` that one, which starts with `rows`."""
        held = np.zeros((0, like.shape[1]), like.dtype) if rows is None else rows
        return cls(like.shape, np.dtype(like.dtype), len(held), lambda start, stop: held[start:stop])

    def copy(self) -> "Rows":
        return Rows.on_host(self, np.array(self.read(0, self.filled)))

    def on(self, device: Any) -> jax.Array:
        return _placed({(): self}, self.shape, self.dtype, device)


def stacked_on(members: Sequence[Rows], device: Any) -> jax.Array:
    parts = {(index,): rows for index, rows in enumerate(members)}
    return _placed(parts, (len(members), *members[0].shape), members[0].dtype, device)


def _shares_host_memory(device: Any) -> bool:
    return bool(first_of(device).platform == "cpu")


def _chunk_rows(shape: tuple[int, ...], dtype: Any) -> int:
    """All chunks have one size, since each size is a program to compile."""
    return min(shape[-2], max(1, _CHUNK_BYTES // max(1, shape[-1] * dtype.itemsize)))


def _read(block: jax.Array, member: tuple[int, ...], start: int, stop: int) -> np.ndarray:
    if _shares_host_memory(next(iter(block.devices()))):
        return np.asarray(block)[member][start:stop]
    (capacity, width), size = block.shape[-2:], _chunk_rows(block.shape, block.dtype)
    rows = np.empty((stop - start, width), block.dtype)
    for first in range(start, stop, size):
        at, last = min(first, capacity - size), min(first + size, stop)
        chunk = np.asarray(_chunk_of(block, (*member, at, 0), size))
        rows[first - start : last - start] = chunk[first - at : last - at]
    return rows


def _placed(parts: dict[Any, Rows], shape: tuple[int, ...], dtype: np.dtype, device: Any) -> jax.Array:
    if _shares_host_memory(device):
        whole = np.zeros(shape, dtype)
        for member, rows in parts.items():
            whole[member][: rows.filled] = rows.read(0, rows.filled)
        return jax.device_put(whole, device, may_alias=False)
    block, size = jit_for(device, lambda: jnp.zeros(shape, dtype))(), _chunk_rows(shape, dtype)
    for member, rows in parts.items():
        for first in range(0, rows.filled, size):
            at = min(first, shape[-2] - size)
            chunk = rows.read(at, min(at + size, rows.filled))
            chunk = np.pad(chunk, [(0, size - len(chunk)), (0, 0)])
            # Waiting keeps calls from queueing up, each with its chunk.
            block = _with_chunk(block, (*member, at, 0), chunk).block_until_ready()
    return block


@functools.partial(jax.jit, static_argnums=2)
def _chunk_of(block: jax.Array, corner: tuple[int, ...], size: int) -> jax.Array:
    sizes = size, block.shape[-1]
    return jax.lax.dynamic_slice(block, corner, (1,) * (block.ndim - 2) + sizes).reshape(sizes)


@functools.partial(jax.jit, donate_argnums=0)
def _with_chunk(block: jax.Array, corner: tuple[int, ...], chunk: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice(block, jnp.expand_dims(chunk, range(block.ndim - 2)), corner)

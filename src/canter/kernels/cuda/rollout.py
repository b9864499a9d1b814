"""Writing one step of every field of a rollout in one launch."""

# Triton reads a kernel's annotations as device types, so pointers have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import operator
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from canter.arrays import Array
from canter.kernels.cuda.launching import BLOCK, Launcher, block_offsets, ceil_div

_kind = operator.attrgetter("__class__", "shape", "dtype", "device")


@triton.jit
def _copy(source, store, size, step, at):
    inside = at < size
    x = tl.load(source + at, inside)
    if store.dtype.element_ty == tl.int1:
        x = x != 0
    tl.store(store + tl.cast(step, tl.int64) * size + at, x, inside)


# Specialized on the step, the kernel would be compiled again in the middle of a rollout.
@triton.jit(do_not_specialize=["step"])
def rollout_append_kernel(sources, stores, sizes, n_envs, step, FIELDS: tl.constexpr, BLOCK: tl.constexpr):
    at = block_offsets(tl.program_id(0), BLOCK)
    for i in tl.static_range(FIELDS):
        _copy(sources[i], stores[i], sizes[i], step, at)
    tl.store(stores[FIELDS] + tl.cast(step, tl.int64) * n_envs + at, 1, at < n_envs)


class Appender:
    """Writes steps into `stores`, each `[n_steps, n_envs, ...]`, and `valid`, `[n_steps, n_envs]`, all contiguous."""

    def __init__(self, stores: Sequence[Array], valid: Array) -> None:
        self._stores, self._n_envs = (*stores, valid), valid.shape[1]
        self._sizes = tuple(store[0].numel() for store in stores)
        self._kinds: list[Any] = []

    def knows(self, sources: Sequence[Any]) -> bool:
        """Whether these have the types, shapes, dtypes and device of the last that were given to `prepare`."""
        try:
            return list(map(_kind, sources)) == self._kinds
        except AttributeError:
            return False

    def prepare(self, sources: Sequence[Array]) -> None:
        """Get ready for sources like these, which are `[n_envs, ...]` on the stores' device."""
        if not self.knows(sources):
            grid, fields = (ceil_div(max(self._n_envs, *self._sizes), BLOCK),), len(sources)
            self._launcher = Launcher(rollout_append_kernel, grid, sources[0].device, FIELDS=fields, BLOCK=BLOCK)
            self._kinds = list(map(_kind, sources))

    def write(self, sources: Sequence[Array], step: int) -> None:
        """`store[step] = source` for each pair of known sources, in the store's dtype, and `valid[step] = True`."""
        self._launcher((tuple(map(torch.Tensor.contiguous, sources)), self._stores), self._sizes, self._n_envs, step)

    def __reduce__(self) -> tuple[Any, ...]:
        return Appender, (self._stores[:-1], self._stores[-1])  # A loaded kernel cannot be copied.

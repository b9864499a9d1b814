"""Writing one step of every field of a rollout in one launch."""

# Triton reads a kernel's annotations as device types, so pointers have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence

import triton
import triton.language as tl

from canter.arrays import Array
from canter.kernels.cuda.launching import BLOCK, block_offsets, ceil_div, dense, launch


@triton.jit
def _copy(source, store, size, step, at):
    inside = at < size
    x = tl.load(source + at, inside)
    if store.dtype.element_ty == tl.int1:
        x = x != 0
    tl.store(store + tl.cast(step, tl.int64) * size + at, x, inside)


# Specialised on the step, the kernel would be compiled again in the middle of a rollout.
@triton.jit(do_not_specialize=["step"])
def rollout_append_kernel(sources, stores, sizes, valid, n_envs, step, FIELDS: tl.constexpr, BLOCK: tl.constexpr):
    at = block_offsets(tl.program_id(0), BLOCK)
    for i in tl.static_range(FIELDS):
        _copy(sources[i], stores[i], sizes[i], step, at)
    tl.store(valid + tl.cast(step, tl.int64) * n_envs + at, 1, at < n_envs)


def rollout_append(sources: Sequence[Array], stores: Sequence[Array], valid: Array, step: int) -> None:
    """`store[step] = source` for each pair, in the store's dtype, and `valid[step] = True`.

    Sources are `[n_envs, ...]`. Stores are `[n_steps, n_envs, ...]` and `valid` `[n_steps, n_envs]`, all contiguous.
    """
    sizes, n_envs = tuple(source.numel() for source in sources), valid.shape[1]
    grid = (ceil_div(max(n_envs, *sizes), BLOCK),)
    arguments = (tuple(map(dense, sources)), tuple(stores), sizes, valid, n_envs, step)
    launch(rollout_append_kernel, grid, valid.device, *arguments, FIELDS=len(sizes), BLOCK=BLOCK)

"""Advantage normalization: one launch for a minibatch, and two for more.

A set of numbers is summed up as (count, origin, mean, spread): `origin` is one of them, `mean` is measured from it, and
`spread` is the sum of squared deviations. So equal numbers give exactly 0, and a large offset costs no precision.
"""

# Triton reads a kernel's annotations as device types, so pointers have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from canter.arrays import Array
from canter.kernels.cuda.launching import BLOCK, block_offsets, ceil_div, dense, launch, number

_BLOCKS_FOR_ONE_PROGRAM = 8


@triton.jit
def _merged(count, origin, mean, spread):
    """A vector of summaries as one."""
    used = count > 0
    total = tl.sum(count, 0)
    shared_origin = tl.max(tl.where(used, origin, float("-inf")), 0)
    means = tl.where(used, (origin - shared_origin) + mean, 0.0)
    shared_mean = tl.sum(count * means, 0) / tl.maximum(total, 1.0)
    gaps = means - shared_mean
    return total, shared_origin, shared_mean, tl.sum(spread + count * gaps * gaps, 0)


@triton.jit
def _unmasked(mask, at, size):
    used = at < size
    if mask is not None:
        used = tl.load(mask + at, used, other=0) != 0
    return used


@triton.jit
def _summary(advantages, mask, size, BLOCK: tl.constexpr):
    """Of this program's blocks, by Welford's method in each lane."""
    count = tl.zeros((BLOCK,), advantages.dtype.element_ty)
    origin, mean, spread = count, count, count
    for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
        at = block_offsets(block, BLOCK)
        used = _unmasked(mask, at, size)
        x = tl.load(advantages + at, used, other=0.0)
        origin = tl.where(count == 0, x, origin)
        count += used.to(count.dtype)
        gap = tl.where(used, (x - origin) - mean, 0.0)
        step = gap / tl.maximum(count, 1.0)
        mean += step
        spread += gap * (gap - step)
    return _merged(count, origin, mean, spread)


@triton.jit
def advantage_moments_kernel(advantages, mask, summaries, size, BLOCK: tl.constexpr):
    summary = _summary(advantages, mask, size, BLOCK)
    for i in tl.static_range(4):
        tl.store(summaries + i * BLOCK + tl.program_id(0), summary[i])


@triton.jit
def normalize_advantages_kernel(advantages, mask, summaries, size, eps: tl.float64, out, BLOCK: tl.constexpr):
    if summaries is None:
        count, origin, mean, spread = _summary(advantages, mask, size, BLOCK)
    else:
        slots = summaries + tl.arange(0, BLOCK)
        written = tl.arange(0, BLOCK) < tl.num_programs(0)
        count, origin, mean, spread = _merged(
            tl.load(slots, written, other=0.0),
            tl.load(slots + BLOCK, written, other=0.0),
            tl.load(slots + 2 * BLOCK, written, other=0.0),
            tl.load(slots + 3 * BLOCK, written, other=0.0),
        )
    scale = tl.sqrt(spread / tl.maximum(count, 1.0)) + number(eps, out)
    for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
        at = block_offsets(block, BLOCK)
        used = _unmasked(mask, at, size)
        x = tl.load(advantages + at, used, other=0.0)
        tl.store(out + at, tl.where(used, ((x - origin) - mean) / scale, 0.0), at < size)


def normalize_advantages(advantages: Array, mask: Array | None, eps: float, out: Array | None = None) -> Array:
    """Standardize float32 or float64 `advantages` of any non-empty shape. `out` is contiguous, and may be the input."""
    size, device = advantages.numel(), advantages.device
    out = advantages.new_empty(advantages.shape) if out is None else out
    blocks = ceil_div(size, BLOCK)
    programs = 1 if blocks <= _BLOCKS_FOR_ONE_PROGRAM else min(blocks, BLOCK)
    arguments = (dense(advantages), dense(mask), advantages.new_empty((4, BLOCK)) if programs > 1 else None, size)
    if programs > 1:
        launch(advantage_moments_kernel, (programs,), device, *arguments, BLOCK=BLOCK)
    launch(normalize_advantages_kernel, (programs,), device, *arguments, eps, out, BLOCK=BLOCK)
    return out

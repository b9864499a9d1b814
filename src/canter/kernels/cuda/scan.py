"""The backward recurrence `x[t] = increment[t] + decay[t] * x[t + 1]` over `[time, envs]`, for fusing into a kernel.

A program owns a strip of envs and walks back through time a tile at a step, scanning each tile in parallel. Where the
envs are too few to fill a GPU, time is cut into segments too: a first launch folds each segment into one (decay,
increment) pair, and in the second a program starts from the fold of the pairs after its own.
"""

# Triton reads a kernel's annotations as device types, so pointers have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from canter.arrays import Array
from canter.kernels.cuda.launching import Launcher, block_offsets, ceil_div

TILE = 2048
_STRIP = 32  # The narrowest that reads whole 32-byte sectors of the flags.
_ENOUGH_STRIPS = 128  # About the multiprocessors of a large GPU.
_SEGMENTED_PROGRAMS = 512
_TILES_IN_ONE_LAUNCH = 4
# A long strip waits for memory unless the next tiles load during a scan. They need room in shared memory.
_PIPELINED = {"ROWS": 64, "COLUMNS": 32, "STAGES": 3, "num_warps": 8}
_PIPELINE_BYTES = 200 * 1024


@triton.jit
def _apply(later, decay, increment):
    # A decay of zero cuts the trace outright, so that a NaN in one episode stays out of the one before.
    return increment + decay * tl.where(decay != 0, later, 0.0)


@triton.jit
def _compose(later_decay, later_increment, decay, increment):
    return _apply(later_decay, decay, 0.0), _apply(later_increment, decay, increment)


@triton.jit
def _last_row(tile, ROWS: tl.constexpr):
    return tl.sum(tl.where(tl.arange(0, ROWS)[:, None] == ROWS - 1, tile, 0.0), 0)[None, :]


@triton.jit
def _place(steps, envs, flags, n_steps, n_envs):
    """A tile's offsets, which of them exist, its terminations, where its traces end, and which are of the last step."""
    at = steps * n_envs + envs
    inside = (steps >= 0) & (steps < n_steps) & (envs < n_envs)
    is_terminal = tl.load(flags[0] + at, inside, other=0) != 0
    ended = is_terminal | (steps >= n_steps - 1)
    if len(flags) == 2:
        ended = ended | (tl.load(flags[1] + at, inside, other=0) != 0)
    return at, inside, is_terminal, ended, inside & (steps == n_steps - 1)


@triton.jit
def _fold_of_later_segments(folds, envs, n_envs, ROWS: tl.constexpr):
    segments = (ROWS - 1 - tl.arange(0, ROWS))[:, None]
    later = (segments > tl.program_id(1)) & (segments < tl.num_programs(1)) & (envs < n_envs)
    pairs = folds + 2 * (segments * n_envs + envs)
    decay, increment = tl.load(pairs, later, other=1.0), tl.load(pairs + 1, later, other=0.0)
    return _last_row(tl.associative_scan((decay, increment), 0, _compose)[1], ROWS)


@triton.jit
def sweep(
    terms: tl.constexpr,
    finish: tl.constexpr,
    reals,
    coefficients,
    flags,
    out,
    folds,
    n_steps,
    n_envs,
    segment_tiles,
    FOLDING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Solve the recurrence for this program's strip and segment. A tile's rows run back in time.

    `terms(reals, coefficients, place, later)` gives a tile's decay and increment, and a tuple of what it has loaded,
    from which `finish(out, x, loaded, reals, coefficients, place, earlier)` stores the results. `earlier` and `later`
    are the tile's `_place` moved by a step; the compiler drops what is not used of them. `flags` are terminated
    and, if given, truncated.
    """
    envs = block_offsets(tl.program_id(0), COLUMNS)[None, :]
    carry = tl.zeros((1, COLUMNS), out[0].dtype.element_ty)
    reach = carry + 1
    if folds is not None and not FOLDING:
        carry = _fold_of_later_segments(folds, envs, n_envs, ROWS)
    end = tl.minimum((tl.program_id(1) + 1) * segment_tiles, tl.cdiv(n_steps, ROWS))
    for back in tl.range(end - tl.program_id(1) * segment_tiles, num_stages=STAGES):
        steps = (tl.cast(end - back, tl.int64) * ROWS - 1 - tl.arange(0, ROWS))[:, None]
        place = _place(steps, envs, flags, n_steps, n_envs)
        later = _place(steps + 1, envs, flags, n_steps, n_envs)
        decay, increment, loaded = terms(reals, coefficients, place, later)
        decay, increment = tl.associative_scan((tl.where(place[3], 0.0, decay), increment), 0, _compose)
        x = _apply(carry, decay, increment)
        if FOLDING:
            reach = _apply(reach, _last_row(decay, ROWS), 0.0)
        else:
            earlier = _place(steps - 1, envs, flags, n_steps, n_envs)
            finish(out, x, loaded, reals, coefficients, place, earlier)
        carry = _last_row(x, ROWS)
    if FOLDING:
        pairs = folds + 2 * (tl.program_id(1) * n_envs + envs)
        tl.store(pairs, reach, envs < n_envs)
        tl.store(pairs + 1, carry, envs < n_envs)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _tiling(n_steps: int, n_envs: int, device: Any, dtype: Any) -> dict[str, int]:
    columns, is_vectorised = min(_power_of_two(n_envs), _STRIP), n_envs % 16 == 0
    # Loads that cannot be vectorized need an address for each entry, so a full tile would use up the registers.
    rows = min(max(_power_of_two(n_steps), 16), (TILE if is_vectorised else TILE // 2) // columns)
    is_large = n_envs >= _ENOUGH_STRIPS * columns and n_steps > _TILES_IN_ONE_LAUNCH * rows
    if is_large and is_vectorised and dtype == torch.float32 and _shared_memory(device) >= _PIPELINE_BYTES:
        return _PIPELINED
    return {"ROWS": rows, "COLUMNS": columns, "STAGES": 1, "num_warps": 8}


def _shared_memory(device: Any) -> int:
    if device.type != "cuda":
        return 0
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


@functools.lru_cache(maxsize=1024)
def _launchers(
    kernel: Any, n_steps: int, n_envs: int, device: Any, dtype: Any, n_flags: int
) -> tuple[list[Launcher], int, int]:
    """The launches, the segments and the tiles in each. The arguments are all that Triton specializes on."""
    tiling = _tiling(n_steps, n_envs, device, dtype)
    strips, tiles = ceil_div(n_envs, tiling["COLUMNS"]), ceil_div(n_steps, tiling["ROWS"])
    segment_tiles = tiles
    if strips < _ENOUGH_STRIPS and tiles > _TILES_IN_ONE_LAUNCH:
        # At most a tile's rows of segments, so that their folds make one tile.
        segment_tiles = ceil_div(tiles, min(tiling["ROWS"], _SEGMENTED_PROGRAMS // strips))
    segments = ceil_div(tiles, segment_tiles)
    passes = (True, False) if segments > 1 else (False,)
    launchers = [Launcher(kernel, (strips, segments), device, FOLDING=folding, **tiling) for folding in passes]
    return launchers, segments, segment_tiles


def launch_sweep(
    kernel: Any,
    reals: tuple[Array, ...],
    flags: tuple[Array, ...],
    out: tuple[Array, ...],
    coefficients: Sequence[float],
) -> None:
    """Launch an estimator's kernel over contiguous tensors `[time, ...]`. Its last arguments are those of `sweep`."""
    first = out[0]
    n_steps = first.shape[0]
    n_envs = first.numel() // n_steps
    launchers, segments, segment_tiles = _launchers(kernel, n_steps, n_envs, first.device, first.dtype, len(flags))
    folds = first.new_empty(2 * segments * n_envs) if segments > 1 else None
    for launcher in launchers:
        launcher((reals, flags, out), *coefficients, folds, n_steps, n_envs, segment_tiles)

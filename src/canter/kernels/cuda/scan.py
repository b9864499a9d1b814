"""The backward recurrence `x[t] = increment[t] + decay[t] * x[t + 1]` over `[time, envs]`, for fusing into a kernel.

A program owns a strip of envs and walks back through time a tile at a step, scanning each tile in parallel. Where the
envs are too few to fill a GPU, time is cut into segments too: a first launch folds each segment into one (decay,
increment) pair, and in the second a program starts from the fold of the pairs after its own.
"""

# Triton reads a kernel's annotations as device types, so pointers have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import triton
import triton.language as tl

from canter.arrays import Array
from canter.kernels.cuda.launching import block_offsets, ceil_div, launch

TILE = 2048
_STRIP = 32  # The narrowest that reads whole 32-byte sectors of the flags.
_ENOUGH_STRIPS = 128  # About the multiprocessors of a large GPU.
_SEGMENTED_PROGRAMS = 512
_TILES_IN_ONE_LAUNCH = 4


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
def _place(steps, envs, terminated, truncated, n_steps, n_envs):
    """A tile's offsets, which of them exist, its terminations, where its traces end, and which are of the last step."""
    at = steps * n_envs + envs
    inside = (steps >= 0) & (steps < n_steps) & (envs < n_envs)
    is_terminal = tl.load(terminated + at, inside, other=0) != 0
    ended = is_terminal | (steps >= n_steps - 1)
    if truncated is not None:
        ended = ended | (tl.load(truncated + at, inside, other=0) != 0)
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
    terminated,
    truncated,
    out,
    folds,
    n_steps,
    n_envs,
    segment_tiles,
    FOLDING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Solve the recurrence for this program's strip and segment. A tile's rows run back in time.

    `terms(reals, coefficients, place, later)` gives a tile's decay and increment, and a tuple of what it has loaded,
    from which `finish(out, x, loaded, reals, coefficients, place, earlier)` stores the results. `earlier` and `later`
    are the tile's `_place` moved by a step; the compiler drops what is not used of them.
    """
    envs = block_offsets(tl.program_id(0), COLUMNS)[None, :]
    carry = tl.zeros((1, COLUMNS), out[0].dtype.element_ty)
    reach = carry + 1
    if folds is not None and not FOLDING:
        carry = _fold_of_later_segments(folds, envs, n_envs, ROWS)
    end = tl.minimum((tl.program_id(1) + 1) * segment_tiles, tl.cdiv(n_steps, ROWS))
    for back in range(end - tl.program_id(1) * segment_tiles):
        steps = (tl.cast(end - back, tl.int64) * ROWS - 1 - tl.arange(0, ROWS))[:, None]
        place = _place(steps, envs, terminated, truncated, n_steps, n_envs)
        later = _place(steps + 1, envs, terminated, truncated, n_steps, n_envs)
        decay, increment, loaded = terms(reals, coefficients, place, later)
        decay, increment = tl.associative_scan((tl.where(place[3], 0.0, decay), increment), 0, _compose)
        x = _apply(carry, decay, increment)
        if FOLDING:
            reach = _apply(reach, _last_row(decay, ROWS), 0.0)
        else:
            earlier = _place(steps - 1, envs, terminated, truncated, n_steps, n_envs)
            finish(out, x, loaded, reals, coefficients, place, earlier)
        carry = _last_row(x, ROWS)
    if FOLDING:
        pairs = folds + 2 * (tl.program_id(1) * n_envs + envs)
        tl.store(pairs, reach, envs < n_envs)
        tl.store(pairs + 1, carry, envs < n_envs)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def launch_sweep(kernel: Any, out: tuple[Array, ...], *arguments: Any) -> None:
    """Launch `kernel(*arguments, out, ...)`, whose further arguments are those of `sweep`, over `[time, ...]`."""
    first = out[0]
    n_steps = first.shape[0]
    n_envs = first.numel() // n_steps
    columns = min(_power_of_two(n_envs), _STRIP)
    # Loads that cannot be vectorised need an address for each entry, so a full tile would use up the registers.
    tile = TILE if n_envs % 16 == 0 else TILE // 2
    rows = min(max(_power_of_two(n_steps), 16), tile // columns)
    strips, tiles = ceil_div(n_envs, columns), ceil_div(n_steps, rows)
    segment_tiles = tiles
    if strips < _ENOUGH_STRIPS and tiles > _TILES_IN_ONE_LAUNCH:
        # At most `rows` segments, so that their folds make one tile.
        segment_tiles = ceil_div(tiles, min(rows, _SEGMENTED_PROGRAMS // strips))
    segments = ceil_div(tiles, segment_tiles)
    folds = first.new_empty((segments, n_envs, 2)) if segments > 1 else None
    arguments = (*arguments, out, folds, n_steps, n_envs, segment_tiles)
    for folding in (True, False) if segments > 1 else (False,):
        constants = {"FOLDING": folding, "ROWS": rows, "COLUMNS": columns, "num_warps": 8}
        launch(kernel, (strips, segments), first.device, *arguments, **constants)

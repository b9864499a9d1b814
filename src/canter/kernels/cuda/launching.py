"""The one place where Triton kernels are launched, and what they all need."""

# Triton reads a kernel's annotations as device types, so pointers have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import contextlib
import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from canter.arrays import Array

BLOCK = 1024
"""Entries per program, in kernels that take arrays flat."""


@dataclass(frozen=True)
class Launch:
    """A kernel, its leading arguments, and its compile-time constants and options by name."""

    kernel: Any
    arguments: tuple[Any, ...]
    constants: dict[str, Any]


_planned: contextvars.ContextVar[list[Launch] | None] = contextvars.ContextVar("planned", default=None)


def launch(kernel: Any, grid: tuple[int, ...], device: Any, *arguments: Any, **constants: Any) -> None:
    """Queue `kernel` on the current stream of `device`, without waiting for it."""
    if (planned := _planned.get()) is not None:
        planned.append(Launch(kernel, arguments, constants))
        return
    # Triton launches on the current device, wherever the tensors are.
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    with torch.cuda.device(device) if elsewhere else contextlib.nullcontext():
        kernel[grid](*arguments, **constants)


def plan(work: Callable[[], object]) -> list[Launch]:
    """What `work` would launch. Nothing is run, so its tensors may be on the meta device."""
    planned: list[Launch] = []
    token = _planned.set(planned)
    try:
        work()
    finally:
        _planned.reset(token)
    return planned


def ceil_div(n: int, divisor: int) -> int:
    """`n / divisor`, rounded up."""
    return -(-n // divisor)


def dense(x: Array | None) -> Array | None:
    """`x` in row-major order, which is how every kernel indexes it."""
    return None if x is None else x.contiguous()


@triton.jit
def block_offsets(block, BLOCK: tl.constexpr):
    """The flat offsets of one block, in 64 bits."""
    return tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def number(x, array):
    """A float64 argument in the dtype of `array`. Unannotated, it would have been rounded to float32 on the way."""
    return tl.full((), x, array.dtype.element_ty)


@triton.jit
def one_step_target(rewards, next_values, terminated, gamma):
    """r + gamma * V(s'). What `next_values` holds at a termination is never used."""
    return rewards + gamma * tl.where(terminated, 0.0, next_values)

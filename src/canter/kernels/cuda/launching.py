"""The one place where Triton kernels are launched, and what they all need."""

# Triton reads a kernel's annotations as device types, so pointers have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

import contextvars
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from canter.arrays import Array

BLOCK = 1024
"""Entries per program, in kernels that take arrays flat."""
_ALIGNMENT = 16  # Triton compiles wide loads for pointers that are multiples of this.
_address = torch.Tensor.data_ptr


@dataclass(frozen=True)
class Launch:
    """A kernel, its leading arguments, and its compile-time constants and options by name."""

    kernel: Any
    arguments: tuple[Any, ...]
    constants: dict[str, Any]


_planned: contextvars.ContextVar[list[Launch] | None] = contextvars.ContextVar("planned", default=None)


class Launcher:
    """A kernel with its grid, device and constants, to be called again and again.

    Triton's dispatch takes longer than a small kernel runs, so only the first call goes through it. Hence calls must
    agree in all that Triton specializes on: dtypes, which arguments are None, and the integers. Alignment is checked.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], device: Any, **constants: Any) -> None:
        self.kernel, self.grid, self.device, self.constants = kernel, grid, device, constants
        self._compiled: Callable[..., None] | None = None
        self._constexprs: list[Any]
        self._stream: Callable[[int], int]

    def __call__(self, groups: tuple[tuple[Array, ...], ...], *others: Any) -> None:
        """Queue `kernel(*groups, *others)` on the device's current stream. A tensor among `others` is no view."""
        if (planned := _planned.get()) is not None:
            planned.append(Launch(self.kernel, (*groups, *others), self.constants))
            return
        index = self.device.index
        # Triton launches on the current device, wherever the tensors are.
        if index is not None and index != torch.cuda.current_device():
            with torch.cuda.device(self.device):
                self(groups, *others)
            return
        # Given a tensor, Triton would ask the driver about its address.
        addresses, alignment = [], _ALIGNMENT
        for group in groups:
            addresses.append(found := tuple(map(_address, group)))
            alignment = math.gcd(alignment, *found)
        if self._compiled is not None and alignment == _ALIGNMENT:
            self._compiled(*addresses, *others, *self._constexprs, stream=self._stream(index))
            return
        compiled = self.kernel[self.grid](*groups, *others, **self.constants)
        if compiled is not None and alignment == _ALIGNMENT:  # The interpreter gives None.
            self._constexprs = [self.constants[name] for name in self.kernel.arg_names[len(groups) + len(others) :]]
            self._stream = triton.runtime.driver.active.get_current_stream
            self._compiled = compiled[(*self.grid, 1, 1)[:3]]


def launch(kernel: Any, grid: tuple[int, ...], device: Any, *arguments: Any, **constants: Any) -> None:
    """Queue `kernel` once on the current stream of `device`, without waiting for it."""
    Launcher(kernel, grid, device, **constants)((), *arguments)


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

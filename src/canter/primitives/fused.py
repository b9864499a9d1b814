"""Which calls go to a kernel. Whatever does not is left to the array formula."""

import functools
import importlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.arrays import PLAIN_NUMBER, Array, Scalar, framework_of, is_traced
from canter.kernels import cuda

_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
_BOOL = np.dtype(bool)


@functools.cache
def kernels(module: str) -> Any:
    """`canter.kernels.<module>`, imported on first use, since Numba and Triton are slow to load."""
    return importlib.import_module(f"canter.kernels.{module}")


def on_gpu(*arguments: Any) -> bool:
    """Whether a Triton kernel can take these arguments, which are checked and on the device of the first."""
    return framework_of(arguments[0]) == "torch" and not is_traced(*arguments) and cuda.launches_on(arguments[0])


def estimate(
    name: str,
    reals: Sequence[Array],
    terminated: Array,
    truncated: Array | None,
    coefficients: Sequence[Scalar],
    out: tuple[Array, ...] | None = None,
) -> tuple[Array, ...] | None:
    """The results of the estimator `name` from its kernel, or None unless the arguments suit one as they are.

    They do if they are all NumPy arrays or all tensors on one device, of one non-empty shape `[time, ...]`, with
    `reals` all float32 or all float64, and `coefficients` plain numbers. As the hot path, it converts only flags.
    """
    first = reals[0]
    kind, torch = type(first), sys.modules.get("torch")
    if kind is not np.ndarray and (torch is None or kind is not torch.Tensor):
        return None
    arrays = (*reals, terminated) if truncated is None else (*reals, terminated, truncated)
    if kind is not np.ndarray and is_traced(*arrays):
        return None
    shape, dtype = first.shape, first.dtype
    for x in arrays:
        if type(x) is not kind or x.shape != shape:
            return None
    for x in reals:
        if x.dtype != dtype:
            return None
    for x in coefficients:
        if not isinstance(x, PLAIN_NUMBER):
            return None
    if not shape or 0 in shape:
        return None
    numbers = tuple(map(float, coefficients))
    if kind is np.ndarray:
        return _on_numpy(name, reals, terminated, truncated, numbers, out) if dtype in _FLOATS else None
    assert torch is not None
    device = first.device
    if dtype not in (torch.float32, torch.float64) or any(x.device != device for x in arrays):
        return None
    flags = terminated.bool(), None if truncated is None else truncated.bool()
    if cuda.launches_on(first):
        return kernels("cuda.estimators").estimate(name, reals, *flags, numbers, out)
    if not first.is_cpu:
        return None
    views = None if out is None else tuple(map(_as_numpy, out))
    results = _on_numpy(name, [_as_numpy(x) for x in reals], _as_numpy(flags[0]), _as_numpy(flags[1]), numbers, views)
    return tuple(map(torch.from_numpy, results))


def _as_numpy(x: Array | None) -> Array:
    return None if x is None else x.numpy(force=True)


def _on_numpy(
    name: str, reals: Sequence[Array], terminated: Array, truncated: Array | None, numbers: Sequence[float], out: Any
) -> tuple[Array, ...]:
    terminated = terminated.astype(_BOOL, copy=False)
    truncated = None if truncated is None else truncated.astype(_BOOL, copy=False)
    return kernels("cpu.estimators").estimate(name, reals, terminated, truncated, numbers, out)

"""Triton kernels for CUDA tensors. This module imports neither Triton nor PyTorch; its submodules import both."""

import functools
import importlib.util
import warnings
from typing import Any

interpreting = False
"""Set by tests, while Triton's interpreter runs the kernels on CPU tensors."""


@functools.cache
def triton_runs_on(device: Any) -> bool:
    """Whether Triton is installed, and can launch a kernel on that CUDA device."""
    if importlib.util.find_spec("triton") is None:
        return False
    try:
        importlib.import_module("canter.kernels.cuda.probe").launch_once(device)
    except Exception as error:  # Each missing part has an exception of its own, an AssertionError among them.
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        warnings.warn(
            f"Triton cannot run on {device}, so Canter uses PyTorch's operations, which are slower. Triton needs a C "
            f"compiler, Python's headers and libcuda.so.1. It gave {cause}",
            stacklevel=2,
        )
        return False
    return True


def launches_on(tensor: Any) -> bool:
    """Whether work on this PyTorch tensor goes to a Triton kernel."""
    return triton_runs_on(tensor.device) if tensor.is_cuda else interpreting and tensor.is_cpu

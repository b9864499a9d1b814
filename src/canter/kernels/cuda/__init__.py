"""Triton kernels for CUDA tensors. This module imports neither Triton nor PyTorch; its submodules import both."""

import functools
import importlib.util
from typing import Any

interpreting = False
"""Set by tests, while Triton's interpreter runs the kernels on CPU tensors."""


@functools.cache
def has_triton() -> bool:
    """Whether Triton is installed."""
    return importlib.util.find_spec("triton") is not None


def launches_on(tensor: Any) -> bool:
    """Whether work on this PyTorch tensor goes to a Triton kernel."""
    return has_triton() if tensor.is_cuda else interpreting and tensor.is_cpu

"""How CPU kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """`numba.njit`, cached on disk wherever Numba finds a folder that it can write to."""
    try:
        return numba.njit(cache=True, nogil=True, **options)(function)
    except RuntimeError:
        # A read-only install and home: compile in each process instead.
        return numba.njit(nogil=True, **options)(function)

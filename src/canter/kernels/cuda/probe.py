"""Trying out Triton, which can be installed where it cannot run."""

# mypy: allow-untyped-defs

import os
import shutil
from typing import Any

import torch
import triton
import triton.language as tl


@triton.jit
def trial_launch(out):
    tl.store(out, 0.0)


def launch_once(device: Any) -> None:
    """Raises unless kernels can run there. Triton first builds C code, against Python's headers and libcuda."""
    # Triton 3.6 builds more for each kernel, so a cache that has this one's proves nothing of the others.
    builds_more = not hasattr(triton.runtime.driver.active.utils, "launch") and not triton.knobs.build.impl
    if builds_more and not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise RuntimeError("Failed to find C compiler.")
    with torch.cuda.device(device):
        trial_launch[(1,)](torch.empty(1, dtype=torch.float32, device=device))

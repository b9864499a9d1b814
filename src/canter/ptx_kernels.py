"""The PTX of Canter's GPU kernels, compiled from the Triton source that the library launches. No GPU is needed."""

import importlib.util

from canter.errors import InvalidHyperparameter, RlError, unknown_name

__all__ = ["KERNELS", "ptx"]

KERNELS = (
    "td_error",
    "ppo_ratio",
    "ppo_ratio_backward",
    "sac_target",
    "per_is_weight",
    "advantage_moments",
    "normalize_advantages",
    "gae",
    "td_lambda",
    "vtrace",
    "retrace",
    "rollout_append",
)
"""The names of the Triton kernels that `ptx` can compile."""

_ARCHITECTURES = (75, 80, 86, 87, 89, 90, 100)


def ptx(name: str, sm: int = 90) -> str:
    """Compiles one of Canter's Triton kernels to PTX, NVIDIA's assembly language, without needing a GPU.

    The kernel is specialized for float32 tensors of 4,096 envs.

    Args:
        name: The kernel's name, one of `KERNELS`.
        sm: The compute capability to compile for: 75, 80, 86, 87, 89, 90 or 100, where 90 means 9.0.

    Returns:
        The PTX text, whose entry point is `<name>_kernel`.

    Raises:
        RlError: If PyTorch or Triton is not installed.
    """
    if name not in KERNELS:
        raise unknown_name("kernel", name, KERNELS)
    if sm not in _ARCHITECTURES:
        raise InvalidHyperparameter(f"sm must be one of {', '.join(map(str, _ARCHITECTURES))}; got {sm!r}.")
    if not all(importlib.util.find_spec(package) for package in ("torch", "triton")):
        raise RlError('PTX needs PyTorch and Triton, which runs on Linux: pip install ".[torch]"')
    from canter.kernels.ptx import compile_kernel

    return compile_kernel(name, int(sm)).asm["ptx"]

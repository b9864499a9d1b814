"""Compiling, with no GPU, the very launches that the library makes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from canter.arrays import Array
from canter.kernels.cuda import elementwise, estimators, normalize, rollout
from canter.kernels.cuda.launching import Launch, plan

_ELEMENT_TYPES = {
    torch.bool: "u1",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


def compile_launch(launch: Launch, sm: int) -> Any:
    """Triton's compiled kernel for compute capability `sm`, specialized as a launch would specialize it."""
    constants = dict(launch.constants)
    options = {"num_warps": constants.pop("num_warps", 4)}
    fixed: dict[tuple[int, ...], Any] = {}
    hints: dict[tuple[int, ...], Any] = {}

    def type_of(value: Any, path: tuple[int, ...]) -> Any:
        parameter = launch.kernel.params[path[0]]
        if isinstance(value, tuple):
            return tuple(type_of(item, (*path, i)) for i, item in enumerate(value))
        specialized = type(value) is int and not parameter.do_not_specialize
        if parameter.is_constexpr or value is None or (specialized and value == 1):
            fixed[path] = value
            return "constexpr"
        if isinstance(value, float):
            return "fp64"
        if isinstance(value, torch.Tensor) or (specialized and value % 16 == 0):
            hints[path] = [["tt.divisibility", 16]]
        if isinstance(value, torch.Tensor):
            return f"*{_ELEMENT_TYPES[value.dtype]}"
        return "i32" if value < 2**31 else "i64"

    values = dict(zip(launch.kernel.arg_names, launch.arguments, strict=False)) | constants
    signature = {name: type_of(values[name], (i,)) for i, name in enumerate(launch.kernel.arg_names)}
    source = ASTSource(launch.kernel, signature, fixed, hints)
    return triton.compile(source, target=GPUTarget("cuda", sm, 32), options=options)


def _typical_calls() -> dict[str, Callable[[], object]]:
    def blank(*shape: int, dtype: Any = torch.float32) -> Array:
        return torch.empty(shape, dtype=dtype, device="meta")

    x, flags = blank(128, 4096), blank(128, 4096, dtype=torch.bool)
    stores = [blank(128, 4096, 8), blank(128, 4096, 2), x, x, x, x, flags, flags]
    appender, step = rollout.Appender(stores, flags), [store[0] for store in stores]
    appender.prepare(step)
    return {
        "td_error": lambda: elementwise.td_error(x, x, x, flags, 0.99),
        "ppo_ratio": lambda: elementwise.ppo_ratio(x, x, 0.2),
        "ppo_ratio_backward": lambda: elementwise.ppo_ratio_backward(x, x, flags),
        "sac_target": lambda: elementwise.sac_target(x, x, x, flags, 0.99, 0.2),
        "per_is_weight": lambda: elementwise.per_is_weight(x[0], 0.4),
        "advantage_moments": lambda: normalize.normalize_advantages(x, None, 1e-8),
        "normalize_advantages": lambda: normalize.normalize_advantages(x[0], None, 1e-8),
        "gae": lambda: estimators.estimate("gae", [x] * 3, flags, flags, (0.99, 0.95)),
        "td_lambda": lambda: estimators.estimate("td_lambda", [x] * 2, flags, flags, (0.99, 0.95)),
        "vtrace": lambda: estimators.estimate("vtrace", [x] * 4, flags, flags, (0.99, 1.0, 1.0)),
        "retrace": lambda: estimators.estimate("retrace", [x] * 4, flags, flags, (0.99, 1.0)),
        "rollout_append": lambda: appender.write(step, 0),
    }


@functools.cache
def compile_kernel(name: str, sm: int) -> Any:
    """The kernel `name`, as it is launched for float32 tensors of 4,096 envs."""
    return compile_launch(plan(_typical_calls()[name])[0], sm)

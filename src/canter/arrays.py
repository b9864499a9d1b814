"""What the Array API standard lacks. A framework is imported only once the caller has passed one of its arrays."""

import dataclasses
import functools
import sys
from typing import Any, Literal, TypeAlias, TypeVar, dataclass_transform

import numpy as np

from canter.errors import InvalidHyperparameter

Array: TypeAlias = Any
"""A NumPy array, a PyTorch tensor or a JAX array."""
Scalar: TypeAlias = Any
"""A plain number, or a zero-dimensional array such as a traced hyperparameter."""
Rng: TypeAlias = Any
"""An `RlHandle`, a NumPy or PyTorch generator, or a JAX key."""
Framework: TypeAlias = Literal["numpy", "torch", "jax"]

PLAIN_NUMBER = (float, int, np.integer, np.floating)
"""The types of a hyperparameter that is not an array."""

_T = TypeVar("_T")
_records_unknown_to_jax: list[type] = []


@dataclass_transform(frozen_default=True)
def record(cls: type[_T]) -> type[_T]:
    """A frozen dataclass that can cross `jax.jit`. It does not unpack, so it can gain fields."""
    cls.__post_init__ = _register_records  # type: ignore[attr-defined]
    _records_unknown_to_jax.append(dataclasses.dataclass(frozen=True, eq=False)(cls))
    return cls


def _register_records(_: object = None) -> None:
    # torch.compile cannot trace into JAX.
    while (
        _records_unknown_to_jax and (jax := sys.modules.get("jax")) and not (sys.modules.get("torch") and is_traced())
    ):
        jax.tree_util.register_dataclass(_records_unknown_to_jax.pop())


def framework_of(*arrays: Any) -> Framework:
    """The framework that the arguments belong to. NumPy arrays, lists and None go along with any other."""
    if len(arrays) == 1 and type(arrays[0]) is np.ndarray:
        return "numpy"
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    has_torch = torch is not None and any(isinstance(x, torch.Tensor) for x in arrays)
    has_jax = jax is not None and any(isinstance(x, jax.Array) for x in arrays)
    if has_torch and has_jax:
        raise InvalidHyperparameter("Got both PyTorch tensors and JAX arrays in one call; pass one kind.")
    return "torch" if has_torch else "jax" if has_jax else "numpy"


def namespace(*arrays: Any) -> Any:
    """The Array API namespace of the arguments."""
    return _namespace(framework_of(*arrays))


def _namespace(framework: Framework) -> Any:
    if framework == "numpy":
        return np
    if framework == "torch":
        import array_api_compat.torch

        return array_api_compat.torch
    import jax

    _register_records()
    return jax.numpy


class Operands:
    """Brings the arrays of one call to one framework, device and working dtype, and results back.

    The arguments decide the result's dtype; half precision is worked on in float32.
    """

    def __init__(self, *arrays: Any) -> None:
        self.framework = framework_of(*arrays)
        self.xp = xp = _namespace(self.framework)
        own = [x for x in arrays if hasattr(x, "dtype") and framework_of(x) == self.framework]
        # A tensor on the host joins those on an accelerator, never the other way round.
        self.device = next((x for x in own if not x.is_cpu), own[0]).device if self.framework == "torch" else None
        floats = [x.dtype for x in own if xp.isdtype(x.dtype, "real floating")]
        default = xp.float64 if self.framework == "numpy" else xp.float32
        self.dtype = functools.reduce(xp.promote_types, floats) if floats else default
        self.working_dtype = xp.float64 if self.dtype == xp.float64 else xp.float32

    def array(self, x: Any, dtype: Any = None) -> Array:
        if isinstance(x, (list, tuple)) and framework_of(*x[:1], *x[-1:]) == "torch":
            raise InvalidHyperparameter("Got a list of tensors where one array is needed; join them with torch.stack.")
        if self.framework != "torch":
            return self.xp.asarray(x, dtype=dtype)
        if isinstance(x, np.ndarray):
            x = x.copy()  # PyTorch takes neither negative strides nor read-only memory.
        # Unlike asarray, as_tensor keeps the autograd graph.
        return sys.modules["torch"].as_tensor(x, dtype=dtype, device=self.device)

    def real(self, x: Any) -> Array:
        return self.array(x, self.working_dtype)

    def constant(self, x: Any) -> Array:
        return stop_gradient(self.real(x))

    def flag(self, x: Any) -> Array:
        return self.array(x, self.xp.bool)

    def coefficient(self, x: Scalar) -> Scalar:
        """A hyperparameter that will not widen the working dtype. A plain number stays off the device."""
        return float(x) if isinstance(x, PLAIN_NUMBER) else self.constant(x)

    def result(self, x: Array) -> Array:
        return x if x.dtype == self.dtype else self.xp.astype(x, self.dtype)


def is_traced(*arguments: Any) -> bool:
    """Whether PyTorch is compiling, or a tensor among the arguments is under `torch.func` and so has no memory."""
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling():
        return True
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
    return any(isinstance(x, torch.Tensor) and is_wrapped(x) for x in arguments)


def is_readable(x: Any) -> bool:
    """Whether a check may look at the values: they are neither traced nor on an accelerator."""
    framework = framework_of(x)
    if framework == "torch":
        return bool(x.device.type == "cpu" and not is_traced(x))
    if framework == "jax":
        return not isinstance(x, sys.modules["jax"].core.Tracer) and all(d.platform == "cpu" for d in x.devices())
    return True


def default_device() -> Any:
    """JAX's default device, which `jax.default_device` changes. A run's programs are traced with the run's own."""
    jax = sys.modules["jax"]
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def targets_cpu() -> bool:
    """Whether JAX code that is now traced or run is for a CPU. `jax.default_backend` ignores the default device."""
    jax = sys.modules["jax"]
    return (default_device().platform if jax.config.jax_default_device else jax.default_backend()) == "cpu"


def stop_gradient(x: Array) -> Array:
    framework = framework_of(x)
    if framework == "torch":
        return x.detach()
    return sys.modules["jax"].lax.stop_gradient(x) if framework == "jax" else x


def clamp(x: Array, low: Scalar, high: Scalar) -> Array:
    """`clip`, with the same gradient at the bounds in every framework: 1."""
    xp = namespace(x)
    return xp.where(x < low, low, xp.where(x > high, high, x))


def log_softmax(x: Array) -> Array:
    xp = namespace(x)
    shifted = x - stop_gradient(xp.max(x, axis=-1, keepdims=True))
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))


def softplus(x: Array) -> Array:
    xp = namespace(x)
    return xp.logaddexp(x, xp.zeros_like(x))


def pick(values: Array, index: Array) -> Array:
    """`values[..., index]` row by row, as a masked sum: its gradient needs no scatter."""
    operands = Operands(values)
    xp = operands.xp
    columns = xp.broadcast_to(xp.arange(values.shape[-1], device=operands.device), values.shape)
    return xp.sum(xp.where(columns == index[..., None], values, 0), axis=-1)


def where_leading(flags: Array, x: Array, otherwise: Any) -> Array:
    """`where`, with `flags` on the leading axes of `x` instead of its last."""
    leading = flags.reshape(*flags.shape, *[1] * (x.ndim - flags.ndim))
    return namespace(flags, x, otherwise).where(leading, x, otherwise)


def draw(kind: Literal["normal", "uniform"], rng: Rng, like: Array) -> Array:
    """Standard normal, or uniform on [0, 1), with the shape, dtype and device of `like`."""
    operands = Operands(like)
    rng = getattr(rng, "rng", rng)
    shape = tuple(like.shape)
    if isinstance(rng, np.random.Generator):
        if operands.framework == "jax" and isinstance(like, sys.modules["jax"].core.Tracer):
            raise InvalidHyperparameter("rng must be a JAX key under a JAX transformation, or the noise is drawn once.")
        sample: Any = rng.standard_normal if kind == "normal" else rng.random
        return operands.real(sample(shape, dtype=np.float64 if like.dtype == operands.xp.float64 else np.float32))
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(rng, torch.Generator) and operands.framework != "jax":
        dtype = torch.float64 if like.dtype == operands.xp.float64 else torch.float32
        sample = torch.randn if kind == "normal" else torch.rand
        noise = sample(shape, generator=rng, dtype=dtype, device=rng.device)
        return operands.real(noise if operands.framework == "torch" else noise.cpu().numpy())
    if framework_of(rng) == "jax" and operands.framework != "torch":
        jax_dtype = like.dtype if operands.framework == "jax" else np.float32
        return operands.real(getattr(sys.modules["jax"].random, kind)(rng, shape, jax_dtype))
    raise InvalidHyperparameter(
        f"rng must be an RlHandle, or a generator or key that suits {operands.framework} arrays; "
        f"got {type(rng).__name__}."
    )

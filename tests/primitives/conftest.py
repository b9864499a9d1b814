"""Fixtures that run one test down every path of the primitives: `path(function, *arrays)` gives NumPy results."""

import contextlib
import dataclasses

import jax
import numpy as np
import pytest
import torch

from canter.primitives import fused
from tests.kernels.cuda.devices import KERNEL_DEVICES, kernel_device


def _to_numpy(x):
    if isinstance(x, tuple | list):
        return tuple(map(_to_numpy, x))
    if dataclasses.is_dataclass(x):
        return type(x)(**{name: _to_numpy(value) for name, value in vars(x).items()})
    return x.numpy(force=True) if isinstance(x, torch.Tensor) else np.asarray(x)


class Path:
    """Lists and NumPy arrays among the arguments become this path's arrays; lists of floats become float32."""

    def __init__(self, name, device):
        self.name, self.device = name, device

    def array(self, x):
        if isinstance(x, list):
            x = np.array(x, np.float32 if np.array(x).dtype.kind == "f" else None)
        if not isinstance(x, np.ndarray) or self.name.startswith("numpy"):
            return x
        return jax.numpy.asarray(x) if self.name.startswith("jax") else torch.tensor(x.copy(), device=self.device)

    def __call__(self, function, *arrays, **options):
        return _to_numpy(self._run(function, arrays, options))

    def gradients(self, function, *arrays, **options):
        """Of a scalar function, for each positional argument, which must be real. Zeros where none flows."""
        if self.name.startswith("jax"):
            return self(jax.grad(function, argnums=tuple(range(len(arrays)))), *arrays, **options)
        leaves = [self.array(x).requires_grad_() for x in arrays]
        found = torch.autograd.grad(self._run(function, leaves, options), leaves, materialize_grads=True)
        return _to_numpy(found)

    def _run(self, function, arrays, options):
        named = {name: self.array(x) for name, x in options.items() if isinstance(x, list | np.ndarray)}

        def bound(arrays, named):
            return function(*arrays, **options | named)

        compiled = self.name in ("jax-jit", "jax-log-depth")
        return (jax.jit(bound) if compiled else bound)([self.array(x) for x in arrays], named)


@contextlib.contextmanager
def _open(name):
    with contextlib.ExitStack() as stack:
        patch, device = stack.enter_context(pytest.MonkeyPatch.context()), "cpu"
        if name.endswith("formula"):
            patch.setattr(fused, "estimate", lambda *_: None)
        elif name == "jax-log-depth":
            patch.setattr(jax, "default_backend", lambda: "gpu")
        elif name in ("interpreter", "cuda"):
            device = stack.enter_context(kernel_device(name)).name
        yield Path(name, device)


_DIFFERENTIABLE = ["torch", "jax-jit", *KERNEL_DEVICES]


@pytest.fixture(params=["numpy", "jax", *_DIFFERENTIABLE])
def path(request):
    """Each framework, and the Triton kernels."""
    with _open(request.param) as found:
        yield found


@pytest.fixture(params=_DIFFERENTIABLE)
def gradient_path(request):
    with _open(request.param) as found:
        yield found


@pytest.fixture(params=["numpy", "numpy-formula", "torch-formula", "jax-log-depth", *_DIFFERENTIABLE])
def scan_path(request):
    """Each way of solving the estimators' recurrence. "numpy" and "torch" are the Numba kernels."""
    with _open(request.param) as found:
        yield found

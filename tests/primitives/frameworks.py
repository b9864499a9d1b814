"""One way to make arrays, generators and gradients in each framework."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

_NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
CUDA = pytest.param("cuda", marks=_NEEDS_GPU)
everywhere = pytest.mark.parametrize("place", ["numpy", "cpu", "jax", CUDA], ids=["numpy", "torch", "jax", "cuda"])
differentiable = pytest.mark.parametrize("place", ["cpu", "jax", CUDA], ids=["torch", "jax", "cuda"])


def put(place, x, dtype=np.float32):
    """`place` is "numpy", "jax" or a PyTorch device."""
    x = np.array(x, dtype)
    return x if place == "numpy" else jnp.asarray(x) if place == "jax" else torch.as_tensor(x, device=place)


def host(x):
    return x.detach().cpu().numpy() if isinstance(x, torch.Tensor) else np.asarray(x)


def generator(place, seed=0):
    if place == "jax":
        return jax.random.key(seed)
    return np.random.default_rng(seed) if place == "numpy" else torch.Generator(place).manual_seed(seed)


def gradients(place, function, *values):
    """Of the sum of `function(*values)`, as NumPy arrays. JAX works under jit."""
    values = [put(place, x) for x in values]
    if place == "jax":
        return [host(g) for g in jax.jit(jax.grad(lambda xs: function(*xs).sum()))(values)]
    values = [x.requires_grad_() for x in values]
    return [host(g) for g in torch.autograd.grad(function(*values).sum(), values, materialize_grads=True)]


def assert_close(found, expected, tolerance=1e-5):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(host(found), host(expected), rtol=tolerance, atol=tolerance)

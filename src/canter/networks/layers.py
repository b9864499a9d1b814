"""Dense layers, and the multilayer perceptron made of them."""

import itertools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.arrays import targets_cpu
from canter.networks.batch_axis import split_along
from canter.networks.fused import fused_mlp, is_fusable
from canter.stored import stored_as

Activation: TypeAlias = Literal["tanh", "relu", "elu", "silu"]


class Architecture(NamedTuple):
    """The description of a network's layers. An algorithm's `architecture` property makes one from its config.

    Args:
        hidden_sizes: The width of each hidden layer.
        activation: "tanh", "relu", "elu", "silu", or an elementwise function.
        orthogonal: Whether weights start orthogonal, with a gain of `sqrt(2)` in hidden layers, and biases start at 0.
            Otherwise both start uniform within `1 / sqrt(n_in)` of 0, as in PyTorch.
        layer_norm: Whether each hidden layer has layer normalization before its activation.
        encoder: What turns an observation into a vector: "auto" uses convolutions for images, "flat" flattens them, and
            a function from `(key, observation_space)` to an Equinox module makes your own.
    """

    hidden_sizes: tuple[int, ...]
    activation: Activation
    orthogonal: bool = False
    layer_norm: bool = False
    encoder: Any = "auto"

    def with_sizes(self, hidden_sizes: tuple[int, ...] | None) -> "Architecture":
        """Makes a copy with other hidden layers, such as a critic's.

        Args:
            hidden_sizes: The new widths. None keeps the current ones.

        Returns:
            The new `Architecture`.
        """
        return self if hidden_sizes is None else self._replace(hidden_sizes=hidden_sizes)


@jax.custom_vjp
def product(weight: jax.Array, columns: jax.Array) -> jax.Array:
    return weight @ columns


def _product_gradients(inputs: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    weight, columns = inputs
    # XLA's fastest CPU kernels take no transposed left operand. A barrier has one laid out anew, which pays if small.
    pays = weight.size <= 128 * 128 and targets_cpu()
    lay_out: Any = jax.lax.optimization_barrier if pays else lambda x: x
    cotangent = lay_out(cotangent)
    return cotangent @ columns.T, lay_out(lay_out(weight.T) @ cotangent)


product.defvjp(lambda weight, columns: (weight @ columns, (weight, columns)), _product_gradients)


@jax.custom_jvp
def _relu(x: jax.Array) -> jax.Array:
    return jnp.maximum(x, 0)


# Reading the slope off the output lets the input be freed, which keeps wide layers in the cache.
_relu.defjvps(lambda tangent, output, x: tangent * jnp.sign(output))
_ACTIVATIONS: dict[str, Any] = {"tanh": jnp.tanh, "relu": _relu, "elu": jax.nn.elu, "silu": jax.nn.silu}


def activate(activation: Activation | Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Applies an activation given by name, or as an elementwise function."""
    return activation(x) if callable(activation) else _ACTIVATIONS[activation](x)


@stored_as("weight", "bias")
class Dense(eqx.Module):
    """A linear layer, `[n_in, batch]` to `[n_out, batch]`. With the batch last, narrow layers vectorize well."""

    weight: jax.Array
    bias: jax.Array

    @classmethod
    def several(cls, key: jax.Array, sizes: list[tuple[int, int]]) -> list["Dense"]:
        """A layer for each `(n_in, n_out)`, started as PyTorch's are."""
        drawn = _draw_layers(jax.random.uniform, key, sizes)
        return [
            cls(*((2 * x - 1) / math.sqrt(layer.weight.shape[1]) for x in (layer.weight, layer.bias)))
            for layer in drawn
        ]

    def __call__(self, columns: jax.Array) -> jax.Array:
        return product(self.weight, columns) + self.bias[:, None]


def draw_at_once(draw: Any, key: jax.Array, sizes: list[int]) -> list[jax.Array]:
    """A vector of each size. One draw serves all, since each would be a kernel of its own to compile."""
    ends = list(itertools.accumulate(sizes))
    return jnp.split(jax.lax.optimization_barrier(draw(key, (ends[-1],), jnp.float32)), ends[:-1])


def _draw_layers(draw: Any, key: jax.Array, sizes: list[tuple[int, int]]) -> list[Dense]:
    parts = draw_at_once(draw, key, [(n_in + 1) * n_out for n_in, n_out in sizes])
    return [Dense(x[n_out:].reshape(n_out, n_in), x[:n_out]) for x, (n_in, n_out) in zip(parts, sizes, strict=True)]


@stored_as("scale", "shift")
class LayerNorm(eqx.Module):
    """Standardizes each column of `[n, batch]`, and then scales and shifts each row (arXiv:1607.06450)."""

    scale: jax.Array
    shift: jax.Array

    def __init__(self, n: int) -> None:
        self.scale, self.shift = jnp.ones(n, jnp.float32), jnp.zeros(n, jnp.float32)

    def __call__(self, columns: jax.Array) -> jax.Array:
        return self._of_centred(columns - columns.mean(axis=0, keepdims=True))

    def after(self, layer: Dense, columns: jax.Array) -> jax.Array:
        """`self(layer(columns))`. Centring the weights centres its outputs, and spares passes over the batch."""
        return self._of_centred(jax.tree.map(lambda x: x - x.mean(axis=0, keepdims=True), layer)(columns))

    def _of_centred(self, centred: jax.Array) -> jax.Array:
        standard = centred * jax.lax.rsqrt((centred * centred).mean(axis=0, keepdims=True) + 1e-6)
        return standard * self.scale[:, None] + self.shift[:, None]


def _orthogonal(normal: jax.Array) -> jax.Array:
    """A uniformly drawn orthogonal matrix, from one of standard normal numbers."""
    if normal.shape[0] < normal.shape[1]:
        return _orthogonal(normal.T).T
    q, r = jnp.linalg.qr(normal)
    return q * jnp.sign(jnp.diag(r))[None]


@stored_as("layers", "norms")
class MLP(eqx.Module):
    """A multilayer perceptron: hidden layers with activations, and then a linear output layer.

    Args:
        key: A JAX random key, for the initial weights.
        n_in: The size of an input.
        n_out: The size of an output.
        architecture: The hidden layers and their initialization. Its `encoder` is not used.
        gain: The scale of the output layer's initial weights, if `architecture.orthogonal` is true.
    """

    layers: tuple[Dense, ...]
    norms: tuple[LayerNorm, ...]
    activation: Activation = eqx.field(static=True)

    def __init__(self, key: jax.Array, n_in: int, n_out: int, architecture: Architecture, gain: float = 1.0) -> None:
        sizes = list(itertools.pairwise([n_in, *architecture.hidden_sizes, n_out]))
        if architecture.orthogonal:
            drawn = zip(
                _draw_layers(jax.random.normal, key, sizes), [math.sqrt(2)] * len(sizes[1:]) + [gain], strict=True
            )
            layers = [Dense(scale * _orthogonal(layer.weight), jnp.zeros_like(layer.bias)) for layer, scale in drawn]
        else:
            layers = Dense.several(key, sizes)
        self.layers = tuple(layers)
        self.activation = architecture.activation
        self.norms = tuple(map(LayerNorm, architecture.hidden_sizes)) if architecture.layer_norm else ()

    def __call__(self, x: jax.Array) -> jax.Array:
        """Applies the network.

        Args:
            x: The inputs, `[..., n_in]`.

        Returns:
            The outputs, `[..., n_out]`.
        """
        rows = x.reshape(-1, x.shape[-1])
        is_plain = not self.norms and all(type(layer) is Dense for layer in self.layers)
        parameters = [x for layer in self.layers if is_plain for x in (layer.weight, layer.bias)]
        if is_plain and is_fusable(self.activation, rows, parameters):
            return fused_mlp(self.activation, rows, *parameters).reshape(*x.shape[:-1], -1)
        columns = split_along(rows, 0).T
        for index, layer in enumerate(self.layers[:-1]):
            columns = self.norms[index].after(layer, columns) if self.norms else layer(columns)
            columns = activate(self.activation, columns)
        return self.layers[-1](columns).T.reshape(*x.shape[:-1], -1)

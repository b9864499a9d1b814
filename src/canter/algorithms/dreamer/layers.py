"""Dreamer's layers. Each is built with its weights set to their standard deviation, and `drawn` makes them random."""

import itertools
import math
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.networks.layers import Activation, Dense, activate, draw_at_once
from canter.stored import stored_as

Module = TypeVar("Module")
# The standard deviation of a standard normal that is cut off at -2 and 2.
_TRUNCATED_STD = 0.8796


def spread(shape: tuple[int, ...], fan_in: int, gain: float = 1.0) -> jax.Array:
    return jnp.full(shape, gain / math.sqrt(fan_in), jnp.float32)


def dense(n_in: int, n_out: int, gain: float = 1.0) -> Dense:
    return Dense(spread((n_out, n_in), n_in, gain), jnp.zeros(n_out, jnp.float32))


def _truncated_normal(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jax.random.truncated_normal(key, -2, 2, shape, dtype) / _TRUNCATED_STD


def drawn(module: Module, key: jax.Array) -> Module:
    spreads, rest = eqx.partition(module, lambda x: x.ndim > 1)
    leaves, structure = jax.tree.flatten(spreads)
    parts = draw_at_once(_truncated_normal, key, [leaf.size for leaf in leaves])
    weights = [leaf * part.reshape(leaf.shape) for leaf, part in zip(leaves, parts, strict=True)]
    return eqx.combine(jax.tree.unflatten(structure, weights), rest)


@stored_as("scale")
class Activate(eqx.Module):
    """RMS normalization over the first axis (arXiv:1910.07467), and then the activation."""

    scale: jax.Array
    activation: Activation = eqx.field(static=True)

    def __init__(self, n: int, activation: Activation) -> None:
        self.scale = jnp.ones(n, jnp.float32)
        self.activation = activation

    def __call__(self, x: jax.Array) -> jax.Array:
        columns = x.reshape(len(x), -1)
        normal = columns * jax.lax.rsqrt((columns * columns).mean(axis=0, keepdims=True) + 1e-4)
        return activate(self.activation, normal * self.scale[:, None]).reshape(x.shape)


@stored_as("layers")
class Stack(eqx.Module):
    """`[n_in, ...]` through hidden layers, and through a linear one scaled by `gain` if `n_out` is given."""

    layers: tuple[Any, ...]
    size: int = eqx.field(static=True)

    def __init__(
        self, n_in: int, hidden: tuple[int, ...], activation: Activation, n_out: int | None = None, gain: float = 1.0
    ) -> None:
        sizes = [n_in, *hidden]
        layers = [x for a, b in itertools.pairwise(sizes) for x in (dense(a, b), Activate(b, activation))]
        self.layers = tuple(layers) if n_out is None else (*layers, dense(sizes[-1], n_out, gain))
        self.size = sizes[-1] if n_out is None else n_out

    def __call__(self, x: jax.Array) -> jax.Array:
        columns = x.reshape(len(x), -1)
        for layer in self.layers:
            columns = layer(columns)
        return columns.reshape(self.size, *x.shape[1:])

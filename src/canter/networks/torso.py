"""Layers, and the network from an observation to a vector that every head is built on."""

import itertools
import math
from typing import Literal, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.networks.encoders import feature_size, features
from canter.steps import Spec, Tree

Activation: TypeAlias = Literal["tanh", "relu", "elu", "silu"]


class Architecture(NamedTuple):
    """With `orthogonal`, weights start orthogonal and biases at 0; otherwise both start as PyTorch's do."""

    hidden_sizes: tuple[int, ...]
    activation: Activation
    orthogonal: bool = False


class Dense(eqx.Module):
    weight: jax.Array
    bias: jax.Array

    def __init__(self, key: jax.Array, n_in: int, n_out: int, orthogonal_gain: float | None) -> None:
        if orthogonal_gain is None:
            drawn = jax.random.uniform(key, (n_in + 1, n_out), jnp.float32, -1, 1) / math.sqrt(n_in)
            self.weight, self.bias = drawn[:-1], drawn[-1]
        else:
            self.weight = jax.nn.initializers.orthogonal(orthogonal_gain)(key, (n_in, n_out), jnp.float32)
            self.bias = jnp.zeros(n_out, jnp.float32)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x @ self.weight + self.bias[None]


class MLP(eqx.Module):
    """`[..., n_in]` to `[..., n_out]`. `gain` scales an orthogonal last layer."""

    layers: tuple[Dense, ...]
    activation: Activation = eqx.field(static=True)

    def __init__(self, key: jax.Array, n_in: int, n_out: int, architecture: Architecture, gain: float = 1.0) -> None:
        sizes = list(itertools.pairwise([n_in, *architecture.hidden_sizes, n_out]))
        gains = [math.sqrt(2)] * len(architecture.hidden_sizes) + [gain]
        self.layers = tuple(
            Dense(key, *size, gain if architecture.orthogonal else None)
            for key, size, gain in zip(jax.random.split(key, len(sizes)), sizes, gains, strict=True)
        )
        self.activation = architecture.activation

    def __call__(self, x: jax.Array) -> jax.Array:
        rows = x.reshape(-1, x.shape[-1])
        for layer in self.layers[:-1]:
            rows = getattr(jax.nn, self.activation)(layer(rows))
        return self.layers[-1](rows).reshape(*x.shape[:-1], -1)


class Network(eqx.Module):
    """An observation, and `n_extra` further inputs such as an action, to `[..., n_out]`."""

    mlp: MLP
    spec: Spec = eqx.field(static=True)

    def __init__(
        self, key: jax.Array, spec: Spec, n_out: int, architecture: Architecture, *, n_extra: int = 0, gain: float = 1.0
    ) -> None:
        self.mlp = MLP(key, feature_size(spec.observation_space) + n_extra, n_out, architecture, gain)
        self.spec = spec

    def __call__(self, obs: Tree, *extra: jax.Array) -> jax.Array:
        return self.mlp(jnp.concatenate([features(self.spec.observation_space, obs), *extra], axis=-1))

"""A critic whose layers are batch-renormalised (arXiv:1702.03275)."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.arrays import Scalar
from canter.networks.encoders import Encoder, joined, make_encoder
from canter.networks.layers import MLP, Architecture, activate
from canter.steps import Spec, Tree
from canter.stored import stored_as

_EPS = 1e-3


@stored_as("mean", "variance")
class Statistics(NamedTuple):
    """A layer's running mean and variance, `[n, 1]`."""

    mean: jax.Array
    variance: jax.Array


class Learning(NamedTuple):
    """How a training pass uses its batch. Until it `corrects`, it is plain batch normalisation."""

    momentum: Scalar
    corrects: jax.Array


@stored_as("scale", "shift")
class BatchRenorm(eqx.Module):
    """For `[n, batch]`. Its statistics are held apart, so that no optimizer touches them."""

    scale: jax.Array
    shift: jax.Array

    def __init__(self, n: int) -> None:
        self.scale, self.shift = jnp.ones((n, 1), jnp.float32), jnp.zeros((n, 1), jnp.float32)

    def __call__(self, x: jax.Array, running: Statistics, learning: Learning | None) -> tuple[jax.Array, Statistics]:
        running_rate = jax.lax.rsqrt(running.variance + _EPS)
        if learning is None:
            return (x - running.mean) * (running_rate * self.scale) + self.shift, running
        mean = x.mean(axis=1, keepdims=True)
        variance = jnp.square(x - mean).mean(axis=1, keepdims=True)
        rate = jax.lax.rsqrt(variance + _EPS)
        # Within these limits the result is that of the running statistics, and the gradient that of the batch's.
        stretch = jnp.where(learning.corrects, jnp.clip(running_rate / rate, 1 / 3, 3), 1)
        offset = jnp.where(learning.corrects, jnp.clip((mean - running.mean) * running_rate, -5, 5), 0)
        stretch, offset, batch = jax.lax.stop_gradient((stretch, offset, Statistics(mean, variance)))
        moved = jax.tree.map(lambda old, new: old + (1 - learning.momentum) * (new - old), running, batch)
        return (x - mean) * (rate * stretch * self.scale) + (offset * self.scale + self.shift), moved


@stored_as("encoder", "mlp", "norms")
class RenormalizedCritic(eqx.Module):
    """Observations and actions `[batch, ...]` to values `[batch]`, with each layer's input renormalised."""

    encoder: Encoder
    mlp: MLP
    norms: tuple[BatchRenorm, ...]

    def __init__(self, key: jax.Array, spec: Spec, architecture: Architecture) -> None:
        self.encoder = make_encoder(key, spec, architecture)
        self.mlp = MLP(key, self.encoder.size + spec.action_size, 1, architecture)
        self.norms = tuple(BatchRenorm(layer.weight.shape[1]) for layer in self.mlp.layers)

    def initial_statistics(self) -> tuple[Statistics, ...]:
        return tuple(Statistics(jnp.zeros_like(norm.scale), jnp.ones_like(norm.scale)) for norm in self.norms)

    def __call__(
        self, statistics: tuple[Statistics, ...], obs: Tree, action: jax.Array, learning: Learning | None = None
    ) -> tuple[jax.Array, tuple[Statistics, ...]]:
        """Also returns the statistics, which move only when `learning`."""
        after: list[Statistics] = []
        x = joined(self.encoder(obs), action).T
        for layer, norm, running in zip(self.mlp.layers, self.norms, statistics, strict=True):
            x, moved = norm(activate(self.mlp.activation, x) if after else x, running, learning)
            x = layer(x)
            after.append(moved)
        return x[0], tuple(after)

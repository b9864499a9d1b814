"""Networks whose layers are batch-renormalized (arXiv:1702.03275)."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.arrays import Scalar
from canter.networks.encoders import Encoder, joined, make_encoder
from canter.networks.layers import MLP, Architecture, activate, product
from canter.primitives.distributions import GaussianPolicy
from canter.steps import Spec, Tree
from canter.stored import stored_as

_EPS = 1e-3


@stored_as("mean", "variance")
class Statistics(NamedTuple):
    """A layer's running mean and variance, `[n, 1]`."""

    mean: jax.Array
    variance: jax.Array


Running = tuple[Statistics, ...]
"""Those of each layer of a network."""


class Learning(NamedTuple):
    """How a training pass uses its batch. Until it `corrects`, it is plain batch normalization."""

    momentum: Scalar
    corrects: jax.Array | bool = False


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
class RenormalizedNetwork(eqx.Module):
    """An observation `[batch, ...]`, and any action, to `[batch, n_out]`.

    The input is renormalized, and each hidden layer too: after its activation, or with `norm_first` before it.
    """

    encoder: Encoder
    mlp: MLP
    norms: tuple[BatchRenorm, ...]
    norm_first: bool = eqx.field(static=True)

    def __init__(
        self, key: jax.Array, spec: Spec, n_out: int, architecture: Architecture, n_extra: int, norm_first: bool = False
    ) -> None:
        self.encoder = make_encoder(key, spec, architecture)
        self.mlp = MLP(key, self.encoder.size + n_extra, n_out, architecture)
        self.norms = tuple(BatchRenorm(layer.weight.shape[1]) for layer in self.mlp.layers)
        self.norm_first = norm_first

    @property
    def spec(self) -> Spec:
        return self.encoder.spec

    def initial_statistics(self) -> Running:
        return tuple(Statistics(jnp.zeros_like(norm.scale), jnp.ones_like(norm.scale)) for norm in self.norms)

    def with_unit_weights(self) -> "RenormalizedNetwork":
        """With the weights into each unit scaled to a norm of 1."""
        weights = [layer.weight for layer in self.mlp.layers]
        scaled = [x * jax.lax.rsqrt(jnp.square(x).sum(axis=1, keepdims=True) + 1e-12) for x in weights]
        return eqx.tree_at(lambda network: [layer.weight for layer in network.mlp.layers], self, scaled)

    def __call__(
        self, statistics: Running, obs: Tree, *action: jax.Array, learning: Learning | None = None
    ) -> tuple[jax.Array, Running]:
        """Also returns the statistics, which move only when `learning`."""
        after: list[Statistics] = []
        x = joined(self.encoder(obs), *action).T
        for layer, norm, running in zip(self.mlp.layers, self.norms, statistics, strict=True):
            x, moved = norm(activate(self.mlp.activation, x) if after and not self.norm_first else x, running, learning)
            x = activate(self.mlp.activation, x) if after and self.norm_first else x
            after.append(moved)
            # A norm cancels a bias before it, whose gradient is then rounding noise that Adam would follow.
            x = product(layer.weight, x) if self.norm_first and len(after) < len(self.norms) else layer(x)
        return x.T, tuple(after)


def each_output(
    networks: tuple[RenormalizedNetwork, ...],
    statistics: tuple[Running, ...],
    obs: Tree,
    action: jax.Array,
    learning: Learning | None = None,
) -> tuple[jax.Array, tuple[Running, ...]]:
    """`[network, n_out, batch]`, and the statistics afterwards."""
    passes = [net(running, obs, action, learning=learning) for net, running in zip(networks, statistics, strict=True)]
    return jnp.stack([outputs.T for outputs, _ in passes]), tuple(after for _, after in passes)


@stored_as("network")
class RenormalizedActor(eqx.Module):
    """As `SquashedActor`, for a batch. Also returns the statistics."""

    network: RenormalizedNetwork

    def __init__(self, key: jax.Array, spec: Spec, architecture: Architecture, norm_first: bool = False) -> None:
        self.network = RenormalizedNetwork(key, spec, 2 * spec.action_size, architecture, 0, norm_first)

    def __call__(
        self, statistics: Running, obs: Tree, learning: Learning | None = None
    ) -> tuple[GaussianPolicy, Running]:
        outputs, statistics = self.network(statistics, obs, learning=learning)
        return GaussianPolicy(*jnp.split(outputs, 2, axis=-1), squash=True), statistics


class ActorWithStatistics(NamedTuple):
    """A policy."""

    actor: RenormalizedActor
    statistics: Running

    def __call__(self, obs: Tree) -> GaussianPolicy:
        return self.actor(self.statistics, obs)[0]

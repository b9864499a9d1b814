"""The actor, its imagined rollouts in the world model, and the returns that it and the critic learn from."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.algorithms.dreamer.layers import Stack
from canter.algorithms.dreamer.observations import split_by
from canter.algorithms.dreamer.rssm import UNIFORM_MIX
from canter.algorithms.dreamer.scalars import binned_mean
from canter.algorithms.dreamer.world import WorldModel
from canter.arrays import Scalar
from canter.networks import Architecture
from canter.networks.heads import ActionParameters, Distribution
from canter.primitives.distributions import CategoricalPolicy
from canter.primitives.scan import backward_scan
from canter.steps import MASK, Spec, Tree
from canter.stored import stored_as

_LEAST_STD, _MOST_STD = 0.1, 1.0


@stored_as("network")
class LatentActor(eqx.Module):
    """Features `[n, ...]` to a distribution over any action space. `mask` is `[..., options]`."""

    network: Stack
    spec: Spec = eqx.field(static=True)

    def __init__(self, spec: Spec, n_features: int, architecture: Architecture) -> None:
        n_out = sum(spec.action_choices) + 2 * spec.action_size
        self.spec = spec
        self.network = Stack(n_features, architecture.hidden_sizes, architecture.activation, n_out, gain=0.01)

    def __call__(self, features: jax.Array, mask: jax.Array | None) -> Distribution:
        choices, n_real = self.spec.action_choices, self.spec.action_size
        *logits, mean, spread = split_by(jnp.moveaxis(self.network(features), 0, -1), [*choices, n_real, n_real], -1)
        masks = [None] * len(choices) if mask is None else split_by(mask, choices, -1)
        outputs = jnp.concatenate([*map(_mixed_logits, logits, masks), jnp.tanh(mean)], axis=-1)
        log_std = jnp.log(_LEAST_STD + (_MOST_STD - _LEAST_STD) * jax.nn.sigmoid(spread + 2))
        return ActionParameters(outputs, log_std).distribution(self.spec, None if mask is None else {MASK: mask})


def _mixed_logits(logits: jax.Array, mask: jax.Array | None) -> jax.Array:
    n_legal = logits.shape[-1] if mask is None else jnp.maximum(mask.sum(axis=-1, keepdims=True), 1)
    return jnp.log((1 - UNIFORM_MIX) * CategoricalPolicy(logits, mask=mask).probs + UNIFORM_MIX / n_legal)


class Dream(NamedTuple):
    """`features` is `[n, horizon + 1, starts]`. The others are `[horizon, starts, ...]`, for the steps between."""

    features: jax.Array
    action: Tree
    mask: jax.Array | None
    reward: jax.Array
    continues: jax.Array


def dream(world: WorldModel, actor: LatentActor, starts: jax.Array, horizon: int, key: jax.Array) -> Dream:
    """Imagine a rollout from each of the features `starts`, `[n, starts]`. No gradient passes through it."""
    world, actor, starts = jax.lax.stop_gradient((world, actor, starts))

    def step(features: jax.Array, given: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, Dream]:
        key, uniform = given
        mask = world.likely_mask(features)
        action = actor(features, mask).sample(key)
        after = world.rssm.imagine(features, world.action_features(action), uniform)
        return after, Dream(
            after, action, mask, binned_mean(world.reward(after)), jax.nn.sigmoid(world.continues(after)[0])
        )

    action_key, latent_key = jax.random.split(key)
    given = jax.random.split(action_key, horizon), world.rssm.noise(latent_key, horizon, starts.shape[-1])
    _, steps = jax.lax.scan(step, starts, given)
    return steps._replace(features=jnp.concatenate([starts[None], steps.features]).swapaxes(0, 1))


def imagined_returns(rewards: jax.Array, next_values: jax.Array, discounts: jax.Array, lam: Scalar) -> jax.Array:
    """Lambda-returns along `[time, ...]`, where each step has its own discount: gamma times the chance to go on."""
    bootstrap = jnp.concatenate([(1 - lam) * next_values[:-1], next_values[-1:]])
    return backward_scan(discounts * lam, rewards + discounts * bootstrap)


def track_spread(spread: jax.Array, returns: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The running distance from the returns' 5th percentile to their 95th, and what to divide advantages by.

    That is never under 1, or the noise in sparse rewards would be blown up until it outweighed the entropy bonus.
    """
    low, high = jnp.percentile(returns, jnp.array([5.0, 95.0]))
    spread = spread + 0.01 * (high - low - spread)
    return spread, jnp.maximum(spread, 1)

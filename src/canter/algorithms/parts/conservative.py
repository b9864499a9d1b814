"""The conservative penalty, which holds down the value of actions that the data lacks (arXiv:2006.04779)."""

import math

import jax
import jax.numpy as jnp

from canter.algorithms.parts.optimize import Trained, descend
from canter.algorithms.parts.transitions import Transitions
from canter.arrays import Scalar
from canter.networks import SquashedActor

_LARGEST_LOG_MULTIPLIER = math.log(1e6)


def action_proposals(actor: SquashedActor, data: Transitions, n: int, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Actions `[3 * n, batch, ...]` and their log-densities: uniform ones, and `actor`'s at `obs` and at `next_obs`."""
    uniform_key, policy_key = jax.random.split(key)
    uniform = jax.random.uniform(uniform_key, (n, *data.action.shape), jnp.float32, -1, 1)
    both = jax.tree.map(lambda *obs: jnp.stack(obs), data.obs, data.next_obs)
    drawn = jax.vmap(actor(both).sample_and_log_prob)(jax.random.split(policy_key, n))
    actions, log_probs = (x.reshape(2 * n, *x.shape[2:]) for x in drawn)
    flat = jnp.full(uniform.shape[:-1], -uniform.shape[-1] * math.log(2), jnp.float32)
    return jnp.concatenate([uniform, actions]), jnp.concatenate([flat, log_probs])


def soft_maximum(q: jax.Array, log_densities: jax.Array, floor: jax.Array | None = None) -> jax.Array:
    """`logsumexp(max(q, floor) - log_densities)` over sampled actions, as `[critic, batch]`.

    `q` is `[critic, action, batch]`, `log_densities` is `[action, batch]`, and `floor` is `[batch]`.
    """
    q = q if floor is None else jnp.maximum(q, floor[None, None])
    return jax.nn.logsumexp(q - log_densities[None], axis=1)


def fit_multiplier(
    log_multiplier: Trained[jax.Array], value: jax.Array, limit: Scalar | None, learning_rate: Scalar
) -> Trained[jax.Array]:
    """One step of a Lagrange multiplier on `log_multiplier * (limit - value)`, or none if there is no `limit`.

    It grows while the scalar `value` is over the limit, and stays between 1e-6 and 1e6.
    """
    if limit is None:
        return log_multiplier
    moved, _, _ = descend(log_multiplier, lambda x: (x * (limit - value), None), learning_rate)
    held = jnp.clip(moved.model, -_LARGEST_LOG_MULTIPLIER, _LARGEST_LOG_MULTIPLIER)
    return Trained(held, moved.optimizer, moved.rule)

"""Exploring episodes, in which the noise on actions is held for some 16 steps.

White noise averages out before it has moved a body anywhere, so it seldom finds a distant reward. Held noise in every
episode does, but teaches a robot to move on its back. So only a share of the episodes have it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision
from canter.arrays import Scalar, where_leading
from canter.envs.jax_env import key_from
from canter.stored import stored_as

_STEPS = 16
_KEPT = 1 - 1 / _STEPS
_GOLDEN_RATIO = 0.618034


def first_tickets(n_envs: int) -> jax.Array:
    """A ticket in [0, 1) for each env's first episode. An episode explores if its ticket is under the share."""
    return jnp.arange(n_envs, dtype=jnp.float32) / n_envs


def _next_tickets(tickets: jax.Array, first: jax.Array) -> jax.Array:
    """These steps spread the exploring episodes evenly, where chance could leave a short run with none."""
    return (tickets + _GOLDEN_RATIO * first) % 1


@stored_as("tickets", "noise")
class AddedNoise(NamedTuple):
    """Temporally correlated noise on continuous actions.

    For continuous actions and replay: `noise`, `[env, n]`, is N(0, 1), drifts, and is added to the action.
    """

    tickets: jax.Array
    noise: jax.Array

    def add(self, action: jax.Array, first: jax.Array, key: jax.Array, share: Scalar) -> tuple[jax.Array, "AddedNoise"]:
        fresh, tickets = jax.random.normal(key, action.shape, jnp.float32), _next_tickets(self.tickets, first)
        noise = jnp.where(first[:, None], fresh, _KEPT * self.noise + (1 - _KEPT**2) ** 0.5 * fresh)
        return where_leading(tickets < share, jnp.clip(action + noise, -1, 1), action), AddedNoise(tickets, noise)


@stored_as("tickets", "key", "age")
class HeldKey(NamedTuple):
    """Temporally correlated exploration by reusing a random key.

    The policy samples with the same key again, so each action still has the probability that the policy says.
    """

    tickets: jax.Array
    key: jax.Array
    age: jax.Array

    def decide(
        self, act: Callable[[jax.Array], Decision], first: jax.Array, key: jax.Array, share: Scalar
    ) -> tuple[Decision, "HeldKey"]:
        tickets, held = _next_tickets(self.tickets, first), jnp.where(self.age == 0, jax.random.key_data(key), self.key)
        decision = jax.tree.map(lambda x, y: where_leading(tickets < share, x, y), act(key_from(held)), act(key))
        return decision, HeldKey(tickets, held, (self.age + 1) % _STEPS)

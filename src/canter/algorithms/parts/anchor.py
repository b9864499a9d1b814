"""Keeping an actor that came from another run near to what it was, while it climbs a critic that may be wrong."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from canter.algorithms.parts.optimize import Model, Trained
from canter.algorithms.parts.transitions import Transitions

_SMOOTH_WITHIN = 0.01
_LEAST_HORIZON = 4


def anchored(
    loss: jax.Array,
    actor: Trained[Model],
    model: Model,
    act: Callable[[Model], jax.Array],
    q: jax.Array,
    data: Transitions,
) -> jax.Array:
    """`loss`, and if `actor` has an anchor, a price on how far `act(model)`, `[batch, n]`, lies from the anchor's.

    The price is in proportion to the distance, not to its square, so an action stays put wherever the critic's slope
    is less. It is a share of the size of the values `q`, so the units of reward do not matter. A young critic's may
    be near 0, so that size is at least a few of `data`'s rewards.
    """
    if actor.damping is None or (anchor := actor.damping.anchor) is None:
        return loss
    distance = jnp.sqrt(jnp.square(act(model) - act(anchor.model)) + _SMOOTH_WITHIN**2) - _SMOOTH_WITHIN
    size = jnp.maximum(jnp.abs(q).mean(), _LEAST_HORIZON * jnp.abs(data.reward).mean())
    return loss + anchor.price * jax.lax.stop_gradient(size) * distance.sum(axis=-1).mean()

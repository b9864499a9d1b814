"""A penalty that keeps an actor from `init_from` near its first actions, while its critic may still be wrong."""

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
    """Adds to `loss` a penalty on the distance of `act(model)`, `[batch, n]`, from the anchor's action, if any.

    The penalty is linear in the distance, not quadratic, so an action stays put wherever the critic's slope is smaller
    than the penalty's. It is scaled by the size of the values `q`, so the units of reward do not matter. A new critic's
    values may be near 0, so that size is at least a few of `data`'s rewards.
    """
    if actor.damping is None or (anchor := actor.damping.anchor) is None:
        return loss
    distance = jnp.sqrt(jnp.square(act(model) - act(anchor.model)) + _SMOOTH_WITHIN**2) - _SMOOTH_WITHIN
    size = jnp.maximum(jnp.abs(q).mean(), _LEAST_HORIZON * jnp.abs(data.reward).mean())
    return loss + anchor.price * jax.lax.stop_gradient(size) * distance.sum(axis=-1).mean()

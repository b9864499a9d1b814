"""How widely the data's actions vary at one observation, which says how far a critic can be trusted beyond them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.parts.optimize import Trained, descend
from canter.algorithms.parts.transitions import Transitions
from canter.arrays import Scalar
from canter.networks import DeterministicActor


class Spread(NamedTuple):
    """The `variance` of actions at one observation, and its fraction of their total variance: 1 for random actions."""

    variance: jax.Array
    unexplained: jax.Array


def fit_spread(
    clone: Trained[DeterministicActor], data: Transitions, learning_rate: Scalar
) -> tuple[Trained[DeterministicActor], Spread]:
    """One step of `clone` on its squared distance from the data's actions, which measures their spread."""

    def loss(model: DeterministicActor) -> tuple[jax.Array, jax.Array]:
        error = jnp.square(model(data.obs) - data.action).mean()
        return error, error

    clone, _, variance = descend(clone, loss, learning_rate)
    return clone, Spread(variance, jnp.minimum(variance / (data.action.var(axis=0).mean() + 1e-12), 1))

"""Critics of an action, and the step that fits them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Metrics
from canter.algorithms.data import Feedback
from canter.algorithms.optimize import Model, Trained, descend
from canter.arrays import Scalar
from canter.networks import Architecture, Critic
from canter.primitives.losses import TdLoss
from canter.steps import Spec, Tree


class TwinCritic(NamedTuple):
    first: Critic
    second: Critic

    @classmethod
    def create(cls, key: jax.Array, spec: Spec, architecture: Architecture) -> "TwinCritic":
        return cls(*(Critic(key, spec, architecture, of_action=True) for key in jax.random.split(key)))

    def __call__(self, obs: Tree, action: jax.Array) -> jax.Array:
        """`[2, ...]`. On a CPU, two passes are faster than one under `vmap`."""
        return jnp.stack([self.first(obs, action), self.second(obs, action)])


class Scored(NamedTuple):
    """A critic's estimates, their loss, and anything else that its pass gave. The batch is the errors' last axis."""

    q: jax.Array
    td: TdLoss
    rest: Any = None


def fit_critic(
    critic: Trained[Model], score: Callable[[Model], Scored], learning_rate: Scalar, max_grad_norm: Scalar | None = None
) -> tuple[Trained[Model], Feedback, Metrics, Any]:
    """One step. Also returns the priorities, the metrics, and `Scored.rest`."""

    def loss(model: Model) -> tuple[jax.Array, Scored]:
        scored = score(model)
        return scored.td.loss, scored

    critic, _, (q, (value, errors), rest) = descend(critic, loss, learning_rate, max_grad_norm)
    priorities = jnp.abs(errors).reshape(-1, errors.shape[-1]).mean(axis=0)
    return critic, Feedback(priorities), {"critic_loss": value, "mean_q": q.mean()}, rest


def squared_errors(estimates: jax.Array, targets: jax.Array, weights: jax.Array | None) -> TdLoss:
    """For arrays whose last axis is the batch, which is what `weights` weighs."""
    errors = jax.lax.stop_gradient(targets) - estimates
    losses = jnp.square(errors).reshape(-1, errors.shape[-1]).mean(axis=0)
    return TdLoss(weighted_mean(losses, weights), errors)


def weighted_mean(losses: jax.Array, weights: jax.Array | None) -> jax.Array:
    return (losses if weights is None else losses * weights).mean()

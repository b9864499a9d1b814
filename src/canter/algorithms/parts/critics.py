"""The steps of a critic that learns from replay, and of a deterministic actor that climbs it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Metrics
from canter.algorithms.data import Feedback
from canter.algorithms.parts.optimize import Model, Trained, descend
from canter.arrays import Scalar
from canter.primitives.losses import TdLoss

ACTOR_METRICS = ("actor_loss", "actor_grad_norm")


class CriticLoss(NamedTuple):
    """A critic's estimates `q`, their loss with errors `[..., batch]`, and anything else that its pass gave."""

    q: jax.Array
    td: TdLoss
    aux: Any = None


def fit_critic(
    critic: Trained[Model],
    loss: Callable[[Model], CriticLoss],
    learning_rate: Scalar,
    max_grad_norm: Scalar | None = None,
) -> tuple[Trained[Model], Feedback, Metrics, Any]:
    """One step on `loss(model)`. Also returns mean absolute errors, `[batch]`, as priorities; metrics; and `aux`."""

    def scalar(model: Model) -> tuple[jax.Array, CriticLoss]:
        found = loss(model)
        return found.td.loss, found

    critic, _, (q, (value, errors), aux) = descend(critic, scalar, learning_rate, max_grad_norm)
    priorities = jnp.abs(errors).reshape(-1, errors.shape[-1]).mean(axis=0)
    return critic, Feedback(priorities), {"critic_loss": value, "mean_q": q.mean()}, aux


def fit_actor(
    actor: Trained[Model], loss: Callable[[Model], jax.Array], learning_rate: Scalar
) -> tuple[Trained[Model], Metrics]:
    """One step on the scalar `loss(model)`. The metrics are named in `ACTOR_METRICS`."""
    actor, grad_norm, value = descend(actor, lambda model: (loss(model),) * 2, learning_rate)
    return actor, dict(zip(ACTOR_METRICS, (value, grad_norm), strict=True))


def squared_errors(estimates: jax.Array, targets: jax.Array, weights: jax.Array | None) -> TdLoss:
    """`mean(weights * (targets - estimates) ** 2)` and the errors, `[..., batch]`. `targets` get no gradient."""
    errors = jax.lax.stop_gradient(targets) - estimates
    losses = jnp.square(errors).reshape(-1, errors.shape[-1]).mean(axis=0)
    return TdLoss(weighted_mean(losses, weights), errors)


def weighted_mean(losses: jax.Array, weights: jax.Array | None) -> jax.Array:
    """`mean(weights * losses)`, for `[batch]`. `weights` is `Batch.weights`, where None weighs all alike."""
    return (losses if weights is None else losses * weights).mean()

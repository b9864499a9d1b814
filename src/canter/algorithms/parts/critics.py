"""Gradient steps for a critic that learns from replay, and for a deterministic actor that maximizes it."""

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
"""The names of the metrics that `fit_actor` returns, to pass to `Delay.start`."""


class CriticLoss(NamedTuple):
    """What the loss function that you pass to `fit_critic` returns.

    Attributes:
        q: The critic's estimates, of any shape. Their mean is logged as `mean_q`.
        td: A `TdLoss`: the scalar to minimize, and the TD errors, `[..., batch]`.
        aux: Anything else that the loss function computed, which `fit_critic` passes back.
    """

    q: jax.Array
    td: TdLoss
    aux: Any = None


def fit_critic(
    critic: Trained[Model],
    loss: Callable[[Model], CriticLoss],
    learning_rate: Scalar,
    max_grad_norm: Scalar | None = None,
) -> tuple[Trained[Model], Feedback, Metrics, Any]:
    """Takes one gradient step on a critic, and turns its TD errors into priorities for the replay buffer.

    Args:
        critic: The critic and its optimizer state.
        loss: A function from the critic's model to a `CriticLoss`.
        learning_rate: The learning rate.
        max_grad_norm: The global norm to clip the gradient to. None does not clip.

    Returns:
        `(critic, feedback, metrics, aux)`. `feedback` is the `Feedback` for `update` to return: the absolute TD errors,
        averaged over any leading axes to `[batch]`. The metrics are `critic_loss` and `mean_q`. `aux` is that of the
        `CriticLoss`.
    """

    def scalar(model: Model) -> tuple[jax.Array, CriticLoss]:
        found = loss(model)
        return found.td.loss, found

    critic, _, (q, (value, errors), aux) = descend(critic, scalar, learning_rate, max_grad_norm)
    priorities = jnp.abs(errors).reshape(-1, errors.shape[-1]).mean(axis=0)
    return critic, Feedback(priorities), {"critic_loss": value, "mean_q": q.mean()}, aux


def fit_actor(
    actor: Trained[Model], loss: Callable[[Model], jax.Array], learning_rate: Scalar
) -> tuple[Trained[Model], Metrics]:
    """Takes one gradient step on an actor.

    Args:
        actor: The actor and its optimizer state.
        loss: A function from the actor's model to the scalar to minimize.
        learning_rate: The learning rate.

    Returns:
        `(actor, metrics)`. The metrics are those in `ACTOR_METRICS`: `actor_loss` and `actor_grad_norm`.
    """
    actor, grad_norm, value = descend(actor, lambda model: (loss(model),) * 2, learning_rate)
    return actor, dict(zip(ACTOR_METRICS, (value, grad_norm), strict=True))


def squared_errors(estimates: jax.Array, targets: jax.Array, weights: jax.Array | None) -> TdLoss:
    """Computes a critic's mean squared error to given targets.

        td_errors = targets - estimates
        loss = mean(weights * td_errors**2)

    Args:
        estimates: The critic's values, `[..., batch]`. The loss averages over leading axes, such as one of critics.
        targets: The targets, `[..., batch]`. They get no gradient.
        weights: The importance weights of prioritized replay, `[batch]`, as in `Batch.weights`. None weights all by 1.

    Returns:
        A `TdLoss` of `(loss, td_errors)`: a scalar, and `[..., batch]`.
    """
    errors = jax.lax.stop_gradient(targets) - estimates
    losses = jnp.square(errors).reshape(-1, errors.shape[-1]).mean(axis=0)
    return TdLoss(weighted_mean(losses, weights), errors)


def weighted_mean(losses: jax.Array, weights: jax.Array | None) -> jax.Array:
    """Averages losses with the importance weights of prioritized replay, as `mean(weights * losses)`.

    Args:
        losses: The loss of each transition, `[batch]`.
        weights: The importance weights of prioritized replay, `[batch]`, as in `Batch.weights`. None weights all by 1.

    Returns:
        The scalar loss.
    """
    return (losses if weights is None else losses * weights).mean()

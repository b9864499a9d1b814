"""Gradient steps and target networks."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from canter.arrays import Scalar

Model = TypeVar("Model")


class Trained(NamedTuple, Generic[Model]):
    """A model and its optimizer's state."""

    model: Model
    optimizer: Any


def with_adam(model: Model) -> Trained[Model]:
    return Trained(model, optax.scale_by_adam().init(model))


def descend(
    trained: Trained[Model],
    loss: Callable[[Model], tuple[jax.Array, Any]],
    learning_rate: Scalar,
    max_grad_norm: Scalar | None = None,
    eps: float = 1e-8,
) -> tuple[Trained[Model], jax.Array, Any]:
    """One Adam step on `loss(model) -> (value, aux)`. Returns the result, the unclipped gradient's norm, and aux."""
    gradients, aux = jax.grad(loss, has_aux=True)(trained.model)
    norm = optax.tree.norm(gradients)
    if max_grad_norm is not None:
        gradients = optax.tree.scale(jnp.minimum(1, max_grad_norm / (norm + 1e-6)), gradients)
    direction, optimizer = optax.scale_by_adam(eps=eps).update(gradients, trained.optimizer)
    model = jax.tree.map(lambda weight, step: weight - learning_rate * step, trained.model, direction)
    return Trained(model, optimizer), norm, aux


def polyak(target: Model, online: Model, tau: Scalar) -> Model:
    """Move `target` the share `tau` of the way to `online`. A `tau` of 0 or 1 is exact."""
    return jax.tree.map(lambda old, new: (1 - tau) * old + tau * new, target, online)

"""Gradient steps and target networks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from canter.arrays import Scalar
from canter.errors import InvalidHyperparameter
from canter.kernels.xla.adam import Settings, adam_step
from canter.kernels.xla.loading import vector_lanes
from canter.kernels.xla.one_core import on_one_core
from canter.stored import stored_as

Model = TypeVar("Model")
_SECOND_DECAY = 0.999


@dataclass(frozen=True)
class Optimizer:
    """An optimizer whose learning rate is passed at each step, so that the rate can follow a schedule.

    In an algorithm, `self.trained(model)` makes one from the `optimizer` config key and calls `start`.

    Args:
        choice: "adam", "radam", "rmsprop" or "sgd"; a function from a learning rate to an Optax optimizer; or an Optax
            optimizer, which keeps its own learning rate.
        eps: The epsilon in the denominator of "adam", "radam" and "rmsprop".
        momentum: The decay of the first moment (beta 1) of "adam" and "radam". "sgd" and "rmsprop" have no momentum.
    """

    choice: Any = "adam"
    eps: float = 1e-8
    momentum: float = 0.9

    def at(self, learning_rate: Scalar) -> Any:
        """Makes the Optax optimizer for one learning rate.

        Args:
            learning_rate: The learning rate, which may be traced.

        Returns:
            An `optax.GradientTransformation`.
        """
        match self.choice:
            case "adam":
                return optax.adam(learning_rate, b1=self.momentum, b2=_SECOND_DECAY, eps=self.eps)
            case "radam":
                return optax.radam(learning_rate, b1=self.momentum, b2=_SECOND_DECAY, eps=self.eps)
            case "rmsprop":
                return optax.rmsprop(learning_rate, decay=0.99, eps=self.eps, eps_in_sqrt=False)
            case "sgd":
                return optax.sgd(learning_rate)
        return self.choice(learning_rate) if callable(self.choice) else self.choice

    def start(self, model: Model) -> "Trained[Model]":
        """Pairs a model with a fresh state of this optimizer.

        Args:
            model: Any pytree of float arrays.

        Returns:
            A `Trained`, to pass to `descend`.
        """
        rule = self.at(0.0)
        if not isinstance(rule, optax.GradientTransformation):
            raise InvalidHyperparameter(f"optimizer must turn a learning rate into an Optax optimizer, got {rule!r}.")
        return Trained(model, rule.init(model), self)

    def changes(self, gradients: Model, trained: "Trained[Model]", learning_rate: Scalar) -> tuple[Model, Any]:
        """Turns gradients into parameter updates, without applying them. `descend` does both.

        Args:
            gradients: The gradients, with the structure of the model.
            trained: The model and its optimizer state.
            learning_rate: The learning rate.

        Returns:
            `(updates, state)`: what to add to the model, and the optimizer's next state.
        """
        state = trained.optimizer
        # One made with `optax.inject_hyperparams` reads its rate from its state.
        if callable(self.choice) and optax.tree.get_all_with_path(state, "learning_rate"):
            state = optax.tree.set(state, learning_rate=jnp.asarray(learning_rate, jnp.float32))
        return self.at(learning_rate).update(gradients, state, trained.model)


@stored_as("model", "price")
class Anchor(eqx.Module):
    """A frozen copy of the actor that `init_from` loaded, and the weight of `anchored`'s penalty for leaving it."""

    model: Any
    price: jax.Array


@stored_as("scheduled", "trusted", "anchor")
class Damping(eqx.Module):
    """Shortens the gradient steps of a policy that `init_from` loaded. `leaves` marks the policy's arrays.

    Those arrays move by the smaller of two fractions of each step: `scheduled`, which the run sets, and `trusted`,
    which follows the KL divergence of recent updates.
    """

    scheduled: jax.Array
    trusted: jax.Array
    leaves: tuple[bool, ...] = eqx.field(static=True)
    anchor: Anchor | None = None

    @property
    def share(self) -> jax.Array:
        return jnp.minimum(self.scheduled, self.trusted)

    def between(self, before: Model, after: Model) -> Model:
        old, structure = jax.tree.flatten(before)
        each = zip(self.leaves, old, jax.tree.leaves(after), strict=True)
        return jax.tree.unflatten(structure, [x + self.share * (y - x) if damped else y for damped, x, y in each])

    def after(self, kl: jax.Array, wanted: Scalar) -> "Damping":
        """Sets `trusted` to the fraction at which an update whose mean divergence was `kl` would have had `wanted`."""
        change = jnp.clip(jnp.sqrt(wanted / jnp.maximum(kl, 1e-12)), 0.25, 1.5)
        moved = jnp.clip(self.share * change, 1e-4, 1)
        return replace(self, trusted=jnp.where(self.scheduled > 0, moved, self.trusted))


@stored_as("model", "optimizer", "damping", "rate")
class Trained(eqx.Module, Generic[Model]):
    """A model together with its optimizer state. `Optimizer.start` makes one, and `descend` takes a step on it.

    Attributes:
        model: The network, or any other pytree of arrays.
        optimizer: The Optax state.
        rule: The `Optimizer` that the state belongs to.
        damping: What shortens a policy's first steps in a run with `init_from`. Otherwise None.
        rate: The current learning rate in a run with `adaptive_kl`. Otherwise None.
    """

    model: Model
    optimizer: Any
    rule: Optimizer = eqx.field(static=True)
    damping: Damping | None = None
    rate: jax.Array | None = None


def descend(
    trained: Trained[Model],
    loss: Callable[[Model], tuple[jax.Array, Any]],
    learning_rate: Scalar,
    max_grad_norm: Scalar | None = None,
) -> tuple[Trained[Model], jax.Array, Any]:
    """Takes one gradient step on a model.

    With `max_grad_norm`, the optimizer gets this gradient:

        gradient * min(1, max_grad_norm / (norm + 1e-6))

    Args:
        trained: The model and its optimizer state.
        loss: A function from the model to `(value, aux)`: the scalar to minimize, and anything else.
        learning_rate: The learning rate.
        max_grad_norm: The global norm to clip the gradient to. None does not clip.

    Returns:
        `(trained, norm, aux)`: the result of the step, the gradient's global norm before clipping, and the loss
        function's `aux`.
    """
    gradients, aux = jax.grad(loss, has_aux=True)(trained.model)
    is_float32 = all(x.dtype == jnp.float32 for x in jax.tree.leaves(gradients))
    is_fusable = on_one_core.value and trained.rule.choice == "adam" and is_float32 and vector_lanes()
    stepped, norm = (_fused_step if is_fusable else _step)(trained, gradients, learning_rate, max_grad_norm)
    if (damping := trained.damping) is not None:
        stepped = replace(stepped, model=damping.between(trained.model, stepped.model), damping=damping)
    return (stepped if trained.rate is None else replace(stepped, rate=trained.rate)), norm, aux


def _step(trained: Trained[Model], gradients: Model, learning_rate: Scalar, max_norm: Scalar | None) -> Any:
    norm = optax.tree.norm(gradients)
    if max_norm is not None:
        gradients = optax.tree.scale(jnp.minimum(1, max_norm / (norm + 1e-6)), gradients)
    changes, optimizer = trained.rule.changes(gradients, trained, learning_rate)
    return Trained(optax.apply_updates(trained.model, changes), optimizer, trained.rule), norm


@jax.custom_jvp
def _fused_step(trained: Trained[Model], gradients: Model, learning_rate: Scalar, max_norm: Scalar | None) -> Any:
    (adam, *others), rule = trained.optimizer, trained.rule
    count, decays = optax.safe_increment(adam.count), (rule.momentum, _SECOND_DECAY)
    bias1, bias2 = (1 - decay**count for decay in decays)
    limit, rates = jnp.inf if max_norm is None else max_norm, (x for decay in decays for x in (decay, 1 - decay))
    settings = Settings(-learning_rate / bias1, 1 / bias2, limit, *rates, rule.eps)  # type: ignore[call-arg]
    norm, *moved = adam_step(settings, *map(jax.tree.leaves, (trained.model, adam.mu, adam.nu, gradients)))
    model, mu, nu = (jax.tree.unflatten(jax.tree.structure(trained.model), leaves) for leaves in moved)
    return Trained(model, (adam._replace(count=count, mu=mu, nu=nu), *others), rule), norm


_fused_step.defjvp(lambda primals, tangents: jax.jvp(_step, primals, tangents))


def decayed(trained: Trained[Model], share: Scalar) -> Trained[Model]:
    """Decoupled weight decay: every array loses that `share`, or less while its steps are damped."""
    model = jax.tree.map(lambda x: x - share * x, trained.model)
    return replace(trained, model=model if trained.damping is None else trained.damping.between(trained.model, model))


def polyak(target: Model, online: Model, tau: Scalar) -> Model:
    """Moves a target network toward the online network, by Polyak averaging of every array.

        new_target = (1 - tau) * target + tau * online

    Args:
        target: The target network.
        online: The online network, with the same structure.
        tau: The fraction to move. 0 keeps the target exactly, and 1 copies the online network exactly.

    Returns:
        The new target network.
    """
    return jax.tree.map(lambda old, new: (1 - tau) * old + tau * new, target, online)

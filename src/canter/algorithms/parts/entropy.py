"""A maximum-entropy actor and its temperature (arXiv:1812.05905)."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Metrics
from canter.algorithms.data import Batch
from canter.algorithms.parts.optimize import Optimizer, Trained, descend
from canter.arrays import Scalar
from canter.primitives.losses import sac_temperature_loss

SOFT_ACTOR_METRICS = ("actor_loss", "actor_grad_norm", "entropy", "ent_coef")
"""The names of the metrics that `fit_soft_actor` returns, to pass to `Delay.start`."""


class SoftActor(NamedTuple):
    """A maximum-entropy actor together with its temperature, as in SAC. `fit_soft_actor` trains both.

    Attributes:
        network: The actor and its optimizer state.
        log_alpha: The log of the learned temperature, and its optimizer state.
    """

    network: Trained[Any]
    log_alpha: Trained[jax.Array]

    @classmethod
    def start(cls, network: Trained[Any], temperature: Scalar = 1.0) -> "SoftActor":
        """Pairs an actor with a new temperature, which Adam trains.

        Args:
            network: The actor and its optimizer state.
            temperature: The initial temperature, above 0.

        Returns:
            The `SoftActor`.
        """
        return cls(network, Optimizer().start(jnp.log(jnp.float32(temperature))))

    def temperature(self, ent_coef: Scalar | Literal["auto"]) -> jax.Array:
        """Returns the temperature alpha, the weight of the entropy in SAC's losses.

        Args:
            ent_coef: A fixed temperature, or "auto" for the learned one.

        Returns:
            A scalar array.
        """
        return jnp.exp(self.log_alpha.model) if isinstance(ent_coef, str) else jnp.asarray(ent_coef)


def in_batch_units(ent_coef: Scalar | Literal["auto"], batch: Batch) -> Scalar | Literal["auto"]:
    """Converts a fixed temperature from the env's units of reward to those of a batch with normalized rewards.

    Args:
        ent_coef: The temperature in the env's units, or "auto".
        batch: The batch that `update` was given.

    Returns:
        `ent_coef / batch.reward_scale`, or "auto" unchanged.
    """
    return ent_coef if isinstance(ent_coef, str) else ent_coef / batch.reward_scale


def fit_soft_actor(
    actor: SoftActor,
    loss: Callable[[Any], tuple[jax.Array, jax.Array]],
    learning_rate: Scalar,
    ent_coef: Scalar | Literal["auto"],
    target_entropy: Scalar | Literal["auto"],
    reward_scale: Scalar = 1.0,
) -> tuple[SoftActor, Metrics]:
    """Takes one gradient step on a maximum-entropy actor, and one on its temperature if that is learned.

        temperature_loss = -log_alpha * mean(log_probs + target_entropy)

    See Haarnoja et al., "Soft Actor-Critic Algorithms and Applications" (arXiv:1812.05905).

    Args:
        actor: The actor and its temperature.
        loss: A function from the actor's model to `(value, log_probs)`: the scalar to minimize, and the
            log-probabilities of the actions that it sampled, `[batch]`.
        learning_rate: The learning rate of both steps.
        ent_coef: "auto" to learn the temperature, or a fixed temperature from `in_batch_units`.
        target_entropy: The entropy that a learned temperature aims for. "auto" is minus the size of an action.
        reward_scale: `Batch.reward_scale`, which converts the logged temperature to the env's units of reward.

    Returns:
        `(actor, metrics)`. The metrics are those in `SOFT_ACTOR_METRICS`: `actor_loss`, `actor_grad_norm`, `entropy`
        and `ent_coef`.
    """

    def with_value(model: Any) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        value, log_probs = loss(model)
        return value, (value, log_probs)

    network, grad_norm, (value, log_probs) = descend(actor.network, with_value, learning_rate)

    def temperature_loss(log_alpha: jax.Array) -> tuple[jax.Array, None]:
        target = -network.model.network.spec.action_size if isinstance(target_entropy, str) else target_entropy
        return sac_temperature_loss(log_alpha, log_probs, target_entropy=target), None

    log_alpha = actor.log_alpha
    if isinstance(ent_coef, str):
        log_alpha, _, _ = descend(log_alpha, temperature_loss, learning_rate)
    values = (value, grad_norm, -log_probs.mean(), actor.temperature(ent_coef) * reward_scale)
    return SoftActor(network, log_alpha), dict(zip(SOFT_ACTOR_METRICS, values, strict=True))

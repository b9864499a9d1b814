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


class SoftActor(NamedTuple):
    """An actor, and the log of the temperature alpha that weighs its entropy."""

    network: Trained[Any]
    log_alpha: Trained[jax.Array]

    @classmethod
    def start(cls, network: Trained[Any], temperature: Scalar = 1.0) -> "SoftActor":
        """With that temperature, which Adam trains."""
        return cls(network, Optimizer().start(jnp.log(jnp.float32(temperature))))

    def temperature(self, ent_coef: Scalar | Literal["auto"]) -> jax.Array:
        """`ent_coef`, or for "auto" the learned one."""
        return jnp.exp(self.log_alpha.model) if isinstance(ent_coef, str) else jnp.asarray(ent_coef)


def in_batch_units(ent_coef: Scalar | Literal["auto"], batch: Batch) -> Scalar | Literal["auto"]:
    """A fixed temperature is given in the env's units of reward, and must be scaled as those are."""
    return ent_coef if isinstance(ent_coef, str) else ent_coef / batch.reward_scale


def fit_soft_actor(
    actor: SoftActor,
    loss: Callable[[Any], tuple[jax.Array, jax.Array]],
    learning_rate: Scalar,
    ent_coef: Scalar | Literal["auto"],
    target_entropy: Scalar | Literal["auto"],
    reward_scale: Scalar = 1.0,
) -> tuple[SoftActor, Metrics]:
    """One step of the actor on `loss(model) -> (value, log_probs)`, and one of a learned temperature.

    If `ent_coef` is "auto", the temperature descends `-log_alpha * mean(log_probs + target_entropy)`. A
    `target_entropy` of "auto" is minus the action's size. The metrics are named in `SOFT_ACTOR_METRICS`. With the
    batch's `reward_scale`, their temperature is in the env's units.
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

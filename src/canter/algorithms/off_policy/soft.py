"""The maximum-entropy actor and its temperature, which SAC, TQC and CrossQ share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Metrics
from canter.algorithms.off_policy.shared import OffPolicy, Transitions
from canter.algorithms.optimize import Optimizer, Trained, descend
from canter.config.kinds import NonNegative
from canter.networks import SquashedActor
from canter.primitives.losses import TdLoss, sac_actor_loss, sac_critic_loss, sac_temperature_loss
from canter.steps import Seen, Spec, Tree

SOFT_ACTOR_METRICS = ("actor_loss", "actor_grad_norm", "entropy", "ent_coef")


class SoftActor(NamedTuple):
    network: Trained[SquashedActor]
    log_alpha: Trained[jax.Array]


@dataclass(frozen=True, kw_only=True)
class Soft(OffPolicy):
    """With `ent_coef="auto"` the temperature is learned toward `target_entropy`, by default minus the action's size.

    Entropy is that of the action scaled to [-1, 1]. This class holds no learning logic.
    """

    action_kinds = ("continuous",)
    needs_bounded_actions = True

    ent_coef: NonNegative | Literal["auto"] = "auto"
    target_entropy: float | Literal["auto"] = "auto"

    def soft_actor(self, key: jax.Array, spec: Spec, **settings: float) -> SoftActor:
        """The temperature starts at 1."""
        network = self.trained(SquashedActor(key, spec, self.architecture), **settings)
        return SoftActor(network, Optimizer().start(jnp.zeros((), jnp.float32)))

    def temperature(self, actor: SoftActor) -> jax.Array:
        return jnp.exp(actor.log_alpha.model) if isinstance(self.ent_coef, str) else jnp.asarray(self.ent_coef)

    def act(
        self, policy: SquashedActor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool
    ) -> tuple[Tree, Tree, Tree]:
        distribution = policy(seen.obs)
        return distribution.mode() if deterministic else distribution.sample(key), carry, ()


def improve_soft_actor(
    keys: Soft, actor: SoftActor, value_of: Callable[[jax.Array], jax.Array], obs: Tree, key: jax.Array
) -> tuple[SoftActor, Metrics]:
    """One step of the actor up `value_of(action)` plus its entropy, and one of the temperature."""
    alpha = keys.temperature(actor)

    def actor_loss(model: SquashedActor) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        action, log_probs = model(obs).sample_and_log_prob(key)
        loss = sac_actor_loss(log_probs, value_of(action), alpha=alpha)
        return loss, (loss, log_probs)

    network, grad_norm, (loss, log_probs) = descend(actor.network, actor_loss, keys.learning_rate)

    def temperature_loss(log_alpha: jax.Array) -> tuple[jax.Array, None]:
        size = network.model.network.spec.action_size
        target = -size if isinstance(keys.target_entropy, str) else keys.target_entropy
        return sac_temperature_loss(log_alpha, log_probs, target_entropy=target), None

    log_alpha = actor.log_alpha
    if isinstance(keys.ent_coef, str):
        log_alpha, _, _ = descend(log_alpha, temperature_loss, keys.learning_rate)
    values = (loss, grad_norm, -log_probs.mean(), alpha)
    return SoftActor(network, log_alpha), dict(zip(SOFT_ACTOR_METRICS, values, strict=True))


def soft_td_loss(
    keys: Soft,
    actor: SoftActor,
    data: Transitions,
    weights: jax.Array | None,
    q: jax.Array,
    next_q: jax.Array,
    next_log_probs: jax.Array,
) -> TdLoss:
    """Of twin critics `[2, batch]`, toward the lesser of their values of the next action."""
    bootstrap = (next_q.min(axis=0), next_log_probs, data.terminated)
    return sac_critic_loss(
        q, data.reward, *bootstrap, gamma=data.discount, alpha=keys.temperature(actor), weights=weights
    )

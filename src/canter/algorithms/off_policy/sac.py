"""Soft actor-critic (arXiv:1812.05905)."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Batch, Feedback, Metrics
from canter.algorithms.off_policy.shared import (
    OffPolicy,
    TwinCritic,
    initial_temperature,
    n_step_transitions,
    tune_temperature,
)
from canter.algorithms.optimize import Trained, descend, polyak
from canter.networks import SquashedActor
from canter.primitives.losses import sac_actor_loss, sac_critic_loss
from canter.runs.config import NonNegative, PositiveFraction
from canter.steps import Seen, Spec, Tree


class SacState(NamedTuple):
    actor: Trained[SquashedActor]
    critic: Trained[TwinCritic]
    target: TwinCritic
    log_alpha: Trained[jax.Array]

    @property
    def policy(self) -> SquashedActor:
        return self.actor.model


@dataclass(frozen=True, kw_only=True)
class SAC(OffPolicy):
    """Off-policy maximum-entropy learning for continuous actions, with twin critics.

    With `ent_coef="auto"` the temperature is learned toward `target_entropy`, by default minus the action's size.
    Entropy is that of the action scaled to [-1, 1].
    """

    action_kinds = ("continuous",)
    needs_bounded_actions = True

    tau: PositiveFraction = 0.005
    ent_coef: NonNegative | Literal["auto"] = "auto"
    target_entropy: float | Literal["auto"] = "auto"

    def init(self, key: jax.Array, spec: Spec) -> SacState:
        actor_key, critic_key = jax.random.split(key)
        actor = SquashedActor(actor_key, spec, self.architecture)
        critic = TwinCritic.create(critic_key, spec, self.architecture)
        return SacState(self.trained(actor), self.trained(critic), critic, initial_temperature())

    def act(
        self, policy: SquashedActor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool
    ) -> tuple[Tree, Tree, Tree]:
        distribution = policy(seen.obs)
        return distribution.mode() if deterministic else distribution.sample(key), carry, ()

    def update(self, state: SacState, batch: Batch, key: jax.Array) -> tuple[SacState, Feedback, Metrics]:
        next_key, actor_key = jax.random.split(key)
        data = n_step_transitions(batch.steps, self.gamma)
        learns_alpha = isinstance(self.ent_coef, str)
        alpha = jnp.exp(state.log_alpha.model) if learns_alpha else jnp.asarray(self.ent_coef)

        next_action, next_log_probs = state.policy(data.next_obs).sample_and_log_prob(next_key)
        next_q = state.target(data.next_obs, next_action).min(axis=0)

        def critic_loss(critic: TwinCritic) -> tuple[jax.Array, tuple[jax.Array, ...]]:
            q = critic(data.obs, data.action)
            loss, td_errors = sac_critic_loss(
                q,
                data.reward,
                next_q,
                next_log_probs,
                data.terminated,
                gamma=data.discount,
                alpha=alpha,
                weights=batch.weights,
            )
            return loss, (loss, td_errors, q.mean())

        critic, _, (q_loss, td_errors, mean_q) = descend(state.critic, critic_loss, self.learning_rate)

        def actor_loss(actor: SquashedActor) -> tuple[jax.Array, tuple[jax.Array, ...]]:
            action, log_probs = actor(data.obs).sample_and_log_prob(actor_key)
            loss = sac_actor_loss(log_probs, critic.model(data.obs, action).min(axis=0), alpha=alpha)
            return loss, (loss, log_probs)

        actor, grad_norm, (policy_loss, log_probs) = descend(state.actor, actor_loss, self.learning_rate)

        log_alpha = state.log_alpha
        if learns_alpha:
            target_entropy = -data.action.shape[-1] if isinstance(self.target_entropy, str) else self.target_entropy
            log_alpha = tune_temperature(log_alpha, log_probs, target_entropy, self.learning_rate)

        metrics = {
            "critic_loss": q_loss,
            "actor_loss": policy_loss,
            "actor_grad_norm": grad_norm,
            "mean_q": mean_q,
            "entropy": -log_probs.mean(),
            "ent_coef": alpha,
        }
        state = SacState(actor, critic, polyak(state.target, critic.model, self.tau), log_alpha)
        return state, Feedback(jnp.abs(td_errors).mean(axis=0)), metrics

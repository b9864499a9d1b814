"""Soft actor-critic (arXiv:1812.05905)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from canter.algorithms.base import Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.off_policy.critics import Scored, TwinCritic, fit_critic
from canter.algorithms.off_policy.shared import n_step_transitions
from canter.algorithms.off_policy.soft import Soft, SoftActor, improve_soft_actor, soft_td_loss
from canter.algorithms.optimize import Trained, polyak
from canter.config.kinds import PositiveFraction
from canter.networks import SquashedActor
from canter.steps import Spec


class SacState(NamedTuple):
    actor: SoftActor
    critic: Trained[TwinCritic]
    target: TwinCritic

    @property
    def policy(self) -> SquashedActor:
        return self.actor.network.model


@dataclass(frozen=True, kw_only=True)
class SAC(Soft):
    """Off-policy maximum-entropy learning for continuous actions, with twin critics."""

    tau: PositiveFraction = 0.005

    def init(self, key: jax.Array, spec: Spec) -> SacState:
        actor_key, critic_key = jax.random.split(key)
        critic = TwinCritic.create(critic_key, spec, self.architecture)
        return SacState(self.soft_actor(actor_key, spec), self.trained(critic), critic)

    def update(self, state: SacState, batch: Batch, key: jax.Array) -> tuple[SacState, Feedback, Metrics]:
        next_key, actor_key = jax.random.split(key)
        data = n_step_transitions(batch.steps, self.gamma)
        next_action, next_log_probs = state.policy(data.next_obs).sample_and_log_prob(next_key)
        next_q = state.target(data.next_obs, next_action)

        def score(critic: TwinCritic) -> Scored:
            q = critic(data.obs, data.action)
            return Scored(q, soft_td_loss(self, state.actor, data, batch.weights, q, next_q, next_log_probs))

        critic, feedback, metrics, _ = fit_critic(state.critic, score, self.learning_rate)
        actor, actor_metrics = improve_soft_actor(
            self, state.actor, lambda action: critic.model(data.obs, action).min(axis=0), data.obs, actor_key
        )
        return SacState(actor, critic, polyak(state.target, critic.model, self.tau)), feedback, metrics | actor_metrics

"""Advantage actor-critic, the synchronous form of arXiv:1602.01783."""

from dataclasses import dataclass

import jax

from canter.algorithms.actor_critic import ActorCritic
from canter.algorithms.base import Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.neural import OptimizerChoice
from canter.algorithms.on_policy.shared import (
    ActorCriticState,
    OnPolicy,
    estimate_advantages,
    policy_gradient_loss,
    value_loss,
)
from canter.algorithms.optimize import descend
from canter.config.kinds import Count, Fraction, NonNegative, Positive
from canter.steps import Spec


@dataclass(frozen=True, kw_only=True)
class A2C(OnPolicy):
    """One update of both networks on each short rollout of many envs, from n-step returns and an entropy bonus."""

    learning_rate: NonNegative = 7e-4
    optimizer: OptimizerChoice = "rmsprop"
    n_envs: Count = 16
    n_steps: Count = 5
    gae_lambda: Fraction = 1.0
    normalize_advantage: bool = False
    ent_coef: NonNegative = 0.01
    vf_coef: NonNegative = 0.5
    max_grad_norm: Positive | None = 0.5

    def init(self, key: jax.Array, spec: Spec) -> ActorCriticState:
        return ActorCriticState(self.trained(self.actor_critic(key, spec), eps=1e-5))

    def update(
        self, state: ActorCriticState, batch: Batch, key: jax.Array
    ) -> tuple[ActorCriticState, Feedback, Metrics]:
        samples = estimate_advantages(self, state.networks.model.critic, batch.steps)

        def loss(model: ActorCritic) -> tuple[jax.Array, Metrics]:
            of_policy, metrics = policy_gradient_loss(self, model.actor, samples, self.ent_coef)
            of_value = value_loss(model.critic, samples.obs, samples.target)
            return of_policy + self.vf_coef * of_value, metrics | {"value_loss": of_value}

        networks, grad_norm, metrics = descend(state.networks, loss, self.learning_rate, self.max_grad_norm)
        metrics |= {"grad_norm": grad_norm, "explained_variance": samples.explained_variance}
        return ActorCriticState(networks), Feedback(), metrics

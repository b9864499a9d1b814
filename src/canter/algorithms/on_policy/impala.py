"""IMPALA, arXiv:1802.01561."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from canter.algorithms.actor_critic import ActorCritic
from canter.algorithms.base import Metrics
from canter.algorithms.data import Batch, Feedback, Rollouts
from canter.algorithms.neural import NeuralAlgorithm, OptimizerChoice
from canter.algorithms.on_policy.shared import ActorCriticState
from canter.algorithms.optimize import descend
from canter.config.kinds import Count, CountOrZero, NonNegative, Positive
from canter.networks import Architecture
from canter.networks.heads import choose
from canter.networks.layers import Activation
from canter.primitives.estimators import compute_vtrace
from canter.steps import Seen, Spec, Tree


@dataclass(frozen=True, kw_only=True)
class IMPALA(NeuralAlgorithm):
    """An actor-critic whose rollouts may come from an older policy, which V-trace corrects for."""

    learning_rate: NonNegative = 7e-4
    optimizer: OptimizerChoice = "rmsprop"
    activation: Activation = "tanh"
    n_envs: Count = 16
    n_steps: Count = 20
    queue_size: CountOrZero = 1
    rho_bar: Positive = 1.0
    c_bar: NonNegative = 1.0
    log_std_init: float = 0.0
    ent_coef: NonNegative = 0.01
    vf_coef: NonNegative = 0.5
    max_grad_norm: Positive | None = 0.5

    @property
    def architecture(self) -> Architecture:
        return super().architecture._replace(orthogonal=True)

    def data(self) -> Rollouts:
        return Rollouts(self.n_steps, self.queue_size)

    def init(self, key: jax.Array, spec: Spec) -> ActorCriticState:
        networks = ActorCritic.create(key, spec, self.architecture, self.log_std_init)
        return ActorCriticState(self.trained(networks, eps=1e-5))

    def act(self, policy: Any, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> tuple[Tree, Tree, Tree]:
        action, behaviour_log_prob = choose(policy(seen.obs), key, deterministic)
        return action, carry, behaviour_log_prob

    def update(
        self, state: ActorCriticState, batch: Batch, key: jax.Array
    ) -> tuple[ActorCriticState, Feedback, Metrics]:
        steps = batch.steps
        next_values = state.networks.model.critic(steps.next_obs)
        options = {"gamma": self.gamma, "rho_bar": self.rho_bar, "c_bar": self.c_bar}

        def loss(model: ActorCritic) -> tuple[jax.Array, Metrics]:
            distribution, values = model.actor(steps.obs), model.critic(steps.obs)
            log_probs = distribution.log_prob(steps.action)
            log_ratios = log_probs - steps.extras
            targets, advantages = compute_vtrace(
                steps.reward, values, next_values, log_ratios, steps.terminated, steps.truncated, **options
            )
            of_policy, of_value = -(advantages * log_probs).mean(), jnp.square(values - targets).mean()
            entropy = distribution.entropy().mean()
            metrics = {"policy_loss": of_policy, "value_loss": of_value, "entropy": entropy}
            metrics["mean_rho"] = jnp.minimum(jnp.exp(log_ratios), self.rho_bar).mean()
            return of_policy + self.vf_coef * of_value - self.ent_coef * entropy, metrics

        networks, grad_norm, metrics = descend(state.networks, loss, self.learning_rate, self.max_grad_norm)
        return ActorCriticState(networks), Feedback(), metrics | {"grad_norm": grad_norm}

"""Proximal policy optimization (arXiv:1707.06347)."""

from dataclasses import dataclass

import jax

from canter.algorithms.actor_critic import ActorCritic
from canter.algorithms.base import Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.on_policy.clipped import ADAM_EPS, Clipped, clipped_epochs
from canter.algorithms.on_policy.shared import ActorCriticState, Samples, estimate_advantages
from canter.networks.heads import Distribution
from canter.steps import Spec


@dataclass(frozen=True, kw_only=True)
class PPO(Clipped):
    """On-policy, with a clipped probability ratio and several shuffled epochs over each rollout."""

    def init(self, key: jax.Array, spec: Spec) -> ActorCriticState:
        return ActorCriticState(self.trained(self.actor_critic(key, spec), eps=ADAM_EPS))

    def update(
        self, state: ActorCriticState, batch: Batch, key: jax.Array
    ) -> tuple[ActorCriticState, Feedback, Metrics]:
        def forward(model: ActorCritic, minibatch: Samples) -> tuple[Distribution, jax.Array, Samples]:
            return model.actor(minibatch.obs), model.critic(minibatch.obs), minibatch

        samples = estimate_advantages(self, state.networks.model.critic, batch.steps)
        networks, metrics = clipped_epochs(self, state.networks, forward, samples, self.batch_size, key)
        return ActorCriticState(networks), Feedback(), metrics | {"explained_variance": samples.explained_variance}

"""Deep deterministic policy gradient (arXiv:1509.02971)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from canter.algorithms.base import Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.off_policy.critics import Scored, fit_critic, squared_errors
from canter.algorithms.off_policy.deterministic import Deterministic, improve_deterministic_actor
from canter.algorithms.off_policy.shared import n_step_transitions
from canter.algorithms.optimize import Trained, polyak
from canter.networks import Critic
from canter.networks.heads import DeterministicActor
from canter.steps import Spec


class DdpgState(NamedTuple):
    actor: Trained[DeterministicActor]
    critic: Trained[Critic]
    targets: tuple[DeterministicActor, Critic]

    @property
    def policy(self) -> DeterministicActor:
        return self.actor.model


@dataclass(frozen=True, kw_only=True)
class DDPG(Deterministic):
    """A deterministic actor that climbs one critic, with slowly moving copies of both for the targets."""

    def init(self, key: jax.Array, spec: Spec) -> DdpgState:
        actor_key, critic_key = jax.random.split(key)
        actor = DeterministicActor(actor_key, spec, self.architecture)
        critic = Critic(critic_key, spec, self.architecture, of_action=True)
        return DdpgState(self.trained(actor), self.trained(critic), (actor, critic))

    def update(self, state: DdpgState, batch: Batch, key: jax.Array) -> tuple[DdpgState, Feedback, Metrics]:
        data, (target_actor, target_critic) = n_step_transitions(batch.steps, self.gamma), state.targets
        returns = data.target(target_critic(data.next_obs, target_actor(data.next_obs)))

        def score(critic: Critic) -> Scored:
            q = critic(data.obs, data.action)
            return Scored(q, squared_errors(q, returns, batch.weights))

        critic, feedback, metrics, _ = fit_critic(state.critic, score, self.learning_rate)
        actor, actor_metrics = improve_deterministic_actor(state.actor, critic.model, data.obs, self.learning_rate)
        targets = polyak(state.targets, (actor.model, critic.model), self.tau)
        return DdpgState(actor, critic, targets), feedback, metrics | actor_metrics

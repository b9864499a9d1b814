"""Twin critics, smoothed targets and a delayed actor, which TD3 and TD3+BC share."""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from canter.algorithms.base import Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.off_policy.critics import Scored, TwinCritic, fit_critic
from canter.algorithms.off_policy.delay import Delay
from canter.algorithms.off_policy.deterministic import (
    ACTOR_METRICS,
    ActorLoss,
    Deterministic,
    climb,
    improve_deterministic_actor,
)
from canter.algorithms.off_policy.shared import n_step_transitions
from canter.algorithms.optimize import Trained, polyak
from canter.config.kinds import Count, NonNegative
from canter.networks.heads import DeterministicActor
from canter.primitives.exploration import DeterministicPolicy
from canter.primitives.losses import td3_critic_loss
from canter.steps import Spec

_Targets = tuple[DeterministicActor, TwinCritic]
_Delayed = tuple[Trained[DeterministicActor], _Targets]


class TwinDelayedState(NamedTuple):
    actor: Trained[DeterministicActor]
    targets: _Targets
    critic: Trained[TwinCritic]
    delay: Delay

    @property
    def policy(self) -> DeterministicActor:
        return self.actor.model


@dataclass(frozen=True, kw_only=True)
class TwinDelayed(Deterministic):
    """The actor and the target networks move once in `policy_delay` updates of the critics."""

    policy_delay: Count = 2
    target_policy_noise: NonNegative = 0.2
    target_noise_clip: NonNegative = 0.5

    def init(self, key: jax.Array, spec: Spec) -> TwinDelayedState:
        actor_key, critic_key = jax.random.split(key)
        actor = DeterministicActor(actor_key, spec, self.architecture)
        critic = TwinCritic.create(critic_key, spec, self.architecture)
        return TwinDelayedState(self.trained(actor), (actor, critic), self.trained(critic), Delay.start(ACTOR_METRICS))


def twin_delayed_update(
    keys: TwinDelayed, state: TwinDelayedState, batch: Batch, key: jax.Array, actor_loss: ActorLoss = climb
) -> tuple[TwinDelayedState, Feedback, Metrics]:
    data, (target_actor, target_critic) = n_step_transitions(batch.steps, keys.gamma), state.targets
    next_policy = DeterministicPolicy(target_actor(data.next_obs))
    next_action = next_policy.smooth_target(key, keys.target_policy_noise, keys.target_noise_clip)
    next_q = target_critic(data.next_obs, next_action).min(axis=0)

    def score(critic: TwinCritic) -> Scored:
        q = critic(data.obs, data.action)
        td = td3_critic_loss(
            q[0], q[1], data.reward, next_q, data.terminated, gamma=data.discount, weights=batch.weights
        )
        return Scored(q, td)

    critic, feedback, metrics, _ = fit_critic(state.critic, score, keys.learning_rate)

    def move(delayed: _Delayed) -> tuple[_Delayed, Metrics]:
        actor, metrics = improve_deterministic_actor(
            delayed[0], critic.model.first, data.obs, keys.learning_rate, actor_loss
        )
        return (actor, polyak(delayed[1], (actor.model, critic.model), keys.tau)), metrics

    (actor, targets), delay = state.delay.step(keys.policy_delay, move, (state.actor, state.targets))
    return TwinDelayedState(actor, targets, critic, delay), feedback, metrics | delay.metrics

"""CrossQ (arXiv:1902.05605)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.off_policy.critics import Scored, fit_critic
from canter.algorithms.off_policy.delay import Delay
from canter.algorithms.off_policy.shared import n_step_transitions
from canter.algorithms.off_policy.soft import SOFT_ACTOR_METRICS, Soft, SoftActor, improve_soft_actor, soft_td_loss
from canter.algorithms.optimize import Trained
from canter.config.kinds import Count, CountOrZero, Fraction, NonNegative, Sizes
from canter.networks import SquashedActor
from canter.networks.renormalized import Learning, RenormalizedCritic, Statistics
from canter.steps import Spec, Tree

_ADAM_MOMENTUM = 0.5
_Twins = tuple[RenormalizedCritic, ...]
_TwinStatistics = tuple[tuple[Statistics, ...], ...]


class CrossQState(NamedTuple):
    actor: SoftActor
    critic: Trained[_Twins]
    statistics: _TwinStatistics
    delay: Delay
    warmup_left: jax.Array

    @property
    def policy(self) -> SquashedActor:
        return self.actor.network.model


def twin_values(
    critics: _Twins, statistics: _TwinStatistics, obs: Tree, action: jax.Array, learning: Learning | None = None
) -> tuple[jax.Array, _TwinStatistics]:
    """`[2, batch]`, and the statistics afterwards."""
    passes = [critic(running, obs, action, learning) for critic, running in zip(critics, statistics, strict=True)]
    return jnp.stack([q for q, _ in passes]), tuple(after for _, after in passes)


@dataclass(frozen=True, kw_only=True)
class CrossQ(Soft):
    """SAC with batch-renormalised critics in place of target networks.

    The critics' first `renorm_warmup_steps` updates use plain batch normalisation. `critic_hidden_sizes` is by default
    `hidden_sizes`; the paper's are 2,048 wide.
    """

    learning_rate: NonNegative = 1e-3
    policy_delay: Count = 3
    critic_hidden_sizes: Sizes | None = None
    batch_norm_momentum: Fraction = 0.99
    renorm_warmup_steps: CountOrZero = 100_000

    def init(self, key: jax.Array, spec: Spec) -> CrossQState:
        actor_key, *keys = jax.random.split(key, 3)
        sizes = self.hidden_sizes if self.critic_hidden_sizes is None else self.critic_hidden_sizes
        critics = tuple(RenormalizedCritic(key, spec, self.architecture._replace(hidden_sizes=sizes)) for key in keys)
        return CrossQState(
            self.soft_actor(actor_key, spec, momentum=_ADAM_MOMENTUM),
            self.trained(critics, momentum=_ADAM_MOMENTUM),
            tuple(critic.initial_statistics() for critic in critics),
            Delay.start(SOFT_ACTOR_METRICS),
            jnp.int32(self.renorm_warmup_steps),
        )

    def update(self, state: CrossQState, batch: Batch, key: jax.Array) -> tuple[CrossQState, Feedback, Metrics]:
        next_key, actor_key = jax.random.split(key)
        data = n_step_transitions(batch.steps, self.gamma)
        next_action, next_log_probs = state.policy(data.next_obs).sample_and_log_prob(next_key)
        # One pass over both, so that the statistics are those of the mixture that the critics are asked about.
        both = jax.tree.map(lambda *x: jnp.concatenate(x), (data.obs, data.action), (data.next_obs, next_action))
        learning = Learning(self.batch_norm_momentum, corrects=state.warmup_left == 0)

        def score(critics: _Twins) -> Scored:
            values, statistics = twin_values(critics, state.statistics, both[0], both[1], learning)
            q, next_q = jnp.split(values, 2, axis=1)
            return Scored(
                q, soft_td_loss(self, state.actor, data, batch.weights, q, next_q, next_log_probs), statistics
            )

        critic, feedback, metrics, statistics = fit_critic(state.critic, score, self.learning_rate)

        def value_of(action: jax.Array) -> jax.Array:
            return twin_values(critic.model, statistics, data.obs, action)[0].min(axis=0)

        actor, delay = state.delay.step(
            self.policy_delay, lambda actor: improve_soft_actor(self, actor, value_of, data.obs, actor_key), state.actor
        )
        state = CrossQState(actor, critic, statistics, delay, jnp.maximum(state.warmup_left - 1, 0))
        return state, feedback, metrics | delay.metrics

"""CrossQ (arXiv:1902.05605)."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.off_policy.base import OffPolicy
from canter.algorithms.parts.critics import CriticLoss, fit_critic
from canter.algorithms.parts.delay import Delay
from canter.algorithms.parts.entropy import SOFT_ACTOR_METRICS, SoftActor, fit_soft_actor
from canter.algorithms.parts.optimize import Trained
from canter.algorithms.parts.transitions import n_step_transitions
from canter.config.kinds import Count, CountOrZero, Fraction, NonNegative, Sizes
from canter.networks import SquashedActor
from canter.networks.renormalized import Learning, RenormalizedCritic, Statistics
from canter.primitives.losses import sac_actor_loss, sac_critic_loss
from canter.steps import Seen, Spec, Tree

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
class CrossQ(OffPolicy):
    """SAC with batch-renormalised critics in place of target networks.

    The critics' first `renorm_warmup_steps` updates use plain batch normalisation. `critic_hidden_sizes` is by default
    `hidden_sizes`; the paper's are 2,048 wide.
    """

    action_kinds = ("continuous",)
    needs_bounded_actions = True

    learning_rate: NonNegative = 1e-3
    hidden_sizes: Sizes = (256, 256)
    batch_size: Count = 256
    ent_coef: NonNegative | Literal["auto"] = "auto"
    target_entropy: float | Literal["auto"] = "auto"
    policy_delay: Count = 3
    critic_hidden_sizes: Sizes | None = None
    batch_norm_momentum: Fraction = 0.99
    renorm_warmup_steps: CountOrZero = 100_000

    def init(self, key: jax.Array, spec: Spec) -> CrossQState:
        actor_key, *keys = jax.random.split(key, 3)
        sizes = self.hidden_sizes if self.critic_hidden_sizes is None else self.critic_hidden_sizes
        critics = tuple(RenormalizedCritic(key, spec, self.architecture._replace(hidden_sizes=sizes)) for key in keys)
        return CrossQState(
            SoftActor.start(self.trained(SquashedActor(actor_key, spec, self.architecture), momentum=_ADAM_MOMENTUM)),
            self.trained(critics, momentum=_ADAM_MOMENTUM),
            tuple(critic.initial_statistics() for critic in critics),
            Delay.start(SOFT_ACTOR_METRICS),
            jnp.int32(self.renorm_warmup_steps),
        )

    def act(self, policy: SquashedActor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        distribution = policy(seen.obs)
        return distribution.mode() if deterministic else distribution.sample(key), carry, ()

    def update(self, state: CrossQState, batch: Batch, key: jax.Array) -> tuple[CrossQState, Feedback, Metrics]:
        next_key, actor_key = jax.random.split(key)
        data = n_step_transitions(batch.steps, self.gamma)
        alpha = state.actor.temperature(self.ent_coef)
        next_action, next_log_probs = state.policy(data.next_obs).sample_and_log_prob(next_key)
        # One pass over both, so that the statistics are those of the mixture that the critics are asked about.
        both = jax.tree.map(lambda *x: jnp.concatenate(x), (data.obs, data.action), (data.next_obs, next_action))
        learning = Learning(self.batch_norm_momentum, corrects=state.warmup_left == 0)

        def critic_loss(critics: _Twins) -> CriticLoss:
            values, statistics = twin_values(critics, state.statistics, both[0], both[1], learning)
            q, next_q = jnp.split(values, 2, axis=1)
            soft_next = next_q.min(axis=0), next_log_probs
            td = sac_critic_loss(
                q, data.reward, *soft_next, data.terminated, gamma=data.discount, alpha=alpha, weights=batch.weights
            )
            return CriticLoss(q, td, statistics)

        critic, feedback, metrics, statistics = fit_critic(state.critic, critic_loss, self.learning_rate)

        def actor_loss(model: SquashedActor) -> tuple[jax.Array, jax.Array]:
            action, log_probs = model(data.obs).sample_and_log_prob(actor_key)
            q, _ = twin_values(critic.model, statistics, data.obs, action)
            return sac_actor_loss(log_probs, q.min(axis=0), alpha=alpha), log_probs

        def move(actor: SoftActor) -> tuple[SoftActor, Metrics]:
            return fit_soft_actor(actor, actor_loss, self.learning_rate, self.ent_coef, self.target_entropy)

        actor, delay = state.delay.step(self.policy_delay, move, state.actor)
        state = CrossQState(actor, critic, statistics, delay, jnp.maximum(state.warmup_left - 1, 0))
        return state, feedback, metrics | delay.metrics

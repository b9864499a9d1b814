"""CrossQ (arXiv:1902.05605)."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.neural import Auto
from canter.algorithms.off_policy.base import EARLY_EPISODES, OffPolicy
from canter.algorithms.parts.anchor import anchored
from canter.algorithms.parts.critics import CriticLoss, fit_critic
from canter.algorithms.parts.delay import Delay
from canter.algorithms.parts.entropy import SOFT_ACTOR_METRICS, SoftActor, fit_soft_actor, in_batch_units
from canter.algorithms.parts.optimize import Trained
from canter.algorithms.parts.transitions import n_step_transitions
from canter.config.kinds import Count, CountOrZero, Fraction, NonNegative, Positive, Sizes
from canter.config.schedule import falling
from canter.networks import SquashedActor
from canter.networks.renormalized import (
    ActorWithStatistics,
    Learning,
    RenormalizedActor,
    RenormalizedNetwork,
    Running,
    each_output,
)
from canter.primitives.distributions import GaussianPolicy
from canter.primitives.losses import sac_actor_loss, sac_critic_loss
from canter.steps import Seen, Spec, Tree

_ADAM_MOMENTUM = 0.5
_Twins = tuple[RenormalizedNetwork, ...]


class CrossQState(NamedTuple):
    """`statistics` are the critics'. An actor that is not renormalized has none."""

    actor: SoftActor
    critic: Trained[_Twins]
    statistics: tuple[Running, ...]
    delay: Delay
    warmup_left: jax.Array
    actor_statistics: Running

    @property
    def policy(self) -> ActorWithStatistics | SquashedActor:
        actor = self.actor.network.model
        return ActorWithStatistics(actor, self.actor_statistics) if self.actor_statistics else actor


@dataclass(frozen=True, kw_only=True)
class CrossQ(OffPolicy):
    """CrossQ: SAC with wide, batch-renormalized critics and no target networks (arXiv:1902.05605).

    The critics see a batch's observations and next observations in one pass, so that their batch statistics cover both.
    The losses are SAC's, with the critics in place of their target networks.

    Args:
        critic_hidden_sizes: The widths of the critics' hidden layers. `"auto"` is four times `hidden_sizes`, and `null`
            the same as `hidden_sizes`. The paper's critics are 2,048 wide.
        renormalize_actor: Whether the actor has batch renormalization too. If false, only the critics do.
        renorm_warmup_steps: The number of first updates that use plain batch normalization.
    """

    action_kinds = ("continuous",)
    needs_bounded_actions = True
    takes_anchor = True

    normalize_obs: bool = True
    normalize_reward: bool = True
    learning_rate: NonNegative = falling(2e-3)
    hidden_sizes: Sizes | Auto = "auto"
    critic_hidden_sizes: Sizes | Auto | None = "auto"
    actor_obs: Entries | None = None
    critic_obs: Entries | None = None
    learning_starts: CountOrZero = 1_000
    batch_size: Count = 128
    ent_coef: NonNegative | Auto = "auto"
    ent_coef_init: Positive = 0.01
    target_entropy: float | Auto = "auto"
    held_noise_share: Fraction | None = EARLY_EPISODES
    policy_delay: Count = 3
    renormalize_actor: bool = True
    batch_norm_momentum: Fraction = 0.99
    renorm_warmup_steps: CountOrZero = 5_000

    def sized_for(self, spec: Spec) -> Self:
        sized = super().sized_for(spec)
        return replace(sized, critic_hidden_sizes=sized._critic_sizes) if self.critic_hidden_sizes == "auto" else sized

    @property
    def _critic_sizes(self) -> tuple[int, ...]:
        sizes, actors = self.critic_hidden_sizes, self.architecture.hidden_sizes
        return tuple(4 * size for size in actors) if sizes == "auto" else actors if sizes is None else sizes

    def init(self, key: jax.Array, spec: Spec) -> CrossQState:
        roles = self.roles(spec)
        actor_key, *keys = jax.random.split(key, 3)
        wide = self.architecture._replace(hidden_sizes=self._critic_sizes)
        critics = tuple(RenormalizedNetwork(key, roles.critic, 1, wide, spec.action_size) for key in keys)
        actor: Any = (RenormalizedActor if self.renormalize_actor else SquashedActor)(
            actor_key, roles.actor, self.architecture
        )
        return CrossQState(
            SoftActor.start(self.trained(actor, momentum=_ADAM_MOMENTUM), self.ent_coef_init),
            self.trained(critics, momentum=_ADAM_MOMENTUM),
            tuple(critic.initial_statistics() for critic in critics),
            Delay.start(SOFT_ACTOR_METRICS),
            jnp.int32(self.renorm_warmup_steps),
            actor.network.initial_statistics() if self.renormalize_actor else (),
        )

    def act(self, policy: Any, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        distribution = policy(seen.obs)
        return distribution.mode() if deterministic else distribution.sample(key), carry, ()

    def action_values(self, state: CrossQState, obs: Tree, action: Tree) -> jax.Array:
        return each_output(state.critic.model, state.statistics, obs, action)[0].mean(axis=(0, 1))

    def update(self, state: CrossQState, batch: Batch, key: jax.Array) -> tuple[CrossQState, Feedback, Metrics]:
        next_key, actor_key = jax.random.split(key)
        data = n_step_transitions(batch.steps, self.gamma)
        ent_coef = in_batch_units(self.ent_coef, batch)
        alpha = state.actor.temperature(ent_coef)
        next_action, next_log_probs = state.policy(data.next_obs).sample_and_log_prob(next_key)
        # One pass over both, so that the statistics are those of the mixture that the critics are asked about.
        both = jax.tree.map(lambda *x: jnp.concatenate(x), (data.obs, data.action), (data.next_obs, next_action))
        learning = Learning(self.batch_norm_momentum, corrects=state.warmup_left == 0)

        def critic_loss(critics: _Twins) -> CriticLoss:
            values, statistics = each_output(critics, state.statistics, both[0], both[1], learning)
            q, next_q = jnp.split(values[:, 0], 2, axis=1)
            soft_next = next_q.min(axis=0), next_log_probs
            td = sac_critic_loss(
                q, data.reward, *soft_next, data.terminated, gamma=data.discount, alpha=alpha, weights=batch.weights
            )
            return CriticLoss(q, td, statistics)

        critic, feedback, metrics, statistics = fit_critic(state.critic, critic_loss, self.learning_rate)

        def actor_pass(model: Any) -> tuple[GaussianPolicy, Running]:
            return (
                model(state.actor_statistics, data.obs, learning) if self.renormalize_actor else (model(data.obs), ())
            )

        def actor_loss(model: Any) -> tuple[jax.Array, jax.Array]:
            action, log_probs = actor_pass(model)[0].sample_and_log_prob(actor_key)
            q = each_output(critic.model, statistics, data.obs, action)[0][:, 0].min(axis=0)
            loss = sac_actor_loss(log_probs, q, alpha=alpha)
            return anchored(loss, state.actor.network, model, lambda x: actor_pass(x)[0].mode(), q, data), log_probs

        def move(delayed: Tree) -> tuple[Tree, Metrics]:
            actor, fit = fit_soft_actor(
                delayed[0], actor_loss, self.learning_rate, ent_coef, self.target_entropy, batch.reward_scale
            )
            return (actor, actor_pass(delayed[0].network.model)[1]), fit

        (actor, of_actor), delay = state.delay.step(self.policy_delay, move, (state.actor, state.actor_statistics))
        state = CrossQState(actor, critic, statistics, delay, jnp.maximum(state.warmup_left - 1, 0), of_actor)
        return state, feedback, metrics | delay.metrics

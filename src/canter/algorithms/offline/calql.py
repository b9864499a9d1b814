"""Calibrated Q-learning (arXiv:2303.05479)."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback, Replay
from canter.algorithms.neural import Auto
from canter.algorithms.off_policy.base import OffPolicy, RewardStatistics
from canter.algorithms.parts.conservative import adapted_weight, fit_penalized, sampled_loss, soft_actor_loss
from canter.algorithms.parts.entropy import SoftActor, fit_soft_actor
from canter.algorithms.parts.optimize import Optimizer, Trained, polyak
from canter.algorithms.parts.transitions import n_step_transitions
from canter.config.kinds import Count, Fraction, NonNegative, Percent, PositiveFraction, Sizes
from canter.config.schedule import falling
from canter.networks import DeterministicActor, SquashedActor, TwinCritic
from canter.steps import Seen, Spec, Tree


class CalQlState(NamedTuple):
    actor: SoftActor
    critic: Trained[TwinCritic]
    target: TwinCritic
    log_multiplier: Trained[jax.Array]
    clone: Trained[DeterministicActor] | None = None

    @property
    def policy(self) -> SquashedActor:
        return self.actor.network.model


@dataclass(frozen=True, kw_only=True)
class CalQL(OffPolicy):
    """Calibrated Q-learning: CQL for offline pretraining and online fine-tuning (arXiv:2303.05479).

    The penalty does not push the value of the policy's actions below G, the Monte Carlo return that followed the step,
    so values keep their true scale:

        action_gap  = mean(logsumexp(max(Q(s, b), G) over sampled actions b) - Q(s, a))
        critic_loss = td_loss + conservative_weight * action_gap

    Args:
        conservative_weight: The weight of the penalty. Raise it if `mean_q` exceeds any return in the data, and lower
            it if the policy only repeats the data.
        online_floor: Whether steps that are collected online also have their episode's return as a floor, as the
            dataset's steps do.
        online_weight: The most that the penalty weighs once the run is online, where the env corrects values that are
            too high. `null` keeps the offline weight.
        uniform_floor: Whether the floor also applies to the uniformly sampled actions. In the authors' code it does
            not.
    """

    action_kinds = ("continuous",)
    needs_bounded_actions = needs_dataset = starts_offline = True
    widths = (64, 128, 128)
    usual_steps = 30_000

    gamma: Fraction | Auto = "auto"  # type: ignore[assignment]
    normalize_reward: bool = True
    reward_statistics: RewardStatistics = "dataset"
    learning_rate: NonNegative = falling(3e-3)
    actor_learning_rate: NonNegative | None = falling(1e-3)
    hidden_sizes: Sizes | Auto = "auto"
    critic_hidden_sizes: Sizes | None = None
    actor_obs: Entries | None = None
    critic_obs: Entries | None = None
    normalize_obs: bool = True
    batch_size: Count = 128
    validation_percent: Percent = 10
    ent_coef: NonNegative | Literal["auto"] = "auto"
    target_entropy: float | Literal["auto"] = "auto"
    tau: PositiveFraction = 0.02
    conservative_weight: NonNegative = 4.0
    adaptive_weight: bool = True
    target_action_gap: float | None = None
    n_action_samples: Count = 2
    backup_entropy: bool = False
    max_target_backup: bool = True
    online_floor: bool = True
    online_weight: NonNegative | None = 0.25
    uniform_floor: bool = False

    def data(self) -> Replay:
        return replace(super().data(), needs_values=self.online_floor)

    def init(self, key: jax.Array, spec: Spec) -> CalQlState:
        roles = self.roles(spec)
        actor_key, critic_key = jax.random.split(key)
        actor = SoftActor.start(self.trained(SquashedActor(actor_key, roles.actor, self.architecture)))
        critic = TwinCritic.create(critic_key, roles.critic, self.architecture.with_sizes(self.critic_hidden_sizes))
        clone = self.trained(DeterministicActor(actor_key, roles.actor, self.architecture))
        log_multiplier = Optimizer().start(jnp.zeros((), jnp.float32))
        return CalQlState(actor, self.trained(critic), critic, log_multiplier, clone if self.adaptive_weight else None)

    def act(self, policy: SquashedActor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        distribution = policy(seen.obs)
        return distribution.mode() if deterministic else distribution.sample(key), carry, ()

    def action_values(self, state: CalQlState, obs: Tree, action: Tree) -> jax.Array:
        return state.critic.model(obs, action).mean(axis=0)

    def update(self, state: CalQlState, batch: Batch, key: jax.Array) -> tuple[CalQlState, Feedback, Metrics]:
        *keys, actor_key = jax.random.split(key, 3)
        data = n_step_transitions(batch.steps, self.gamma)
        unit = batch.reward_scale if self.reward_statistics == "dataset" else 1.0
        ent_coef = self.ent_coef if isinstance(self.ent_coef, str) else self.ent_coef / unit
        alpha = state.actor.temperature(ent_coef)
        known = jnp.zeros(0, jnp.float32) if batch.hindsight is None else batch.hindsight.values[0]
        floor = jnp.pad(known, (0, len(data.reward) - len(known)), constant_values=-jnp.inf)

        backup = self.n_action_samples, self.max_target_backup, alpha * self.backup_entropy
        loss = sampled_loss(state.policy, state.target, data, batch.weights, keys, *backup, floor, self.uniform_floor)
        weight, clone = adapted_weight(self.conservative_weight, state.clone, data, self.learning_rate)
        if self.online_weight is not None:
            weight = jnp.where(batch.is_online, jnp.minimum(weight, self.online_weight), weight)
        critic, log_multiplier, feedback, metrics = fit_penalized(
            state.critic, state.log_multiplier, loss, self.learning_rate, weight, self.target_action_gap, unit
        )

        rate = self.learning_rate if self.actor_learning_rate is None else self.actor_learning_rate
        actor_loss = soft_actor_loss(critic.model, data.obs, alpha, actor_key)
        actor, fit = fit_soft_actor(state.actor, actor_loss, rate, ent_coef, self.target_entropy, unit)
        target = polyak(state.target, critic.model, self.tau)
        return CalQlState(actor, critic, target, log_multiplier, clone), feedback, metrics | fit

"""Conservative Q-learning (arXiv:2006.04779)."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.neural import Auto
from canter.algorithms.off_policy.base import OffPolicy, RewardStatistics
from canter.algorithms.parts.conservative import adapted_weight, fit_penalized, sampled_loss, soft_actor_loss
from canter.algorithms.parts.critics import CriticLoss
from canter.algorithms.parts.entropy import SoftActor, fit_soft_actor
from canter.algorithms.parts.optimize import Optimizer, Trained, decayed, polyak
from canter.algorithms.parts.transitions import n_step_transitions
from canter.arrays import pick
from canter.config.kinds import Count, Fraction, NonNegative, Percent, PositiveFraction, Sizes
from canter.config.schedule import falling
from canter.errors import InvalidHyperparameter
from canter.networks import DeterministicActor, QNetwork, SquashedActor, TwinCritic, choose
from canter.primitives.distributions import CategoricalPolicy
from canter.primitives.losses import double_dqn_loss
from canter.steps import Roles, Seen, Spec, Tree


class CqlState(NamedTuple):
    """The critic is a `TwinCritic`. With discrete actions it is a `QNetwork`, and there is no actor."""

    actor: SoftActor | None
    critic: Trained[Any]
    target: Any
    log_multiplier: Trained[jax.Array]
    clone: Trained[DeterministicActor] | None = None

    @property
    def policy(self) -> Any:
        return self.critic.model if self.actor is None else self.actor.network.model


@dataclass(frozen=True, kw_only=True)
class CQL(OffPolicy):
    """Conservative Q-learning: offline RL that penalizes Q on unseen actions (arXiv:2006.04779).

    It is SAC for continuous actions and double DQN for discrete ones, with a penalty added to the critic's loss:

        action_gap  = mean(logsumexp(Q(s, b) over actions b) - Q(s, a))
        critic_loss = td_loss + conservative_weight * action_gap

    For continuous actions, the logsumexp is estimated by importance sampling.

    Args:
        conservative_weight: The weight of the penalty. Raise it if `mean_q` exceeds any return in the data, and lower
            it if the policy only repeats the data. `"auto"` is 4 for continuous actions and 0.3 for discrete ones.
        layer_norm: Whether the critic has layer normalization. `"auto"` is true only for discrete actions.
        weight_decay: The critic's decoupled weight decay. `"auto"` is 0.1 for discrete actions, and otherwise 0.
    """

    action_kinds = ("discrete", "continuous")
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
    conservative_weight: NonNegative | Auto = "auto"
    adaptive_weight: bool = True
    target_action_gap: float | None = None
    n_action_samples: Count = 2
    backup_entropy: bool = False
    max_target_backup: bool = False
    dueling: bool = True
    layer_norm: bool | Auto = "auto"
    weight_decay: NonNegative | Auto = "auto"

    def sized_for(self, spec: Spec) -> Self:
        """Resolve the keys that are "auto", by the kind of action.

        With discrete actions, a heavy penalty only repeats the data's most common one. Under a light penalty, values
        diverge without layer normalization, and fit the noise in rare actions' rewards without weight decay.
        """
        found: dict[str, Any] = {"conservative_weight": 4.0, "layer_norm": False, "weight_decay": 0.0}
        if spec.action_kind == "discrete":
            found = {"conservative_weight": 0.3, "layer_norm": True, "weight_decay": 0.1}
        return replace(super().sized_for(spec), **{key: x for key, x in found.items() if getattr(self, key) == "auto"})

    def roles(self, spec: Spec) -> Roles:
        roles = super().roles(spec)
        if spec.action_kind != "discrete":
            return roles
        if self.critic_obs and roles.critic is not roles.actor:
            raise InvalidHyperparameter(
                "With discrete actions cql acts on its Q-values, so its critic reads actor_obs. Give critic_obs "
                "the same entries, or use iql, whose critic is apart from its policy."
            )
        return Roles(roles.actor, roles.actor)

    def init(self, key: jax.Array, spec: Spec) -> CqlState:
        roles = self.roles(spec)
        critics = self.architecture.with_sizes(self.critic_hidden_sizes)._replace(layer_norm=self.layer_norm is True)
        log_multiplier = Optimizer().start(jnp.zeros((), jnp.float32))
        if spec.action_kind == "discrete":
            q = QNetwork(key, roles.actor, critics, dueling=self.dueling)
            return CqlState(None, self.trained(q), q, log_multiplier)
        actor_key, critic_key = jax.random.split(key)
        actor = SoftActor.start(self.trained(SquashedActor(actor_key, roles.actor, self.architecture)))
        critic = TwinCritic.create(critic_key, roles.critic, critics)
        clone = self.trained(DeterministicActor(actor_key, roles.actor, self.architecture))
        return CqlState(actor, self.trained(critic), critic, log_multiplier, clone if self.adaptive_weight else None)

    def act(self, policy: Any, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        if isinstance(policy, QNetwork):
            softmax = CategoricalPolicy(policy(seen.obs), mask=policy.legal(seen.obs))
            return choose(softmax, key, deterministic)[0], carry, ()
        distribution = policy(seen.obs)
        return distribution.mode() if deterministic else distribution.sample(key), carry, ()

    def action_probabilities(self, policy: QNetwork, obs: Tree) -> jax.Array:
        return CategoricalPolicy(policy(obs), mask=policy.legal(obs)).probs

    def action_values(self, state: CqlState, obs: Tree, action: Tree) -> jax.Array:
        return state.critic.model(obs) if state.actor is None else state.critic.model(obs, action).mean(axis=0)

    def update(self, state: CqlState, batch: Batch, key: jax.Array) -> tuple[CqlState, Feedback, Metrics]:
        assert not isinstance(self.conservative_weight, str) and not isinstance(self.weight_decay, str)
        *keys, actor_key = jax.random.split(key, 3)
        data = n_step_transitions(batch.steps, self.gamma)
        unit = batch.reward_scale if self.reward_statistics == "dataset" else 1.0
        ent_coef = self.ent_coef if isinstance(self.ent_coef, str) else self.ent_coef / unit

        def discrete_loss(model: QNetwork) -> CriticLoss:
            next_q = state.critic.model(data.next_obs), state.target(data.next_obs)
            q = model(data.obs)
            taken = pick(q, data.action)
            legal, next_legal = model.legal(data.obs), model.legal(data.next_obs)
            options = {"gamma": data.discount, "huber_delta": None, "next_mask": next_legal, "weights": batch.weights}
            td = double_dqn_loss(taken, data.reward, *next_q, data.terminated, **options)
            highest = jax.nn.logsumexp(q if legal is None else jnp.where(legal, q, -jnp.inf), axis=-1)
            return CriticLoss(taken, td, (highest - taken)[None])

        loss: Any = discrete_loss
        if state.actor is not None:
            alpha = state.actor.temperature(ent_coef)
            backup = self.n_action_samples, self.max_target_backup, alpha * self.backup_entropy
            loss = sampled_loss(state.policy, state.target, data, batch.weights, keys, *backup)
        weight, clone = adapted_weight(self.conservative_weight, state.clone, data, self.learning_rate)
        critic, log_multiplier, feedback, metrics = fit_penalized(
            state.critic, state.log_multiplier, loss, self.learning_rate, weight, self.target_action_gap, unit
        )
        critic = decayed(critic, self.learning_rate * self.weight_decay)
        target = polyak(state.target, critic.model, self.tau)
        if state.actor is None:
            return CqlState(None, critic, target, log_multiplier), feedback, metrics

        rate = self.learning_rate if self.actor_learning_rate is None else self.actor_learning_rate
        actor_loss = soft_actor_loss(critic.model, data.obs, alpha, actor_key)
        actor, fit = fit_soft_actor(state.actor, actor_loss, rate, ent_coef, self.target_entropy, unit)
        return CqlState(actor, critic, target, log_multiplier, clone), feedback, metrics | fit

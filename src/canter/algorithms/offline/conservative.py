"""The penalty that holds down the value of actions which the data lacks, as CQL and Cal-QL share it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.off_policy.critics import Scored, TwinCritic, fit_critic
from canter.algorithms.off_policy.shared import Transitions, n_step_transitions
from canter.algorithms.off_policy.soft import Soft, SoftActor, improve_soft_actor, soft_td_loss
from canter.algorithms.optimize import Optimizer, Trained, descend, polyak
from canter.config.kinds import Count, NonNegative, PositiveFraction
from canter.networks import SquashedActor
from canter.primitives.losses import TdLoss
from canter.steps import Spec

_LARGEST_LOG_MULTIPLIER = math.log(1e6)


class ConservativeState(NamedTuple):
    """With discrete actions there is no actor, and the critic is a `QNetwork`."""

    actor: SoftActor | None
    critic: Trained[Any]
    target: Any
    log_multiplier: Trained[jax.Array]

    @property
    def policy(self) -> Any:
        return self.critic.model if self.actor is None else self.actor.network.model


@dataclass(frozen=True, kw_only=True)
class Conservative(Soft):
    """The penalty is a soft maximum of Q over actions, less the Q of the dataset's own, times `conservative_weight`.

    With a `target_action_gap`, a Lagrange multiplier scales that weight until the difference equals the gap.
    This class holds no learning logic.
    """

    needs_dataset = starts_offline = True

    tau: PositiveFraction = 0.005
    conservative_weight: NonNegative = 5.0
    target_action_gap: float | None = None
    n_action_samples: Count = 10
    backup_entropy: bool = False
    normalize_obs: bool = True

    def conservative_state(self, actor: SoftActor | None, critic: Any) -> ConservativeState:
        return ConservativeState(actor, self.trained(critic), critic, Optimizer().start(jnp.zeros((), jnp.float32)))

    def init(self, key: jax.Array, spec: Spec) -> ConservativeState:
        actor_key, critic_key = jax.random.split(key)
        critic = TwinCritic.create(critic_key, spec, self.architecture)
        return self.conservative_state(self.soft_actor(actor_key, spec), critic)


def proposals(actor: SquashedActor, data: Transitions, n: int, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Actions `[3 * n, batch, ...]` and their log-densities: uniform ones, the policy's here, and its next ones."""
    uniform_key, policy_key = jax.random.split(key)
    uniform = jax.random.uniform(uniform_key, (n, *data.action.shape), jnp.float32, -1, 1)
    both = jax.tree.map(lambda *obs: jnp.stack(obs), data.obs, data.next_obs)
    drawn = jax.vmap(actor(both).sample_and_log_prob)(jax.random.split(policy_key, n))
    actions, log_probs = (x.reshape(2 * n, *x.shape[2:]) for x in drawn)
    flat = jnp.full(uniform.shape[:-1], -uniform.shape[-1] * math.log(2), jnp.float32)
    return jnp.concatenate([uniform, actions]), jnp.concatenate([flat, log_probs])


def soft_maximum(q: jax.Array, log_densities: jax.Array, floor: jax.Array | None) -> jax.Array:
    """Over axis 1 of `[critic, action, batch]`, by importance sampling. A value under `floor` is not pushed down."""
    q = q if floor is None else jnp.maximum(q, floor[None, None])
    return jax.nn.logsumexp(q - log_densities[None], axis=1)


def penalised(keys: Conservative, state: ConservativeState, q: jax.Array, td: TdLoss, gaps: jax.Array) -> Scored:
    """`gaps` is `[critic, batch]`. Like their TD losses, the critics' penalties are summed."""
    gap = gaps.mean(axis=-1)
    weight = keys.conservative_weight * jnp.exp(state.log_multiplier.model)
    return Scored(q, TdLoss(td.loss + weight * gap.sum(), td.td_errors), gap.mean())


def follow_gap(keys: Conservative, state: ConservativeState, gap: jax.Array) -> tuple[Trained[jax.Array], Metrics]:
    """The multiplier grows while the gap is over its target."""
    log_multiplier, target = state.log_multiplier, keys.target_action_gap
    if target is not None:
        moved, _, _ = descend(log_multiplier, lambda x: (x * (target - gap), None), keys.learning_rate)
        held = jnp.clip(moved.model, -_LARGEST_LOG_MULTIPLIER, _LARGEST_LOG_MULTIPLIER)
        log_multiplier = Trained(held, moved.optimizer, moved.rule)
    weight = keys.conservative_weight * jnp.exp(log_multiplier.model)
    return log_multiplier, {"action_gap": gap, "conservative_weight": weight}


def conservative_update(
    keys: Conservative, state: ConservativeState, batch: Batch, key: jax.Array, floor: jax.Array | None
) -> tuple[ConservativeState, Feedback, Metrics]:
    """SAC's update, with the penalty. `floor` is `[batch]`."""
    assert state.actor
    (next_key, proposal_key, actor_key), actor = jax.random.split(key, 3), state.actor
    data = n_step_transitions(batch.steps, keys.gamma)
    next_action, next_log_probs = state.policy(data.next_obs).sample_and_log_prob(next_key)
    bootstrap = state.target(data.next_obs, next_action), next_log_probs * keys.backup_entropy
    tried, log_densities = proposals(state.policy, data, keys.n_action_samples, proposal_key)

    def score(critic: TwinCritic) -> Scored:
        q = critic(data.obs, data.action)
        highest = soft_maximum(critic(data.obs, tried), log_densities, floor)
        td = soft_td_loss(keys, actor, data, batch.weights, q, *bootstrap)
        return penalised(keys, state, q, td, highest - q)

    critic, feedback, metrics, gap = fit_critic(state.critic, score, keys.learning_rate)
    log_multiplier, gap_metrics = follow_gap(keys, state, gap)
    actor, actor_metrics = improve_soft_actor(
        keys, actor, lambda action: critic.model(data.obs, action).min(axis=0), data.obs, actor_key
    )
    target = polyak(state.target, critic.model, keys.tau)
    return ConservativeState(actor, critic, target, log_multiplier), feedback, metrics | gap_metrics | actor_metrics

"""Truncated quantile critics (arXiv:2005.04269)."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.neural import Auto
from canter.algorithms.off_policy.base import EARLY_EPISODES, OffPolicy
from canter.algorithms.parts.anchor import anchored
from canter.algorithms.parts.critics import CriticLoss, fit_critic, weighted_mean
from canter.algorithms.parts.entropy import SoftActor, fit_soft_actor, in_batch_units
from canter.algorithms.parts.optimize import Trained, polyak
from canter.algorithms.parts.transitions import n_step_transitions
from canter.config.kinds import Count, CountOrZero, Fraction, NonNegative, Positive, PositiveFraction, Sizes
from canter.config.schedule import falling
from canter.errors import InvalidHyperparameter
from canter.networks import Network, SquashedActor
from canter.primitives.estimators import one_step_target
from canter.primitives.losses import TdLoss, sac_actor_loss
from canter.steps import Seen, Spec, Tree

_Pair = tuple[jax.Array, jax.Array]


class QuantileCritics(NamedTuple):
    networks: tuple[Network, ...]

    def __call__(self, obs: Tree, action: jax.Array) -> jax.Array:
        """All critics' atoms pooled, `[n_critics * n_quantiles, batch]`."""
        return jnp.concatenate([network(obs, action).T for network in self.networks])


class TqcState(NamedTuple):
    actor: SoftActor
    critic: Trained[QuantileCritics]
    target: QuantileCritics

    @property
    def policy(self) -> SquashedActor:
        return self.actor.network.model


def kept_atoms(atoms: jax.Array, n_dropped: int) -> jax.Array:
    """Which of `[n_atoms, batch]` are not among the `n_dropped` largest. A CPU does this far faster than it sorts."""
    places = jnp.arange(len(atoms), dtype=jnp.int32)[:, None]

    def drop_largest(_: int, kept: jax.Array) -> jax.Array:
        largest = jnp.where(kept, atoms, -jnp.inf).max(axis=0, keepdims=True)
        return kept & (places != jnp.where(kept & (atoms == largest), places, -1).max(axis=0, keepdims=True))

    return jax.lax.fori_loop(0, n_dropped, drop_largest, jnp.ones(atoms.shape, bool))


def quantile_huber_loss(atoms: jax.Array, levels: jax.Array, targets: jax.Array, shares: jax.Array) -> jax.Array:
    """For `atoms` `[n, batch]` at the quantile `levels` `[n]`. `targets` and their `shares` are `[m, batch]`."""
    fixed = jax.lax.stop_gradient(atoms)
    level = levels[:, None]

    def add_target(totals: _Pair, given: _Pair) -> tuple[_Pair, None]:
        error = given[0][None] - fixed
        inner = jnp.clip(error, -1, 1)
        pull = given[1][None] * jnp.where(error < 0, 1 - level, level) * inner
        return (totals[0] + pull * (error - 0.5 * inner), totals[1] + pull), None

    # The slope is summed beside the loss, so that no array of every pair is ever held.
    (loss, pull), _ = jax.lax.scan(add_target, (jnp.zeros_like(fixed),) * 2, (targets, shares), unroll=10)
    return loss - pull * (atoms - fixed)


@dataclass(frozen=True, kw_only=True)
class TQC(OffPolicy):
    """Truncated quantile critics (TQC): SAC with distributional critics (arXiv:2005.04269).

    Each critic predicts quantiles of the return, and learns by the quantile Huber loss. A target pools all the critics'
    quantiles and drops the largest, which curbs overestimation. The actor maximizes the mean of all the quantiles, plus
    its entropy.

    Args:
        n_critics: The number of critics.
        n_quantiles: The number of quantiles that each critic predicts.
        top_quantiles_to_drop_per_net: A target drops this many times `n_critics` of its largest quantiles. It must be
            less than `n_quantiles`.
    """

    action_kinds = ("continuous",)
    needs_bounded_actions = True
    takes_anchor = True

    normalize_obs: bool = True
    normalize_reward: bool = True
    learning_rate: NonNegative = falling(2e-3)
    hidden_sizes: Sizes | Auto = "auto"
    critic_hidden_sizes: Sizes | None = None
    actor_obs: Entries | None = None
    critic_obs: Entries | None = None
    learning_starts: CountOrZero = 1_000
    batch_size: Count = 128
    ent_coef: NonNegative | Literal["auto"] = "auto"
    ent_coef_init: Positive = 0.01
    held_noise_share: Fraction | None = EARLY_EPISODES
    target_entropy: float | Literal["auto"] = "auto"
    tau: PositiveFraction = 0.01
    n_critics: Count = 2
    n_quantiles: Count = 25
    top_quantiles_to_drop_per_net: CountOrZero = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_quantiles_to_drop_per_net >= self.n_quantiles:
            raise InvalidHyperparameter(
                f"top_quantiles_to_drop_per_net must be less than n_quantiles ({self.n_quantiles}), "
                f"got {self.top_quantiles_to_drop_per_net}."
            )

    def init(self, key: jax.Array, spec: Spec) -> TqcState:
        roles = self.roles(spec)
        actor_key, *keys = jax.random.split(key, self.n_critics + 1)
        actor = SquashedActor(actor_key, roles.actor, self.architecture)
        layers = self.architecture.with_sizes(self.critic_hidden_sizes)
        critic = QuantileCritics(
            tuple(Network(key, roles.critic, self.n_quantiles, layers, n_extra=spec.action_size) for key in keys)
        )
        return TqcState(SoftActor.start(self.trained(actor), self.ent_coef_init), self.trained(critic), critic)

    def act(self, policy: SquashedActor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        distribution = policy(seen.obs)
        return distribution.mode() if deterministic else distribution.sample(key), carry, ()

    def action_values(self, state: TqcState, obs: Tree, action: Tree) -> jax.Array:
        return state.critic.model(obs, action).mean(axis=0)

    def update(self, state: TqcState, batch: Batch, key: jax.Array) -> tuple[TqcState, Feedback, Metrics]:
        next_key, actor_key = jax.random.split(key)
        data = n_step_transitions(batch.steps, self.gamma)
        ent_coef = in_batch_units(self.ent_coef, batch)
        alpha = state.actor.temperature(ent_coef)
        next_action, next_log_probs = state.policy(data.next_obs).sample_and_log_prob(next_key)
        next_atoms = state.target(data.next_obs, next_action)
        kept = kept_atoms(next_atoms, self.n_critics * self.top_quantiles_to_drop_per_net)
        shares = kept / kept.sum(axis=0, keepdims=True)
        soft_atoms = next_atoms - alpha * next_log_probs[None]
        targets = one_step_target(data.reward[None], soft_atoms, data.terminated[None], data.discount[None])
        levels = jnp.tile((jnp.arange(self.n_quantiles, dtype=jnp.float32) + 0.5) / self.n_quantiles, self.n_critics)

        def critic_loss(model: QuantileCritics) -> CriticLoss:
            atoms = model(data.obs, data.action)
            loss = weighted_mean(quantile_huber_loss(atoms, levels, targets, shares).mean(axis=0), batch.weights)
            return CriticLoss(atoms, TdLoss(loss, (shares * targets).sum(axis=0) - atoms.mean(axis=0)))

        critic, feedback, metrics, _ = fit_critic(state.critic, critic_loss, self.learning_rate)

        def actor_loss(model: SquashedActor) -> tuple[jax.Array, jax.Array]:
            action, log_probs = model(data.obs).sample_and_log_prob(actor_key)
            q = critic.model(data.obs, action).mean(axis=0)
            loss = sac_actor_loss(log_probs, q, alpha=alpha)
            return anchored(loss, state.actor.network, model, lambda x: x(data.obs).mode(), q, data), log_probs

        actor, fit = fit_soft_actor(
            state.actor, actor_loss, self.learning_rate, ent_coef, self.target_entropy, batch.reward_scale
        )
        return TqcState(actor, critic, polyak(state.target, critic.model, self.tau)), feedback, metrics | fit

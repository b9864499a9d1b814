"""Truncated quantile critics (arXiv:2005.04269)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.off_policy.critics import Scored, fit_critic, weighted_mean
from canter.algorithms.off_policy.shared import n_step_transitions
from canter.algorithms.off_policy.soft import Soft, SoftActor, improve_soft_actor
from canter.algorithms.optimize import Trained, polyak
from canter.config.kinds import Count, CountOrZero, PositiveFraction
from canter.errors import InvalidHyperparameter
from canter.networks import Network, SquashedActor
from canter.primitives.estimators import one_step_target
from canter.primitives.losses import TdLoss
from canter.steps import Spec, Tree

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
    fixed, level = jax.lax.stop_gradient(atoms), levels[:, None]

    def add_target(totals: _Pair, given: _Pair) -> tuple[_Pair, None]:
        error = given[0][None] - fixed
        inner = jnp.clip(error, -1, 1)
        pull = given[1][None] * jnp.where(error < 0, 1 - level, level) * inner
        return (totals[0] + pull * (error - 0.5 * inner), totals[1] + pull), None

    # The slope is summed beside the loss, so that no array of every pair is ever held.
    (loss, pull), _ = jax.lax.scan(add_target, (jnp.zeros_like(fixed),) * 2, (targets, shares), unroll=10)
    return loss - pull * (atoms - fixed)


@dataclass(frozen=True, kw_only=True)
class TQC(Soft):
    """SAC with critics that give quantiles of the return. Dropping the targets' largest curbs overestimation."""

    tau: PositiveFraction = 0.005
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
        actor_key, *keys = jax.random.split(key, self.n_critics + 1)
        critic = QuantileCritics(
            tuple(Network(key, spec, self.n_quantiles, self.architecture, n_extra=spec.action_size) for key in keys)
        )
        return TqcState(self.soft_actor(actor_key, spec), self.trained(critic), critic)

    def update(self, state: TqcState, batch: Batch, key: jax.Array) -> tuple[TqcState, Feedback, Metrics]:
        next_key, actor_key = jax.random.split(key)
        data = n_step_transitions(batch.steps, self.gamma)
        next_action, next_log_probs = state.policy(data.next_obs).sample_and_log_prob(next_key)
        next_atoms = state.target(data.next_obs, next_action)
        kept = kept_atoms(next_atoms, self.n_critics * self.top_quantiles_to_drop_per_net)
        shares = kept / kept.sum(axis=0, keepdims=True)
        soft_atoms = next_atoms - self.temperature(state.actor) * next_log_probs[None]
        targets = one_step_target(data.reward[None], soft_atoms, data.terminated[None], data.discount[None])
        levels = jnp.tile((jnp.arange(self.n_quantiles, dtype=jnp.float32) + 0.5) / self.n_quantiles, self.n_critics)

        def score(critic: QuantileCritics) -> Scored:
            atoms = critic(data.obs, data.action)
            loss = weighted_mean(quantile_huber_loss(atoms, levels, targets, shares).mean(axis=0), batch.weights)
            return Scored(atoms, TdLoss(loss, (shares * targets).sum(axis=0) - atoms.mean(axis=0)))

        critic, feedback, metrics, _ = fit_critic(state.critic, score, self.learning_rate)
        actor, actor_metrics = improve_soft_actor(
            self, state.actor, lambda action: critic.model(data.obs, action).mean(axis=0), data.obs, actor_key
        )
        return TqcState(actor, critic, polyak(state.target, critic.model, self.tau)), feedback, metrics | actor_metrics

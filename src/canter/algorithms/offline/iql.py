"""Implicit Q-learning (arXiv:2110.06169)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.neural import Auto
from canter.algorithms.off_policy.base import OffPolicy, RewardStatistics
from canter.algorithms.parts.advantages import advantage_weights, clone_weighted
from canter.algorithms.parts.critics import CriticLoss, fit_critic, squared_errors, weighted_mean
from canter.algorithms.parts.optimize import Trained, descend, polyak
from canter.algorithms.parts.transitions import n_step_transitions
from canter.config.kinds import Count, Fraction, NonNegative, Percent, Positive, PositiveFraction, Sizes
from canter.config.schedule import Schedule, falling
from canter.networks import Actor, ActorCritic, Critic, TwinCritic, choose
from canter.steps import Seen, Spec, Tree

_COSINE: Any = Schedule(3e-3, 1.5e-4, shape="cosine")


class IqlState(NamedTuple):
    actor: Trained[Actor]
    value: Trained[Critic]
    critic: Trained[TwinCritic]
    target: TwinCritic

    @property
    def policy(self) -> Actor:
        return self.actor.model


@dataclass(frozen=True, kw_only=True)
class IQL(OffPolicy):
    """Implicit Q-learning: offline RL that evaluates only the dataset's actions (arXiv:2110.06169).

    V is fitted to an upper expectile of Q, Q bootstraps from V, and the actor clones the data's actions, weighted by
    their advantages. With the advantage `A = min(Q1_target, Q2_target)(s, a) - V(s)`:

        value_loss  = mean(abs(expectile - (A < 0)) * A ** 2)
        critic_loss = mean((r + gamma * V(s') - Q(s, a)) ** 2)
        actor_loss  = -mean(min(exp(beta * A), max_weight) * log pi(a | s))

    Args:
        expectile: The expectile of Q that V learns. 0.5 gives the value of the data's own policy, and values near 1
            approach the best action in the data.
        beta: The inverse temperature of the actor's weights. 0 is behavior cloning, and higher values favor the best
            actions more.
        normalize_advantage: Whether the actor's advantages are divided by their mean absolute value in the batch, so
            that `beta` has no units.

    Metrics:
        value_loss: The expectile regression loss of V.
    """

    needs_dataset = starts_offline = True
    widths = (64, 128, 128)
    usual_steps = 30_000

    gamma: Fraction | Auto = "auto"  # type: ignore[assignment]
    normalize_reward: bool = True
    reward_statistics: RewardStatistics = "dataset"
    learning_rate: NonNegative = falling(3e-3)
    actor_learning_rate: NonNegative | None = _COSINE
    hidden_sizes: Sizes | Auto = "auto"
    critic_hidden_sizes: Sizes | None = None
    actor_obs: Entries | None = None
    critic_obs: Entries | None = None
    normalize_obs: bool = True
    batch_size: Count = 256
    validation_percent: Percent = 10
    tau: PositiveFraction = 0.02
    expectile: PositiveFraction = 0.7
    beta: NonNegative = 2.0
    max_weight: Positive = 100.0
    normalize_advantage: bool = True

    def init(self, key: jax.Array, spec: Spec) -> IqlState:
        roles = self.roles(spec)
        key, critic_key = jax.random.split(key)
        actor, value = ActorCritic.create(key, roles, self.architecture, 0.0, self.critic_hidden_sizes)
        critic = TwinCritic.create(critic_key, roles.critic, self.architecture.with_sizes(self.critic_hidden_sizes))
        return IqlState(self.trained(actor), self.trained(value), self.trained(critic), critic)

    def act(self, policy: Actor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        return choose(policy(seen.obs), key, deterministic)[0], carry, ()

    def action_probabilities(self, policy: Actor, obs: Tree) -> jax.Array:
        return policy.probabilities(obs)

    def state_values(self, state: IqlState, obs: Tree) -> jax.Array:
        return state.value.model(obs)

    def action_values(self, state: IqlState, obs: Tree, action: Tree) -> jax.Array:
        if action is not None:
            return state.critic.model(obs, action).mean(axis=0)
        (n_actions,) = state.policy.network.spec.action_choices
        every = jnp.broadcast_to(jnp.arange(n_actions)[:, None], (n_actions, len(jax.tree.leaves(obs)[0])))
        return state.critic.model(obs, every).mean(axis=0).T

    def update(self, state: IqlState, batch: Batch, key: jax.Array) -> tuple[IqlState, Feedback, Metrics]:
        data = n_step_transitions(batch.steps, self.gamma)
        target_q = state.target(data.obs, data.action).min(axis=0)

        def value_loss(value: Critic) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            gaps = target_q - value(data.obs)
            loss = weighted_mean(jnp.where(gaps > 0, self.expectile, 1 - self.expectile) * gaps**2, batch.weights)
            return loss, (loss, gaps)

        value, _, (loss, advantages) = descend(state.value, value_loss, self.learning_rate)
        targets = data.target(value.model(data.next_obs))

        def critic_loss(model: TwinCritic) -> CriticLoss:
            q = model(data.obs, data.action)
            return CriticLoss(q, squared_errors(q, targets[None], batch.weights))

        critic, feedback, metrics, _ = fit_critic(state.critic, critic_loss, self.learning_rate)
        if self.normalize_advantage:
            advantages /= jnp.abs(advantages).mean() + 1e-12
        rate = self.learning_rate if self.actor_learning_rate is None else self.actor_learning_rate
        weights = advantage_weights(self.beta * advantages, self.max_weight)
        actor, fit = clone_weighted(state.actor, data.obs, data.action, weights, batch.weights, rate)
        target = polyak(state.target, critic.model, self.tau)
        return IqlState(actor, value, critic, target), feedback, metrics | fit | {"value_loss": loss}

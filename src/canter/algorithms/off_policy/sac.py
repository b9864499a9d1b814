"""Soft actor-critic (arXiv:1812.05905)."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.neural import Auto
from canter.algorithms.off_policy.base import EARLY_EPISODES, OffPolicy
from canter.algorithms.parts.anchor import anchored
from canter.algorithms.parts.critics import CriticLoss, fit_critic
from canter.algorithms.parts.entropy import SoftActor, fit_soft_actor, in_batch_units
from canter.algorithms.parts.optimize import Trained, polyak
from canter.algorithms.parts.transitions import n_step_transitions
from canter.config.kinds import Count, CountOrZero, Fraction, NonNegative, Positive, PositiveFraction, Sizes
from canter.config.schedule import falling
from canter.networks import SquashedActor, TwinCritic
from canter.primitives.losses import sac_actor_loss, sac_critic_loss
from canter.steps import Seen, Spec, Tree


class SacState(NamedTuple):
    actor: SoftActor
    critic: Trained[TwinCritic]
    target: TwinCritic

    @property
    def policy(self) -> SquashedActor:
        return self.actor.network.model


@dataclass(frozen=True, kw_only=True)
class SAC(OffPolicy):
    """Soft actor-critic (SAC): off-policy maximum-entropy RL for continuous actions (arXiv:1812.05905).

    The policy is a Gaussian squashed by tanh. Two critics learn the target y, and the temperature alpha is learned by
    default. With actions a and a' sampled from the policy:

        y = r + gamma * (min(Q1_target(s', a'), Q2_target(s', a')) - alpha * log pi(a' | s'))
        actor_loss = mean(alpha * log pi(a | s) - min(Q1(s, a), Q2(s, a)))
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

    def init(self, key: jax.Array, spec: Spec) -> SacState:
        roles = self.roles(spec)
        actor_key, critic_key = jax.random.split(key)
        actor = SquashedActor(actor_key, roles.actor, self.architecture)
        critic = TwinCritic.create(critic_key, roles.critic, self.architecture.with_sizes(self.critic_hidden_sizes))
        return SacState(SoftActor.start(self.trained(actor), self.ent_coef_init), self.trained(critic), critic)

    def act(self, policy: SquashedActor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        distribution = policy(seen.obs)
        return distribution.mode() if deterministic else distribution.sample(key), carry, ()

    def action_values(self, state: SacState, obs: Tree, action: Tree) -> jax.Array:
        return state.critic.model(obs, action).mean(axis=0)

    def update(self, state: SacState, batch: Batch, key: jax.Array) -> tuple[SacState, Feedback, Metrics]:
        next_key, actor_key = jax.random.split(key)
        data = n_step_transitions(batch.steps, self.gamma)
        ent_coef = in_batch_units(self.ent_coef, batch)
        alpha = state.actor.temperature(ent_coef)
        next_action, next_log_probs = state.policy(data.next_obs).sample_and_log_prob(next_key)
        soft_next = state.target(data.next_obs, next_action).min(axis=0), next_log_probs

        def critic_loss(model: TwinCritic) -> CriticLoss:
            q = model(data.obs, data.action)
            td = sac_critic_loss(
                q, data.reward, *soft_next, data.terminated, gamma=data.discount, alpha=alpha, weights=batch.weights
            )
            return CriticLoss(q, td)

        critic, feedback, metrics, _ = fit_critic(state.critic, critic_loss, self.learning_rate)

        def actor_loss(model: SquashedActor) -> tuple[jax.Array, jax.Array]:
            action, log_probs = model(data.obs).sample_and_log_prob(actor_key)
            q = critic.model(data.obs, action).min(axis=0)
            loss = sac_actor_loss(log_probs, q, alpha=alpha)
            return anchored(loss, state.actor.network, model, lambda x: x(data.obs).mode(), q, data), log_probs

        actor, fit = fit_soft_actor(
            state.actor, actor_loss, self.learning_rate, ent_coef, self.target_entropy, batch.reward_scale
        )
        return SacState(actor, critic, polyak(state.target, critic.model, self.tau)), feedback, metrics | fit

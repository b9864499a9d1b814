"""Deep deterministic policy gradient (arXiv:1509.02971)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.neural import Auto
from canter.algorithms.off_policy.base import EARLY_EPISODES, OffPolicy
from canter.algorithms.parts.anchor import anchored
from canter.algorithms.parts.critics import CriticLoss, fit_actor, fit_critic, squared_errors
from canter.algorithms.parts.exploration import NoiseType, noisy_action
from canter.algorithms.parts.optimize import Trained, polyak
from canter.algorithms.parts.transitions import n_step_transitions
from canter.config.kinds import Count, CountOrZero, Fraction, NonNegative, PositiveFraction, Sizes
from canter.config.schedule import falling
from canter.networks import Critic, DeterministicActor
from canter.primitives.losses import td3_actor_loss
from canter.steps import Seen, Spec, Tree


class DdpgState(NamedTuple):
    actor: Trained[DeterministicActor]
    critic: Trained[Critic]
    targets: tuple[DeterministicActor, Critic]

    @property
    def policy(self) -> DeterministicActor:
        return self.actor.model


@dataclass(frozen=True, kw_only=True)
class DDPG(OffPolicy):
    """Deep deterministic policy gradient (DDPG), an off-policy actor-critic for continuous actions (arXiv:1509.02971).

    A deterministic actor mu maximizes one critic, and explores by added noise. Both have target networks:

        y = r + gamma * Q_target(s', mu_target(s'))
        critic_loss = mean((Q(s, a) - y)^2)
        actor_loss = -mean(Q(s, mu(s)))
    """

    action_kinds = ("continuous",)
    needs_bounded_actions = True
    takes_anchor = True
    carries_only_noise = True

    normalize_obs: bool = True
    normalize_reward: bool = True
    learning_rate: NonNegative = falling(2e-3)
    hidden_sizes: Sizes | Auto = "auto"
    critic_hidden_sizes: Sizes | None = None
    actor_obs: Entries | None = None
    critic_obs: Entries | None = None
    learning_starts: CountOrZero = 1_000
    batch_size: Count = 128
    tau: PositiveFraction = 0.01
    noise_type: NoiseType = "normal"
    held_noise_share: Fraction | None = EARLY_EPISODES
    noise_std: NonNegative = 0.1
    noise_theta: Fraction = 0.15

    def init(self, key: jax.Array, spec: Spec) -> DdpgState:
        roles = self.roles(spec)
        actor_key, critic_key = jax.random.split(key)
        actor = DeterministicActor(actor_key, roles.actor, self.architecture)
        layers = self.architecture.with_sizes(self.critic_hidden_sizes)
        critic = Critic(critic_key, roles.critic, layers, of_action=True)
        return DdpgState(self.trained(actor), self.trained(critic), (actor, critic))

    def initial_carry(self, spec: Spec, n_envs: int) -> Tree:
        return () if self.noise_type == "normal" else jnp.zeros((n_envs, spec.action_size), jnp.float32)

    def act(self, policy: DeterministicActor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        action = policy(seen.obs)
        if not deterministic:
            noise = self.noise_type, self.noise_std, self.noise_theta
            action, carry = noisy_action(action, carry, seen.first, key, *noise)
        return action, carry, ()

    def action_values(self, state: DdpgState, obs: Tree, action: Tree) -> jax.Array:
        return state.critic.model(obs, action)

    def update(self, state: DdpgState, batch: Batch, key: jax.Array) -> tuple[DdpgState, Feedback, Metrics]:
        data = n_step_transitions(batch.steps, self.gamma)
        target_actor, target_critic = state.targets
        returns = data.target(target_critic(data.next_obs, target_actor(data.next_obs)))

        def critic_loss(model: Critic) -> CriticLoss:
            q = model(data.obs, data.action)
            return CriticLoss(q, squared_errors(q, returns, batch.weights))

        critic, feedback, metrics, _ = fit_critic(state.critic, critic_loss, self.learning_rate)

        def actor_loss(model: DeterministicActor) -> jax.Array:
            q = critic.model(data.obs, model(data.obs))
            return anchored(td3_actor_loss(q), state.actor, model, lambda x: x(data.obs), q, data)

        actor, fit = fit_actor(state.actor, actor_loss, self.learning_rate)
        targets = polyak(state.targets, (actor.model, critic.model), self.tau)
        return DdpgState(actor, critic, targets), feedback, metrics | fit

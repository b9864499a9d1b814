"""Twin delayed deep deterministic policy gradient (arXiv:1802.09477)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.neural import Auto
from canter.algorithms.off_policy.base import EARLY_EPISODES, OffPolicy
from canter.algorithms.parts.anchor import anchored
from canter.algorithms.parts.critics import ACTOR_METRICS, CriticLoss, fit_actor, fit_critic
from canter.algorithms.parts.delay import Delay
from canter.algorithms.parts.exploration import NoiseType, noisy_action
from canter.algorithms.parts.optimize import Trained, polyak
from canter.algorithms.parts.transitions import n_step_transitions
from canter.config.kinds import Count, CountOrZero, Fraction, NonNegative, PositiveFraction, Sizes
from canter.config.schedule import falling
from canter.networks import DeterministicActor, TwinCritic
from canter.primitives.exploration import DeterministicPolicy
from canter.primitives.losses import td3_actor_loss, td3_critic_loss
from canter.steps import Seen, Spec, Tree


class Td3State(NamedTuple):
    actor: Trained[DeterministicActor]
    targets: tuple[DeterministicActor, TwinCritic]
    critic: Trained[TwinCritic]
    delay: Delay

    @property
    def policy(self) -> DeterministicActor:
        return self.actor.model


@dataclass(frozen=True, kw_only=True)
class TD3(OffPolicy):
    """Twin delayed DDPG (TD3), which curbs DDPG's overestimation of values (arXiv:1802.09477).

    Targets take the smaller of two critics, at an action with clipped noise. The actor and the target networks are
    updated once in `policy_delay` updates of the critics:

        a' = mu_target(s') + clip(noise, -target_noise_clip, target_noise_clip)
        y = r + gamma * min(Q1_target(s', a'), Q2_target(s', a'))
        actor_loss = -mean(Q1(s, mu(s)))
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
    policy_delay: Count = 2
    target_policy_noise: NonNegative = 0.2
    target_noise_clip: NonNegative = 0.5

    def init(self, key: jax.Array, spec: Spec) -> Td3State:
        roles = self.roles(spec)
        actor_key, critic_key = jax.random.split(key)
        actor = DeterministicActor(actor_key, roles.actor, self.architecture)
        critic = TwinCritic.create(critic_key, roles.critic, self.architecture.with_sizes(self.critic_hidden_sizes))
        return Td3State(self.trained(actor), (actor, critic), self.trained(critic), Delay.start(ACTOR_METRICS))

    def initial_carry(self, spec: Spec, n_envs: int) -> Tree:
        return () if self.noise_type == "normal" else jnp.zeros((n_envs, spec.action_size), jnp.float32)

    def act(self, policy: DeterministicActor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        action = policy(seen.obs)
        if not deterministic:
            noise = self.noise_type, self.noise_std, self.noise_theta
            action, carry = noisy_action(action, carry, seen.first, key, *noise)
        return action, carry, ()

    def action_values(self, state: Td3State, obs: Tree, action: Tree) -> jax.Array:
        return state.critic.model(obs, action).mean(axis=0)

    def update(self, state: Td3State, batch: Batch, key: jax.Array) -> tuple[Td3State, Feedback, Metrics]:
        data = n_step_transitions(batch.steps, self.gamma)
        target_actor, target_critic = state.targets
        next_policy = DeterministicPolicy(target_actor(data.next_obs))
        next_action = next_policy.smooth_target(key, self.target_policy_noise, self.target_noise_clip)
        next_q = target_critic(data.next_obs, next_action).min(axis=0)

        def critic_loss(model: TwinCritic) -> CriticLoss:
            q = model(data.obs, data.action)
            td = td3_critic_loss(
                q[0], q[1], data.reward, next_q, data.terminated, gamma=data.discount, weights=batch.weights
            )
            return CriticLoss(q, td)

        critic, feedback, metrics, _ = fit_critic(state.critic, critic_loss, self.learning_rate)

        def actor_loss(model: DeterministicActor) -> jax.Array:
            q = critic.model.first(data.obs, model(data.obs))
            return anchored(td3_actor_loss(q), state.actor, model, lambda x: x(data.obs), q, data)

        def move(delayed: Tree) -> tuple[Tree, Metrics]:
            actor, targets = delayed
            actor, fit = fit_actor(actor, actor_loss, self.learning_rate)
            return (actor, polyak(targets, (actor.model, critic.model), self.tau)), fit

        (actor, targets), delay = state.delay.step(self.policy_delay, move, (state.actor, state.targets))
        return Td3State(actor, targets, critic, delay), feedback, metrics | delay.metrics

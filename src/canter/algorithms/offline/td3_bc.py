"""TD3 with a behavior cloning term (arXiv:2106.06860)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.neural import Auto
from canter.algorithms.off_policy.base import OffPolicy, RewardStatistics
from canter.algorithms.parts.critics import ACTOR_METRICS, CriticLoss, fit_actor, fit_critic
from canter.algorithms.parts.delay import Delay
from canter.algorithms.parts.exploration import NoiseType, noisy_action
from canter.algorithms.parts.optimize import Trained, polyak
from canter.algorithms.parts.spread import Spread, fit_spread
from canter.algorithms.parts.transitions import n_step_transitions
from canter.config.kinds import Count, Fraction, NonNegative, Percent, PositiveFraction, Sizes
from canter.config.schedule import falling
from canter.networks import DeterministicActor, TwinCritic
from canter.primitives.exploration import DeterministicPolicy
from canter.primitives.losses import td3_critic_loss
from canter.steps import Seen, Spec, Tree


class Td3BcState(NamedTuple):
    """`clone` only imitates the data, so its error measures how much actions vary. `alpha="auto"` needs it."""

    actor: Trained[DeterministicActor]
    targets: tuple[DeterministicActor, TwinCritic]
    critic: Trained[TwinCritic]
    delay: Delay
    clone: Trained[DeterministicActor] | None = None

    @property
    def policy(self) -> DeterministicActor:
        return self.actor.model


@dataclass(frozen=True, kw_only=True)
class TD3BC(OffPolicy):
    """TD3+BC: TD3 with a behavior cloning term, for offline RL (arXiv:2106.06860).

    The critics are TD3's. The actor maximizes Q while it stays close to the dataset's actions:

        actor_loss = -weight * mean(Q1(s, pi(s))) + mean((pi(s) - a) ** 2)

    Args:
        alpha: A number gives the paper's `weight = alpha / mean(abs(Q))`; the paper uses 2.5. `"auto"` sets the weight
            from how varied the data's actions are, so that the actor moves far on random data and little on an
            expert's.
        trust: With `alpha="auto"`, how far the actor moves from the data's mean action. The RMS distance is
            `trust` times the actions' variance at an observation, times that variance's share of their total variance.

    Metrics:
        actor_loss: The actor's loss: minus the weighted Q, plus the squared distance from the dataset's actions.
    """

    name = "td3_bc"
    action_kinds = ("continuous",)
    needs_bounded_actions = needs_dataset = starts_offline = True
    carries_only_noise = True
    widths = (64, 128, 128)
    usual_steps = 30_000

    gamma: Fraction | Auto = "auto"  # type: ignore[assignment]
    normalize_reward: bool = True
    reward_statistics: RewardStatistics = "dataset"
    learning_rate: NonNegative = falling(3e-3)
    hidden_sizes: Sizes | Auto = "auto"
    critic_hidden_sizes: Sizes | None = None
    actor_obs: Entries | None = None
    critic_obs: Entries | None = None
    normalize_obs: bool = True
    batch_size: Count = 256
    validation_percent: Percent = 10
    tau: PositiveFraction = 0.02
    noise_type: NoiseType = "normal"
    noise_std: NonNegative = 0.1
    noise_theta: Fraction = 0.15
    policy_delay: Count = 2
    target_policy_noise: NonNegative = 0.2
    target_noise_clip: NonNegative = 0.5
    alpha: NonNegative | Auto = "auto"
    trust: NonNegative = 2.0

    def init(self, key: jax.Array, spec: Spec) -> Td3BcState:
        roles = self.roles(spec)
        actor_key, critic_key = jax.random.split(key)
        actor = DeterministicActor(actor_key, roles.actor, self.architecture)
        critic = TwinCritic.create(critic_key, roles.critic, self.architecture.with_sizes(self.critic_hidden_sizes))
        # A copy, or `init_from` would take it for the policy.
        clone = self.trained(jax.tree.map(jnp.copy, actor)) if isinstance(self.alpha, str) else None
        return Td3BcState(self.trained(actor), (actor, critic), self.trained(critic), Delay.start(ACTOR_METRICS), clone)

    def initial_carry(self, spec: Spec, n_envs: int) -> Tree:
        return () if self.noise_type == "normal" else jnp.zeros((n_envs, spec.action_size), jnp.float32)

    def act(self, policy: DeterministicActor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        action = policy(seen.obs)
        if not deterministic:
            noise = self.noise_type, self.noise_std, self.noise_theta
            action, carry = noisy_action(action, carry, seen.first, key, *noise)
        return action, carry, ()

    def action_values(self, state: Td3BcState, obs: Tree, action: Tree) -> jax.Array:
        return state.critic.model(obs, action).mean(axis=0)

    def update(self, state: Td3BcState, batch: Batch, key: jax.Array) -> tuple[Td3BcState, Feedback, Metrics]:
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

        def actor_loss(model: DeterministicActor, spread: Spread | None) -> jax.Array:
            action = model(data.obs)
            q, slopes = jax.vjp(lambda x: critic.model.first(data.obs, x), jax.lax.stop_gradient(action))
            (slope,) = slopes(jnp.ones_like(q))
            if spread is None:
                assert not isinstance(self.alpha, str)
                weight = self.alpha / (jnp.abs(q + batch.value_offset / batch.reward_scale).mean() + 1e-8)
            else:
                reach = self.trust * spread.variance * spread.unexplained
                weight = 2 * reach / action.shape[-1] / (jnp.sqrt(jnp.square(slope).mean()) + 1e-12)
            # Q, with the gradient that has just been found.
            q += (slope * (action - jax.lax.stop_gradient(action))).sum(axis=-1)
            return -weight * q.mean() + jnp.square(action - data.action).mean()

        def move(delayed: Tree) -> tuple[Tree, Metrics]:
            (actor, targets, clone), spread = delayed, None
            if clone is not None:
                clone, spread = fit_spread(clone, data, self.learning_rate)
            actor, fit = fit_actor(actor, lambda model: actor_loss(model, spread), self.learning_rate)
            return (actor, polyak(targets, (actor.model, critic.model), self.tau), clone), fit

        delayed = state.actor, state.targets, state.clone
        (actor, targets, clone), delay = state.delay.step(self.policy_delay, move, delayed)
        return Td3BcState(actor, targets, critic, delay, clone), feedback, metrics | delay.metrics

"""Advantage-weighted regression (arXiv:1910.00177)."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback, Replay
from canter.algorithms.neural import Auto
from canter.algorithms.off_policy.base import OffPolicy
from canter.algorithms.parts.advantages import advantage_weights, clone_weighted, scaled_advantages
from canter.algorithms.parts.critics import CriticLoss, fit_critic, squared_errors
from canter.algorithms.parts.optimize import Trained
from canter.config.kinds import Count, CountOrZero, Fraction, LargeCount, NonNegative, Percent, Positive, Sizes
from canter.config.schedule import falling
from canter.networks import Actor, ActorCritic, Critic, choose
from canter.networks.layers import Activation
from canter.primitives.estimators import compute_td_lambda
from canter.steps import Seen, Spec, Tree


class AwrState(NamedTuple):
    actor: Trained[Actor]
    critic: Trained[Critic]

    @property
    def policy(self) -> Actor:
        return self.actor.model


@dataclass(frozen=True, kw_only=True)
class AWR(OffPolicy):
    """Advantage-weighted regression (AWR), which learns online or from a dataset (arXiv:1910.00177).

    The critic learns TD(lambda) returns G along replayed sequences. The actor imitates the replayed actions, and favors
    those that did better than expected:

        w = min(exp((G - V(s)) / beta), max_weight)
        actor_loss = -mean(w * log pi(a | s))

    Even the actions before `learning_starts` come from the policy.

    Args:
        gamma: The discount factor. `"auto"` is 0.99 without a dataset. With one, it follows the length of the dataset's
            episodes, as in `iql`.
        batch_size: The number of sequences that each update samples.
        n_steps: The length of those sequences, along which the critic's targets are summed.
        beta: The temperature of the weights. A lower one favors the best actions more, and a very high one clones all
            actions.
        normalize_advantage: Whether to standardize advantages, so that `beta` is in standard deviations. If false,
            `beta` is in the env's units of reward.
    """

    starts_offline = True
    widths = (64, 64, 256)

    gamma: Fraction | Auto = "auto"  # type: ignore[assignment]
    normalize_obs: bool = True
    normalize_reward: bool = True
    learning_rate: NonNegative = falling(1e-3)
    n_envs: Count = 4
    buffer_size: LargeCount = 20_000
    learning_starts: CountOrZero = 1_000
    train_freq: Count = 4
    batch_size: Count = 16
    validation_percent: Percent = 10
    n_steps: Count = 16
    td_lambda: Fraction = 0.95
    beta: Positive = 1.0
    max_weight: Positive = 20.0
    normalize_advantage: bool = True
    hidden_sizes: Sizes | Auto = "auto"
    critic_hidden_sizes: Sizes | None = None
    actor_obs: Entries | None = None
    critic_obs: Entries | None = None
    activation: Activation | Auto = "auto"
    log_std_init: float = -0.5

    def sized_for(self, spec: Spec) -> Self:
        """A `gamma` of "auto" that no dataset has resolved becomes the usual default."""
        sized = super().sized_for(spec)
        return dataclasses.replace(sized, gamma=OffPolicy.gamma) if isinstance(self.gamma, str) else sized

    def data(self) -> Replay:
        return dataclasses.replace(super().data(), whole_windows=True)

    def init(self, key: jax.Array, spec: Spec) -> AwrState:
        roles = self.roles(spec)
        architecture = self.architecture._replace(orthogonal=True)
        actor, critic = ActorCritic.create(key, roles, architecture, self.log_std_init, self.critic_hidden_sizes)
        return AwrState(self.trained(actor), self.trained(critic))

    def act(self, policy: Actor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        return choose(policy(seen.obs), key, deterministic)[0], carry, ()

    def action_probabilities(self, policy: Actor, obs: Tree) -> jax.Array:
        return policy.probabilities(obs)

    def state_values(self, state: AwrState, obs: Tree) -> jax.Array:
        return state.critic.model(obs)

    def update(self, state: AwrState, batch: Batch, key: jax.Array) -> tuple[AwrState, Feedback, Metrics]:
        steps = batch.steps
        next_values = state.critic.model(steps.next_obs)
        flags = steps.terminated, steps.truncated
        returns = compute_td_lambda(steps.reward, next_values, *flags, gamma=self.gamma, lam=self.td_lambda)

        def critic_loss(model: Critic) -> CriticLoss:
            values = model(steps.obs)
            return CriticLoss(values, squared_errors(values, returns, batch.weights), returns - values)

        critic, feedback, metrics, advantages = fit_critic(state.critic, critic_loss, self.learning_rate)
        unit = 1 if self.normalize_advantage else batch.reward_scale  # Otherwise beta is in the env's units.
        advantages = unit * scaled_advantages(advantages, self.normalize_advantage)
        weights = advantage_weights(advantages / self.beta, self.max_weight)
        actor, fit = clone_weighted(state.actor, steps.obs, steps.action, weights, batch.weights, self.learning_rate)
        return AwrState(actor, critic), feedback, metrics | fit

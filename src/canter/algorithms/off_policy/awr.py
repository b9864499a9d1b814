"""Advantage-weighted regression (arXiv:1910.00177)."""

import dataclasses
from dataclasses import dataclass

import jax

from canter.algorithms.actor_critic import ActorCritic, TrainedApart, imitate_advantages
from canter.algorithms.base import Metrics
from canter.algorithms.data import Batch, Feedback, Replay
from canter.algorithms.off_policy.critics import Scored, fit_critic, squared_errors
from canter.algorithms.off_policy.shared import OffPolicy
from canter.config.kinds import Count, CountOrZero, Fraction, LargeCount, NonNegative, Positive, Sizes
from canter.networks import Actor, Critic
from canter.networks.heads import choose
from canter.primitives.estimators import compute_td_lambda, normalize_advantages
from canter.steps import Seen, Spec, Tree


@dataclass(frozen=True, kw_only=True)
class AWR(OffPolicy):
    """Imitates replayed actions, each weighted by `exp(advantage / beta)` up to `max_weight`.

    A batch is `batch_size` stretches of `n_steps` steps, along which the critic's TD(lambda) targets are summed.
    """

    starts_offline = True

    learning_rate: NonNegative = 1e-3
    n_envs: Count = 4
    buffer_size: LargeCount = 20_000
    learning_starts: CountOrZero = 1_000
    train_freq: Count = 4
    batch_size: Count = 16
    n_steps: Count = 16
    td_lambda: Fraction = 0.95
    beta: Positive = 1.0
    max_weight: Positive = 20.0
    normalize_advantage: bool = True
    hidden_sizes: Sizes = (64, 64)
    log_std_init: float = -0.5

    def data(self) -> Replay:
        return dataclasses.replace(super().data(), whole_windows=True)

    def init(self, key: jax.Array, spec: Spec) -> TrainedApart:
        architecture = self.architecture._replace(orthogonal=True)
        actor, critic = ActorCritic.create(key, spec, architecture, self.log_std_init)
        return TrainedApart(self.trained(actor), self.trained(critic))

    def act(
        self, policy: Actor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool
    ) -> tuple[Tree, Tree, Tree]:
        return choose(policy(seen.obs), key, deterministic)[0], carry, ()

    def update(self, state: TrainedApart, batch: Batch, key: jax.Array) -> tuple[TrainedApart, Feedback, Metrics]:
        steps = batch.steps
        next_values, flags = state.critic.model(steps.next_obs), (steps.terminated, steps.truncated)
        returns = compute_td_lambda(steps.reward, next_values, *flags, gamma=self.gamma, lam=self.td_lambda)

        def score(critic: Critic) -> Scored:
            values = critic(steps.obs)
            return Scored(values, squared_errors(values, returns, batch.weights), returns - values)

        critic, feedback, metrics, advantages = fit_critic(state.critic, score, self.learning_rate)
        if self.normalize_advantage and advantages.size > 1:
            advantages = normalize_advantages(advantages)
        actor, actor_metrics = imitate_advantages(
            state.actor, steps, advantages / self.beta, self.max_weight, batch.weights, self.learning_rate
        )
        return TrainedApart(actor, critic), feedback, metrics | actor_metrics

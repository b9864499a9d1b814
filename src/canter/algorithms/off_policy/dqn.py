"""Deep Q-learning (arXiv:1312.5602), with double, dueling, n-step and prioritized as options."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.neural import Auto
from canter.algorithms.off_policy.base import OffPolicy
from canter.algorithms.parts.exploration import EpsilonGreedy, epsilon_greedy
from canter.algorithms.parts.optimize import Trained, descend, polyak
from canter.algorithms.parts.transitions import n_step_transitions
from canter.arrays import pick
from canter.config.kinds import Count, CountOrZero, Fraction, LargeCount, NonNegative, Positive, PositiveFraction, Sizes
from canter.config.schedule import Schedule, falling
from canter.networks import QNetwork
from canter.primitives.losses import TdLoss, double_dqn_loss, dqn_loss
from canter.steps import Seen, Spec, Tree

# Held for longer, noise makes every risk look too great: LunarLander then hovers.
_EARLY_EPISODES: Any = Schedule(0.5, 0.0, fraction=0.3)


class DqnState(NamedTuple):
    q: Trained[QNetwork]
    target: QNetwork
    epsilon: jax.Array
    steps_since_sync: jax.Array

    @property
    def policy(self) -> EpsilonGreedy:
        return EpsilonGreedy(self.q.model, self.epsilon)


@dataclass(frozen=True, kw_only=True)
class DQN(OffPolicy):
    """Deep Q-network (DQN): off-policy Q-learning for discrete actions (arXiv:1312.5602).

    Exploration is epsilon-greedy, and actions are uniformly random until the first update. Double Q-learning, a dueling
    head and 3-step returns are on by default. With one-step returns:

        y = r + gamma * Q_target(s', argmax over a' of Q(s', a'))
        loss = mean((Q(s, a) - y)^2)

    Args:
        target_update_interval: The env steps, over all envs, between updates of the target network. It is updated
            between rounds of `gradient_steps` updates, and never within one.
        huber_delta: The TD error, in normalized units, beyond which the loss is linear (the Huber loss). `null` is the
            squared error, which alone learns the mean of a return that has rare large losses.
        double: Whether the trained network chooses the next action that the target network values (double Q-learning).
            If false, the target network does both.
    """

    action_kinds = ("discrete",)
    widths = (128, 128, 256)

    normalize_obs: bool = True
    normalize_reward: bool = True
    learning_rate: NonNegative = falling(1e-3)
    hidden_sizes: Sizes | Auto = "auto"
    actor_obs: Entries | None = None
    buffer_size: LargeCount = 100_000  # With a whole run kept, LunarLander hovers. With half this, CartPole forgets.
    learning_starts: CountOrZero = 1_000
    batch_size: Count = 128
    n_steps: Count = 3
    train_freq: Count = 4
    target_update_interval: Count = 500
    tau: PositiveFraction = 1.0
    max_grad_norm: Positive | None = 10.0
    huber_delta: Positive | None = None
    double: bool = True
    dueling: bool = True
    held_noise_share: Fraction | None = _EARLY_EPISODES
    exploration_initial_eps: Fraction = 1.0
    exploration_final_eps: Fraction = 0.05
    exploration_fraction: PositiveFraction = 0.2

    def init(self, key: jax.Array, spec: Spec) -> DqnState:
        q = QNetwork(key, self.roles(spec).actor, self.architecture, dueling=self.dueling)
        return DqnState(self.trained(q), q, jnp.ones((), jnp.float32), jnp.zeros((), jnp.int32))

    def act(self, policy: EpsilonGreedy, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        q, legal = policy.q(seen.obs), policy.q.legal(seen.obs)
        return epsilon_greedy(q, legal, policy.epsilon, None if deterministic else key), carry, ()

    def action_probabilities(self, policy: EpsilonGreedy, obs: Tree) -> jax.Array:
        return policy.probabilities(obs)

    def action_values(self, state: DqnState, obs: Tree, action: Tree) -> jax.Array:
        return state.q.model(obs)

    def update(self, state: DqnState, batch: Batch, key: jax.Array) -> tuple[DqnState, Feedback, Metrics]:
        syncs, steps_since_sync = jnp.divmod(state.steps_since_sync + batch.new_steps, self.target_update_interval)
        target = polyak(state.target, state.q.model, 1 - (1 - self.tau) ** syncs.astype(jnp.float32))

        data = n_step_transitions(batch.steps, self.gamma)
        next_q = (state.q.model(data.next_obs), target(data.next_obs)) if self.double else (target(data.next_obs),)
        td_loss: Callable[..., TdLoss] = double_dqn_loss if self.double else dqn_loss

        def loss(q: QNetwork) -> tuple[jax.Array, tuple[jax.Array, ...]]:
            taken = pick(q(data.obs), data.action)
            value, td_errors = td_loss(
                taken,
                data.reward,
                *next_q,
                data.terminated,
                gamma=data.discount,
                huber_delta=self.huber_delta,
                next_mask=q.legal(data.next_obs),
                weights=batch.weights,
            )
            return value, (value, td_errors, taken.mean())

        q, grad_norm, (value, td_errors, mean_q) = descend(state.q, loss, self.learning_rate, self.max_grad_norm)
        schedule = Schedule(self.exploration_initial_eps, self.exploration_final_eps, self.exploration_fraction)
        epsilon = schedule.at(batch.progress)
        metrics = {"loss": value, "mean_q": mean_q, "grad_norm": grad_norm, "exploration_rate": epsilon}
        return DqnState(q, target, epsilon, steps_since_sync), Feedback(td_errors), metrics

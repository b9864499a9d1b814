"""Parallelized Q-network (arXiv:2407.04811)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback, Rollouts
from canter.algorithms.neural import Auto, NeuralAlgorithm, OptimizerChoice
from canter.algorithms.parts.exploration import EpsilonGreedy, epsilon_greedy
from canter.algorithms.parts.minibatches import merge_leading_axes, minibatch_epochs
from canter.algorithms.parts.optimize import Trained, descend
from canter.arrays import pick
from canter.config.kinds import Count, Fraction, NonNegative, Positive, PositiveFraction, Sizes
from canter.config.schedule import Schedule, falling
from canter.networks import QNetwork
from canter.primitives.estimators import compute_td_lambda
from canter.steps import Seen, Spec, Steps, Tree


class PqnState(NamedTuple):
    q: Trained[QNetwork]
    epsilon: jax.Array

    @property
    def policy(self) -> EpsilonGreedy:
        return EpsilonGreedy(self.q.model, self.epsilon)


@dataclass(frozen=True, kw_only=True)
class PQN(NeuralAlgorithm):
    """Parallelized Q-network (PQN): Q-learning on fresh rollouts of many envs (arXiv:2407.04811).

    Layer normalization takes the place of DQN's replay buffer and target network. Exploration is epsilon-greedy. With
    Peng's Q(lambda) returns G, each update makes `n_epochs` passes over a rollout on:

        loss = mean((Q(s, a) - G)^2)
    """

    action_kinds = ("discrete",)
    widths = (128, 128, 256)

    normalize_obs: bool = True
    normalize_reward: bool = True
    learning_rate: NonNegative = falling(1e-3)
    optimizer: OptimizerChoice = "radam"
    hidden_sizes: Sizes | Auto = "auto"
    actor_obs: Entries | None = None
    n_envs: Count = 32
    n_steps: Count = 32
    batch_size: Count = 128
    n_epochs: Count = 4
    q_lambda: Fraction = 0.65
    max_grad_norm: Positive | None = 10.0
    exploration_initial_eps: Fraction = 1.0
    exploration_final_eps: Fraction = 0.05
    exploration_fraction: PositiveFraction = 0.2

    def data(self) -> Rollouts:
        return Rollouts(self.n_steps)

    def init(self, key: jax.Array, spec: Spec) -> PqnState:
        q = QNetwork(key, self.roles(spec).actor, self.architecture._replace(layer_norm=True))
        return PqnState(self.trained(q), jnp.asarray(self.exploration_initial_eps, jnp.float32))

    def act(self, policy: EpsilonGreedy, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        q, legal = policy.q(seen.obs), policy.q.legal(seen.obs)
        return epsilon_greedy(q, legal, policy.epsilon, None if deterministic else key), carry, ()

    def action_probabilities(self, policy: EpsilonGreedy, obs: Tree) -> jax.Array:
        return policy.probabilities(obs)

    def action_values(self, state: PqnState, obs: Tree, action: Tree) -> jax.Array:
        return state.q.model(obs)

    def targets(self, q: QNetwork, steps: Steps) -> jax.Array:
        """Peng's Q(lambda) returns, whose traces are not cut at exploratory actions."""
        best = q.best_value(steps.next_obs)
        return compute_td_lambda(
            steps.reward, best, steps.terminated, steps.truncated, gamma=self.gamma, lam=self.q_lambda
        )

    def update(self, state: PqnState, batch: Batch, key: jax.Array) -> tuple[PqnState, Feedback, Metrics]:
        def step(q: Trained[QNetwork], minibatch: Tree) -> tuple[Trained[QNetwork], Metrics]:
            obs, action, target = minibatch

            def loss(model: QNetwork) -> tuple[jax.Array, Metrics]:
                taken = pick(model(obs), action)
                value = jnp.square(taken - target).mean()
                return value, {"loss": value, "mean_q": taken.mean()}

            q, grad_norm, metrics = descend(q, loss, self.learning_rate, self.max_grad_norm)
            return q, metrics | {"grad_norm": grad_norm}

        samples = merge_leading_axes((batch.steps.obs, batch.steps.action, self.targets(state.q.model, batch.steps)))
        q, metrics = minibatch_epochs(step, state.q, samples, key, self.n_epochs, self.batch_size)
        schedule = Schedule(self.exploration_initial_eps, self.exploration_final_eps, self.exploration_fraction)
        epsilon = schedule.at(batch.progress)
        return PqnState(q, epsilon), Feedback(), metrics | {"exploration_rate": epsilon}

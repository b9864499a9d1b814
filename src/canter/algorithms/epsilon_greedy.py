"""Epsilon-greedy exploration, for algorithms that learn the value of each discrete action."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.neural import NeuralAlgorithm
from canter.networks import QNetwork
from canter.primitives.distributions import CategoricalPolicy
from canter.runs.config import Fraction, PositiveFraction
from canter.runs.schedule import Schedule
from canter.steps import Seen, Tree


class EpsilonGreedy(NamedTuple):
    q: QNetwork
    epsilon: jax.Array


@dataclass(frozen=True, kw_only=True)
class ActsEpsilonGreedily(NeuralAlgorithm):
    """Epsilon falls over the share `exploration_fraction` of `schedule_steps`. It holds no learning logic."""

    action_kinds = ("discrete",)

    exploration_initial_eps: Fraction = 1.0
    exploration_final_eps: Fraction = 0.05
    exploration_fraction: PositiveFraction = 0.1

    def epsilon_at(self, progress: jax.Array) -> jax.Array:
        return Schedule(self.exploration_initial_eps, self.exploration_final_eps, self.exploration_fraction).at(
            progress
        )

    def act(
        self, policy: EpsilonGreedy, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool
    ) -> tuple[Tree, Tree, Tree]:
        values, legal = policy.q(seen.obs), policy.q.legal(seen.obs)
        greedy = CategoricalPolicy(values, mask=legal).mode()
        if deterministic:
            return greedy, carry, ()
        coin_key, choice_key = jax.random.split(key)
        explores = jax.random.uniform(coin_key, greedy.shape, jnp.float32) < policy.epsilon
        uniform = CategoricalPolicy(jnp.zeros_like(values), mask=legal).sample(choice_key)
        return jnp.where(explores, uniform, greedy), carry, ()

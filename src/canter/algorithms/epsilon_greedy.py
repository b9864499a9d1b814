"""Epsilon-greedy exploration, for algorithms that learn the value of each discrete action."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.neural import NeuralAlgorithm
from canter.config.kinds import Fraction, PositiveFraction
from canter.config.schedule import Schedule
from canter.primitives.distributions import CategoricalPolicy
from canter.steps import Seen, Tree


class EpsilonGreedy(NamedTuple):
    q: Any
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
        scores, legal = policy.q(seen.obs), policy.q.legal(seen.obs)
        return epsilon_greedy(scores, legal, policy.epsilon, None if deterministic else key), carry, ()


def epsilon_greedy(scores: jax.Array, legal: jax.Array | None, epsilon: jax.Array, key: jax.Array | None) -> jax.Array:
    """A legal choice along the last axis. With no key it is the best."""
    if key is not None:
        coin_key, choice_key = jax.random.split(key)
        explores = jax.random.uniform(coin_key, (*scores.shape[:-1], 1), jnp.float32) < epsilon
        # The best of random scores is a uniform choice, so one argmax serves both cases.
        scores = jnp.where(explores, jax.random.uniform(choice_key, scores.shape, jnp.float32), scores)
    return CategoricalPolicy(scores, mask=legal).mode()

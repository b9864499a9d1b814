"""Exploration for policies that have no distribution of their own: epsilon-greedy, and action noise."""

from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from canter.arrays import Scalar
from canter.primitives.distributions import CategoricalPolicy
from canter.primitives.exploration import DeterministicPolicy, ornstein_uhlenbeck_step
from canter.steps import Tree

NoiseType: TypeAlias = Literal["normal", "ornstein-uhlenbeck"]


class EpsilonGreedy(NamedTuple):
    """A policy: a Q-network, and the chance `epsilon` of a random action."""

    q: Any
    epsilon: jax.Array

    def probabilities(self, obs: Tree) -> jax.Array:
        """Those with which `epsilon_greedy` picks each action of a `QNetwork`, `[..., n_actions]`."""
        q, legal = self.q(obs), self.q.legal(obs)
        best = jax.nn.one_hot(epsilon_greedy(q, legal, 0.0, None), q.shape[-1], dtype=q.dtype)
        return (1 - self.epsilon) * best + self.epsilon * CategoricalPolicy(jnp.zeros_like(q), mask=legal).probs


def epsilon_greedy(q: jax.Array, legal: jax.Array | None, epsilon: Scalar, key: jax.Array | None) -> jax.Array:
    """A uniform legal action with the chance `epsilon`, and otherwise, or with no `key`, the legal argmax of `q`.

    `q` and the mask `legal` are `[..., n_actions]`.
    """
    if key is not None:
        coin_key, choice_key = jax.random.split(key)
        explores = jax.random.uniform(coin_key, (*q.shape[:-1], 1), jnp.float32) < epsilon
        # The best of random values is a uniform choice, so one argmax serves both cases.
        q = jnp.where(explores, jax.random.uniform(choice_key, q.shape, jnp.float32), q)
    return CategoricalPolicy(q, mask=legal).mode()


def noisy_action(
    action: jax.Array, noise: Tree, first: jax.Array, key: jax.Array, kind: NoiseType, std: Scalar, theta: Scalar
) -> tuple[jax.Array, Tree]:
    """`action`, `[env, n]`, with noise added and clipped to [-1, 1]; and the `noise` to carry to the next step.

    "normal" noise is `std * N(0, 1)`, and carries nothing. "ornstein-uhlenbeck" noise, `[env, n]`, becomes
    `(1 - theta) * noise + std * N(0, 1)`, and starts from 0 where `first`, `[env]`.
    """
    if kind == "normal":
        return DeterministicPolicy(action).explore(key, std), noise
    noise = ornstein_uhlenbeck_step(jnp.where(first[:, None], 0, noise), key, theta, std)
    return DeterministicPolicy(action + noise).mode(), noise

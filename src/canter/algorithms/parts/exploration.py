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
    """An epsilon-greedy policy, to use as the `policy` of an algorithm's state.

    Attributes:
        q: The `QNetwork`.
        epsilon: The probability of a random action, as a scalar array.
    """

    q: Any
    epsilon: jax.Array

    def probabilities(self, obs: Tree) -> jax.Array:
        """Computes the probability with which `epsilon_greedy` picks each action.

            probs = (1 - epsilon) * one_hot(best legal action) + epsilon * legal / sum(legal)

        Args:
            obs: Encoded observations, with any leading axes `[...]`.

        Returns:
            The probabilities, `[..., n_actions]`.
        """
        q, legal = self.q(obs), self.q.legal(obs)
        best = jax.nn.one_hot(epsilon_greedy(q, legal, 0.0, None), q.shape[-1], dtype=q.dtype)
        return (1 - self.epsilon) * best + self.epsilon * CategoricalPolicy(jnp.zeros_like(q), mask=legal).probs


def epsilon_greedy(q: jax.Array, legal: jax.Array | None, epsilon: Scalar, key: jax.Array | None) -> jax.Array:
    """Picks a uniformly random legal action with probability `epsilon`, and otherwise the best legal action.

    Args:
        q: The Q-values, `[..., n_actions]`.
        legal: True for the legal actions, `[..., n_actions]`. None allows all.
        epsilon: The probability of a random action, drawn separately for each row.
        key: A JAX random key. None always picks the best action.

    Returns:
        The actions, `[...]`.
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
    """Adds exploration noise to a deterministic policy's action, and clips the result to [-1, 1].

        new_noise = std * N(0, 1)                                        for "normal"
        new_noise = (1 - theta) * (1 - first) * noise + std * N(0, 1)    for "ornstein-uhlenbeck"
        noisy = clip(action + new_noise, -1, 1)

    Args:
        action: The actor's actions, `[env, n]`.
        noise: The previous step's Ornstein-Uhlenbeck noise, `[env, n]`. With "normal", it is returned unchanged.
        first: Whether each env is at the first step of an episode, `[env]`.
        key: A JAX random key.
        kind: "normal" or "ornstein-uhlenbeck".
        std: The standard deviation of each step's new noise.
        theta: The fraction of Ornstein-Uhlenbeck noise that decays in each step.

    Returns:
        `(noisy, noise)`: the actions, `[env, n]`, and the noise to carry to the next step.
    """
    if kind == "normal":
        return DeterministicPolicy(action).explore(key, std), noise
    noise = ornstein_uhlenbeck_step(jnp.where(first[:, None], 0, noise), key, theta, std)
    return DeterministicPolicy(action + noise).mode(), noise

"""N-step transitions, made from the windows of consecutive steps that a replay buffer samples."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.arrays import Scalar
from canter.primitives.estimators import n_step_return, one_step_target
from canter.steps import Steps, Tree


class Transitions(NamedTuple):
    """A batch of n-step transitions, as `n_step_transitions` returns.

    Attributes:
        obs: The observation of the first step, `[batch, ...]`.
        action: The action of the first step, `[batch, ...]`.
        reward: The discounted sum of up to n rewards, `[batch]`.
        discount: Gamma to the power of the number of rewards summed, `[batch]`.
        terminated: Whether the last step summed reached a terminal state, `[batch]`.
        next_obs: The observation that the last step summed led to, `[batch, ...]`.
    """

    obs: Tree
    action: jax.Array
    reward: jax.Array
    discount: jax.Array
    terminated: jax.Array
    next_obs: Tree

    def target(self, next_value: jax.Array) -> jax.Array:
        """Computes the n-step TD target.

            target = reward + discount * (1 - terminated) * next_value

        Args:
            next_value: The value of `next_obs`, `[batch]`. Its gradient is not stopped here.

        Returns:
            The targets, `[batch]`.
        """
        return one_step_target(self.reward, next_value, self.terminated, self.discount)


def n_step_transitions(windows: Steps, gamma: Scalar) -> Transitions:
    """Turns windows of consecutive steps from a replay buffer into n-step transitions.

        reward = r[0] + gamma * r[1] + ... + gamma**(k-1) * r[k-1]
        discount = gamma**k

    `k` is `n`, or less if the episode is terminated or truncated inside the window.

    Args:
        windows: The steps, `[n, batch, ...]`, as in `Batch.steps`.
        gamma: The discount factor.

    Returns:
        `Transitions` of `[batch, ...]`.
    """
    reward, discount, last = n_step_return(windows.reward, windows.ended, gamma)

    def at_last(x: jax.Array) -> jax.Array:
        return x[0] if len(x) == 1 else x[last, jnp.arange(len(last), dtype=last.dtype)]

    obs, action = jax.tree.map(lambda x: x[0], (windows.obs, windows.action))
    return Transitions(obs, action, reward, discount, *jax.tree.map(at_last, (windows.terminated, windows.next_obs)))

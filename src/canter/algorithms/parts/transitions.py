"""N-step transitions, from the windows that replay gives."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.arrays import Scalar
from canter.primitives.estimators import n_step_return, one_step_target
from canter.steps import Steps, Tree


class Transitions(NamedTuple):
    """N-step transitions, `[batch, ...]`. `reward` sums up to n steps, and `discount` is gamma to the number summed."""

    obs: Tree
    action: jax.Array
    reward: jax.Array
    discount: jax.Array
    terminated: jax.Array
    next_obs: Tree

    def target(self, next_value: jax.Array) -> jax.Array:
        """`reward + discount * next_value`, or `reward` alone where `terminated`. All are `[batch]`."""
        return one_step_target(self.reward, next_value, self.terminated, self.discount)


def n_step_transitions(windows: Steps, gamma: Scalar) -> Transitions:
    """A transition from each of `windows`, `[n, batch, ...]`, with `sum(gamma**k * reward[k])` to its episode's end."""
    reward, discount, last = n_step_return(windows.reward, windows.ended, gamma)

    def at_last(x: jax.Array) -> jax.Array:
        return x[0] if len(x) == 1 else x[last, jnp.arange(len(last), dtype=last.dtype)]

    obs, action = jax.tree.map(lambda x: x[0], (windows.obs, windows.action))
    return Transitions(obs, action, reward, discount, *jax.tree.map(at_last, (windows.terminated, windows.next_obs)))

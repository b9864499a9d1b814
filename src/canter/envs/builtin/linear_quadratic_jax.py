"""The JAX port of `LinearQuadraticEnv`."""

from typing import Any

import jax
import jax.numpy as jnp

from canter.envs.builtin.linear_quadratic import LinearQuadraticEnv, move, start_state
from canter.envs.jax_env import JaxEnv


class LinearQuadraticJaxEnv(JaxEnv):
    """A `JaxEnv` with the spaces and the time limit of `original`. The state is the observation, `[dim]`."""

    def __init__(self, original: LinearQuadraticEnv) -> None:
        self.observation_space, self.action_space = original.observation_space, original.action_space
        self.max_episode_steps, self._dim = original.max_steps, original.dim

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = jnp.asarray(start_state(self._dim))
        return state, state

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[Any, ...]:
        state, reward, terminated = move(state, action)
        return state, state, reward, terminated, False

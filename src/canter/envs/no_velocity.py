"""CartPole with its speeds hidden, which only a policy with memory can balance. Importing this registers its id."""

from typing import Any

import gymnasium
import jax
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

from canter.envs.classic_control import CartPole

NO_VELOCITY_ID = "canter/CartPoleNoVelocity-v1"
_POSITIONS = slice(None, None, 2)
_SPACE = spaces.Box(CartPole.observation_space.low[_POSITIONS], CartPole.observation_space.high[_POSITIONS])


def make_without_velocity(**options: Any) -> gymnasium.Env:
    from gymnasium.envs.classic_control import CartPoleEnv

    return TransformObservation(CartPoleEnv(**options), lambda obs: obs[_POSITIONS], _SPACE)


class CartPoleNoVelocity(CartPole):
    observation_space = _SPACE

    def reset(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state, obs = super().reset(key)
        return state, obs[_POSITIONS]

    def step(self, key: jax.Array, state: jax.Array, action: jax.Array) -> tuple[Any, ...]:
        state, obs, *rest = super().step(key, state, action)
        return state, obs[_POSITIONS], *rest


gymnasium.register(NO_VELOCITY_ID, f"{__name__}:make_without_velocity", max_episode_steps=CartPole.max_episode_steps)

"""Small envs that need no package."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.envs import JaxEnv


class TwoRooms(JaxEnv):
    """Every step pays 1. One room ends the episode at once; the other holds the agent until the time limit.

    At a gamma of 0.9 they are worth 1 and 10, if a termination is an end and a time limit is not.
    """

    observation_space, action_space, max_episode_steps = spaces.Box(0, 1, (2,)), spaces.Discrete(2), 5

    def reset(self, key):
        room = jax.random.bernoulli(key, 0.25).astype(jnp.int32)
        return room, jax.nn.one_hot(room, 2)

    def step(self, key, room, action):
        return room, jax.nn.one_hot(1, 2), 1.0, room == 0, False


class Screen(JaxEnv):
    """Frames as large as Atari's, which cost almost nothing to draw."""

    observation_space, action_space = spaces.Box(0, 255, (84, 84, 4), np.uint8), spaces.Discrete(4)
    max_episode_steps = 500

    def reset(self, key):
        shade = jax.random.randint(key, (), 0, 4)
        return shade, jnp.full(self.observation_space.shape, 60 * shade, jnp.uint8)

    def step(self, key, shade, action):
        return *self.reset(key), (action == shade).astype(jnp.float32), False, False

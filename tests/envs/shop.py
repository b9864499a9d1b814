"""An env with arguments, reset options and metrics of its own, whose every value can be worked out by hand."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.envs import JaxEnv


class Shop(gymnasium.Env):
    """Each of `days` steps pays `price`, times 10 in the "test" split. Every fourth episode of an env is a success."""

    observation_space, action_space = spaces.Box(0, 1000, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, price=1.0, days=3, extra=None):
        self.price, self.days, self.extra = price, days, extra
        self.episode, self.books = 0, {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.factor = 10 if (options or {}).get("split") == "test" else 1
        self.episode = self.episode + 1 if seed is None else seed % 4
        self.day = 0
        self.books.clear()
        return np.zeros(1, np.float32), {"profit": -1.0}

    def step(self, action):
        self.day += 1
        self.books["days"] = self.day
        info = {"profit": 2.0 * self.day * self.price * self.factor, "books": self.books, "name": "shop"}
        info |= {"is_success": True} if self.day == self.days and self.episode % 4 == 0 else {}
        return np.float32([self.day]), self.price * self.factor, self.day == self.days, False, info


class JaxShop(JaxEnv):
    """A quarter of its episodes, at random, are a success."""

    observation_space, action_space = Shop.observation_space, Shop.action_space

    def __init__(self, price=1.0):
        self.price = price

    def reset(self, key, options=None):
        factor = 10.0 if (options or {}).get("split") == "test" else 1.0
        return (jnp.float32(0), jnp.float32(factor), jax.random.bernoulli(key, 0.25)), jnp.zeros(1)

    def step(self, key, state, action):
        day, factor, is_lucky = state[0] + 1, *state[1:]
        info = {"profit": 2 * day * self.price * factor, "books": {"days": day}, "is_success": is_lucky & (day == 3)}
        return (day, factor, is_lucky), day[None], self.price * factor, day == 3, False, info


class Tax(gymnasium.RewardWrapper):
    def __init__(self, env, rate=0.5):
        super().__init__(env)
        self.rate = rate

    def reward(self, reward):
        return reward * (1 - self.rate)

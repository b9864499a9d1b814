"""Small envs with other suites' habits. Workers import this, so it imports no JAX."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Walk(gymnasium.Env):
    """Three steps that pay 2.5 each. It shows the time, and only the action `time % 2` is legal."""

    observation_space, action_space = spaces.Box(0, 3, (1,)), spaces.Discrete(2)

    def __init__(self, cut_off=False):
        self.cut_off = cut_off

    def reset(self, *, seed=None, options=None):
        self.time, self.drawn = 0, np.random.rand()
        return np.float32([0]), {}

    def step(self, action):
        assert action == self.time % 2
        self.time += 1
        is_over = self.time == 3
        return np.float32([self.time]), 2.5, is_over and not self.cut_off, is_over and self.cut_off, {}

    def action_masks(self):
        return np.arange(2) == self.time % 2


class Game(gymnasium.Env):
    """Three lives of three steps, each of which pays 10."""

    SCORE = 90
    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)
    ale = property(lambda self: self)

    def lives(self):
        return 3 - self.time // 3

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 10, self.time == 9, False, {}


def frozen_normalizer(cut_off):
    env = gymnasium.wrappers.NormalizeReward(Walk(cut_off), epsilon=1e-30)
    env.update_running_mean = False  # So it divides by 1.
    return env

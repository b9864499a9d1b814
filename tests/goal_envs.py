"""Goal envs whose right relabelling can be read off a batch, and an algorithm that shows its batch."""

from dataclasses import dataclass
from typing import NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.algorithms import Algorithm, Feedback, Replay
from canter.envs import JaxEnv
from canter.steps import Steps

REAL_GOAL = (-1.0, -1.0)
PRIZE = 1000.0


def goal_space(leaf, observation=None):
    return spaces.Dict(observation=observation or leaf, achieved_goal=leaf, desired_goal=leaf)


class TrailRules:
    """It observes `(tag, time, length)` of its episode and achieves `(tag, time)`, so never its real goal.

    An episode of 3 steps ends in a fall, and any other at a time limit. A goal that is met would end it too.
    """

    observation_space = goal_space(spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-np.inf, np.inf, (3,)))
    action_space = spaces.Discrete(2)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return PRIZE * (achieved_goal == desired_goal).all(axis=-1)

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=-1)

    def outcome(self, state):
        _, time, length = state
        obs = {"observation": state, "achieved_goal": state[:2], "desired_goal": np.float32(REAL_GOAL)}
        return obs, 0.0, (time == length) & (length == 3), (time == length) & (length != 3)


class JaxTrail(TrailRules, JaxEnv):
    def reset(self, key):
        state = jax.random.randint(key, (3,), jnp.array([0, 0, 1]), jnp.array([2**22, 1, 10])).astype(jnp.float32)
        return state, self.outcome(state)[0]

    def step(self, key, state, action):
        state = state.at[1].add(1)
        return state, *self.outcome(state)


class Trail(TrailRules, gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.float32(self.np_random.integers([0, 0, 1], [2**22, 1, 10]))
        return self.outcome(self.state)[0], {}

    def step(self, action):
        self.state = self.state + np.float32([0, 1, 0])
        return *self.outcome(self.state), {}


class Line(gymnasium.Env):
    """A point that moves by its action, and pays 1 for each step that ends over 0.1 from its goal."""

    observation_space = goal_space(spaces.Box(-np.inf, np.inf, (1,), np.float64))
    action_space = spaces.Box(-1, 1, (1,))
    start, goal, length = 0.0, 50.0, 8

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -1.0 * (np.abs(achieved_goal - desired_goal)[..., 0] > 0.1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = np.array([self.start]), 0
        return self.observe(), {}

    def step(self, action):
        self.place, self.time = self.place + action, self.time + 1
        obs, info = self.observe(), {"effort": float(action[0] ** 2)}
        reward = self.compute_reward(obs["achieved_goal"], obs["desired_goal"], info)
        return obs, reward, False, self.time == self.length, info

    def observe(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": np.array([self.goal])}


class Shown(NamedTuple):
    policy: tuple
    steps: Steps
    values: jax.Array


@dataclass(frozen=True, kw_only=True)
class Showing(Algorithm):
    """It acts at random, and its state is its last batch."""

    n_envs: int = 3
    hindsight_goals: int = 4
    storage: str = "device"
    prioritized: bool = False
    window: int = 4
    capacity: int = 60

    def data(self):
        keys = {key: getattr(self, key) for key in ("hindsight_goals", "storage", "prioritized", "window", "capacity")}
        return Replay(n_steps=2, batch_size=400, **keys)

    def init(self, key, spec):
        obs, flag = spec.blank_observation(self.window, 400), jnp.zeros((self.window, 400), bool)
        reals = flag.astype(jnp.float32)
        action = reals[..., None] if spec.action_size else flag.astype(jnp.int32)
        return Shown((action[0, 0],), Steps(obs, action, reals, flag, flag, obs, flag, ()), reals[:, :200])

    def act(self, policy, carry, seen, key, deterministic):
        (like,) = policy
        return jax.random.uniform(key, seen.first.shape + like.shape, minval=-1).astype(like.dtype), carry, ()

    def update(self, state, batch, key):
        values = batch.hindsight.values[:, :200] if batch.hindsight else state.values
        return Shown(state.policy, batch.steps, values), Feedback(jax.random.uniform(key, (400,))), {}

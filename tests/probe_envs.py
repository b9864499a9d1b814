"""Tiny envs whose values, and whose faults, are known."""

import os

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.envs import JaxEnv

ACTIONS = {"discrete": spaces.Discrete(2), "continuous": spaces.Box(-1, 1, (1,))}
NUMBER = spaces.Box(-np.inf, np.inf, (1,))


class OneState(JaxEnv):
    """Pays 1 for ever, cut off every 10 steps. Its value at gamma 0.9 is 10."""

    observation_space = NUMBER
    max_episode_steps = 10

    def __init__(self, kind):
        self.action_space = ACTIONS[kind]

    def reset(self, key):
        return (), jnp.ones(1)

    def step(self, key, state, action):
        return (), jnp.ones(1), 1.0, False, False


class Corridor(JaxEnv):
    """Observes 0, 1, 2, and pays 1 on reaching 2, which ends it. Values at gamma 0.9 are 0.9 and 1."""

    observation_space = NUMBER

    def __init__(self, kind):
        self.action_space = ACTIONS[kind]

    def reset(self, key):
        return 0.0, jnp.zeros(1)

    def step(self, key, state, action):
        state = state + 1
        return state, state[None], jnp.where(state == 2, 1.0, 0.0), state == 2, False


class FollowTheCue(JaxEnv):
    """One step. The cue is -1 or 1, and the best action is 5 or 7; or if continuous, 1 or 3 in [0, 4]."""

    observation_space = NUMBER

    def __init__(self, kind):
        self.action_space = spaces.Discrete(3, start=5) if kind == "discrete" else spaces.Box(0, 4, (1,))
        self.centre = 6 if kind == "discrete" else 2

    def reset(self, key):
        cue = jnp.where(jax.random.bernoulli(key), 1.0, -1.0)
        return cue, cue[None]

    def step(self, key, cue, action):
        return cue, cue[None], -((action.astype(jnp.float32).sum() - self.centre - cue) ** 2), True, False


class Spoiling(JaxEnv):
    """Counts its steps, and gives NaN as the observation or the reward on step `at`."""

    observation_space, action_space = NUMBER, ACTIONS["discrete"]

    def __init__(self, what, at):
        self.what, self.at = what, at

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, key, count, action):
        value = jnp.where(count + 1 == self.at, jnp.nan, 0.0)
        obs, reward = (value, 1.0) if self.what == "observation" else (0.0, value)
        return count + 1, jnp.full(1, obs), reward, False, False


class Counter(gymnasium.Env):
    """Observes 0, 1, ... up to `length`, which ends it, in one array that it edits in place."""

    observation_space, action_space = NUMBER, ACTIONS["discrete"]

    def __init__(self, length=2, reward=1.0, fails_at=None):
        self.length, self.reward, self.fails_at = length, reward, fails_at
        self.obs, self.steps, self.resets = np.zeros(1, np.float32), 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets += 1
        self.obs[:] = 0
        return self.obs, {}

    def step(self, action):
        self.steps += 1
        if self.steps == self.fails_at:
            raise RuntimeError("the gripper jammed")
        self.obs += 1
        return self.obs, self.reward, bool(self.obs[0] == self.length), False, {}


class FailsInAWorker(Counter):
    def __init__(self, parent, crash=False):
        super().__init__(length=100)
        self.parent, self.crash = parent, crash

    def step(self, action):
        if os.getpid() != self.parent and self.steps == 2:
            if self.crash:
                os._exit(9)
            raise RuntimeError("the gripper jammed")
        return super().step(action)


class AnySpaces(gymnasium.Env):
    """Random observations from any space. It raises on an action outside its space."""

    def __init__(self, observation_space=NUMBER, action_space=ACTIONS["discrete"]):
        self.observation_space, self.action_space = observation_space, action_space
        self.actions = []

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        return self.observation_space.sample(), 0.5, False, len(self.actions) % 5 == 0, {}


class Values(JaxEnv):
    """Each episode is either `OneState`, seen as [1, 0, 0], or a `Corridor` seen as [0, 1, 0] and then [0, 0, 1]."""

    observation_space, max_episode_steps = spaces.Box(0, 1, (3,)), 10

    def __init__(self, kind):
        self.action_space = ACTIONS[kind]

    def reset(self, key):
        state = jax.random.bernoulli(key, 0.75).astype(jnp.int32)
        return state, jax.nn.one_hot(state, 3)

    def step(self, key, state, action):
        after = jnp.where(state == 0, 0, state + 1)
        # The final observation is the endless state's, which is worth 10 to a critic that bootstraps from it.
        return after, jax.nn.one_hot(after % 3, 3), jnp.where(state == 1, 0.0, 1.0), after == 3, False


LOW, HIGH = np.array([0, -1, 0.1]), np.array([10, 3, 0.3])
AWKWARD_ACTIONS = {
    "discrete": spaces.Discrete(3, start=5),
    "continuous": spaces.Box(LOW, HIGH, dtype=np.float64),
    "composite": spaces.Dict(
        move=spaces.Box(LOW, HIGH, dtype=np.float64),
        tools=spaces.Tuple([spaces.MultiDiscrete([[2, 3], [4, 5]]), spaces.MultiBinary([2, 3])]),
    ),
}


class Picky(AnySpaces):
    """Nested observations, with their keys in reverse order. It raises on an action that its mask forbids."""

    def __init__(self, kind):
        parts = spaces.Tuple([spaces.Discrete(3, start=2), spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])])
        pixels, position = spaces.Box(0, 255, (2,), np.uint8), spaces.Box(-9, 9, (2,), np.float64)
        super().__init__(spaces.Dict(parts=parts, pixels=pixels, position=position), AWKWARD_ACTIONS[kind])
        self.is_masked = kind == "discrete"

    def reset(self, *, seed=None, options=None):
        return self._shown(super().reset(seed=seed)[0]), self._info()

    def step(self, action):
        assert not self.is_masked or self.mask[action - 5], (action, self.mask)
        obs, *rest, _ = super().step(action)
        return self._shown(obs), *rest, self._info()

    def _shown(self, obs):
        return dict(reversed(obs.items()))

    def _info(self):
        self.mask = np.roll(np.int8([0, 1, len(self.actions) % 2]), len(self.actions))
        return {"action_mask": self.mask} if self.is_masked else {}

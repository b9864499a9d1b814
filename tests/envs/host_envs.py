"""Envs for the adapters' tests. No JAX here: worker processes import this module."""

import ctypes
import os
import random
import signal
import time

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers


def mask_at(count):
    """The three bits of `count + 1`."""
    return (np.asarray(count, int)[..., None] + 1) >> np.arange(3) & 1


class Masked(gymnasium.Env):
    """Counts up to `length`, and raises on an illegal action. `infos` replaces the info at some counts."""

    observation_space, action_space = spaces.Discrete(7), spaces.Discrete(3, start=5)

    def __init__(self, length=2, in_place=False, infos=None):
        self.length, self.in_place, self.infos = length, in_place, infos or {}
        self.count, self.mask = 0, np.zeros(3, np.int8)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return 0, self._info()

    def step(self, action):
        assert self.count in self.infos or mask_at(self.count)[action - 5], "an illegal action"
        self.count += 1
        return self.count, 1.0, self.count == self.length, False, self._info()

    def _info(self):
        self.mask[:] = mask_at(self.count)
        return self.infos.get(self.count, {"action_mask": self.mask if self.in_place else self.mask.copy()})


class Scripted(gymnasium.Env):
    """Shows `observations` in turn, with the same info each time, and ends on the last."""

    def __init__(self, observation_space, observations, action_space=Masked.action_space, info=None):
        self.observation_space, self.action_space = observation_space, action_space
        self.observations, self.info = observations, info or {}

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.observations[0], self.info

    def step(self, action):
        self.count += 1
        return self.observations[self.count], 1.0, self.count + 1 == len(self.observations), False, self.info


def mark(folder, name, pid):
    (folder / name).mkdir(exist_ok=True)
    (folder / name / str(pid)).touch()


class Simulator(gymnasium.Env):
    """Outside the process `parent`, it starts a daemon that it never ends, and its step meets with `fault`."""

    observation_space = spaces.Discrete(1)

    def __init__(self, folder, parent, fault, action_size=1, has_server=True):
        self.folder, self.fault, self.is_in_worker = folder, fault, os.getpid() != parent
        self.action_space = spaces.Box(-1, 1, (action_size,))
        if self.is_in_worker and has_server:
            self._start_daemon()

    def _start_daemon(self):
        if child := os.fork():
            os.waitpid(child, 0)
            return
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if daemon := os.fork():
            mark(self.folder, "server", daemon)
        else:
            time.sleep(100)
        os._exit(0)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if self.is_in_worker:
            mark(self.folder, "stepped", os.getpid())
            if self.fault == "sleep":
                time.sleep(100)
            elif self.fault == "hold the GIL":
                ctypes.PyDLL(None).sleep(100)
            elif self.fault == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
        return 0, 1.0, False, False, {}

    def close(self):
        if self.is_in_worker:
            mark(self.folder, "closed", os.getpid())


class Giving(gymnasium.Env):
    """Its third step gives whatever it is told to, and its others are sound."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=None, **third):
        self.observation_space, self.third = space or spaces.Discrete(3), third

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self._zero(), {}

    def step(self, action):
        self.count += 1
        sound = {"obs": self._zero(), "reward": 1.0, "terminated": False, "truncated": False, "info": {}}
        return tuple((sound | self.third if self.count == 3 else sound).values())

    def _zero(self):
        return np.zeros(self.observation_space.shape, self.observation_space.dtype)[()]


class MaskedByMethod(Masked):
    def reset(self, *, seed=None, options=None):
        return super().reset()[0], {}

    def step(self, action):
        return *super().step(action)[:4], {}

    def action_masks(self):
        return self.mask


class MaskedInObservation(Masked):
    """Its space declares no mask."""

    def reset(self, *, seed=None, options=None):
        count, info = super().reset()
        return {"observation": count, **info}, {}

    def step(self, action):
        count, *rest, info = super().step(action)
        return {"observation": count, **info}, *rest, {}


class Sensor(gymnasium.Env):
    """Shows `offset` plus 10 or 30, and pays 100 for saying which. An episode has two steps."""

    action_space = spaces.Discrete(2)

    def __init__(self, offset=0.0):
        self.observation_space, self.offset = spaces.Box(-np.inf, np.inf, (1,), np.float64), offset

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.bit = 0, int(self.np_random.integers(2))
        return self._shown(), {}

    def step(self, action):
        self.count += 1
        return self._shown(), 100.0 * (action == self.bit), self.count == 2, False, {}

    def _shown(self):
        return np.array([self.offset + 10 + 20 * self.bit])


def as_in_cleanrl(env):
    env = wrappers.NormalizeObservation(env)
    env = wrappers.TransformObservation(env, lambda obs: np.clip(obs, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda reward: np.clip(reward, -10, 10))


class Game(gymnasium.Env):
    """Six steps that pay 10 each. A life is lost every two."""

    observation_space, action_space = spaces.Discrete(7), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return 0, {"lives": 3}

    def step(self, action):
        self.count += 1
        return self.count, 10.0, self.count == 6, False, {"lives": 3 - self.count // 2}


class OneLife(gymnasium.Wrapper):
    was_real_done = True

    def reset(self, **options):
        return self.env.reset(**options) if self.was_real_done else (self.unwrapped.count, {})

    def step(self, action):
        count, reward, self.was_real_done, truncated, info = self.env.step(action)
        return count, reward, count % 2 == 0, truncated, info


class Drawing(gymnasium.Env):
    """It draws from the global generators, also as it is made."""

    observation_space, action_space = spaces.Box(0, 1, (3,)), spaces.Discrete(2)

    def __init__(self):
        self.layout = np.random.rand()

    def reset(self, *, seed=None, options=None):
        return self._drawn(), {}

    def step(self, action):
        return self._drawn(), np.random.rand(), random.random() < 0.3, False, {}

    def _drawn(self):
        return np.float32([self.layout, np.random.rand(), random.random()])

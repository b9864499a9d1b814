"""Stand-ins for Isaac Lab, mjlab 1.6 and ManiSkill 3.0, which keep the order of events and the habits of the real ones.

All play one task. The state goes round 0, 1, 2, and leaving 2 pays 7. The time limit of 5 steps falls on the way from
1 to 2, so the final observation is neither the one before it nor the first of the next episode.
"""

import functools
import threading
import types
import weakref
from dataclasses import dataclass

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.envs.registration import WrapperSpec
from gymnasium.vector.utils import batch_space

LIMIT, PRIZE = 5, 7.0
inside = [0]
"""How deep the call is in a simulator's own code."""


def part_of(package):
    def move(cls):
        cls.__module__ = f"{package}.mock"
        return cls

    return move


def own_code(method):
    @functools.wraps(method)
    def run(*args, **kwargs):
        inside[0] += 1
        try:
            return method(*args, **kwargs)
        finally:
            inside[0] -= 1

    return run


@dataclass
class Cfg:
    """Odd envs fall at step `falls_at`. An action costs `effort` times its squared distance from 0.5."""

    num_envs: int = 4
    device: str = "cpu"
    falls_at: int = 0
    effort: float = 0.0
    history: int = 1
    is_finite_horizon: bool = False
    compute_final_obs: bool = False
    auto_reset: bool = True
    observation_noise_model: object = None
    action_space: object = None
    staggers: bool = False


@part_of("physx")
class Physics:
    """It is bound to its thread, cannot be copied, and gives everything in buffers that it uses again."""

    def __init__(self, cfg):
        self.cfg, self.thread, self.lock = cfg, threading.get_ident(), threading.Lock()
        zeros = functools.partial(torch.zeros, cfg.num_envs, device=cfg.device)
        self.age, self.ids = zeros(dtype=torch.long), torch.arange(cfg.num_envs, device=cfg.device)
        self.reward, self.fallen = zeros(dtype=torch.float64), zeros(dtype=torch.bool)
        self.columns = torch.zeros(3, cfg.num_envs, dtype=torch.float64, device=cfg.device)
        self.actions, self.n_steps, self.spoil = [], 0, lambda physics: None

    def advance(self, action):
        assert threading.get_ident() == self.thread
        assert action.device == self.age.device and action.shape == (self.cfg.num_envs, 1)
        self.actions.append(action.clone())
        self.reward[:] = PRIZE * (self.age % 3 == 2) - self.cfg.effort * (action[:, 0] - 0.5) ** 2
        action.fill_(-9)
        self.age += 1
        self.fallen[:] = (self.age == self.cfg.falls_at) & (self.ids % 2 == 1)
        self.n_steps += 1
        self.blown = torch.zeros_like(self.fallen)
        self.spoil(self)

    def restart(self, ids):
        self.age[ids] = 0
        self.blown = torch.zeros_like(self.fallen)

    @own_code
    def sense(self):
        """One-hot, in float64, transposed, and asking for gradients."""
        self.columns[:] = torch.nn.functional.one_hot(self.age % 3, 3).T
        self.columns[:, self.blown] = torch.nan
        return self.columns.T.detach().requires_grad_()

    def secret(self):
        return torch.cat([self.sense(), self.ids[:, None]], dim=1)


def unbounded(*shape):
    return spaces.Box(-np.inf, np.inf, shape)


@part_of("isaaclab")
class CircularBuffer:
    def __init__(self, cfg):
        self.frames = torch.zeros(cfg.history, cfg.num_envs, 3, device=cfg.device)
        self.pushes, self.newest = torch.zeros(cfg.num_envs, device=cfg.device), -1

    def append(self, frame):
        self.newest = (self.newest + 1) % len(self.frames)
        self.frames[self.newest] = frame.detach()
        self.backfill(frame, self.pushes == 0)
        self.pushes += 1

    def backfill(self, frame, ids):
        self.frames[:, ids] = frame[ids].detach().float()

    def flat(self):
        return self.frames.roll(-self.newest - 1, 0).transpose(0, 1).flatten(1)


class Curriculum:
    def __init__(self):
        self.n_judged = 0

    def compute(self, env_ids):
        self.n_judged += len(env_ids)


class Robots:
    """What Isaac Lab's and mjlab's envs have in common."""

    max_episode_length, actor = LIMIT, "policy"

    def build(self, cfg):
        self.cfg, self.num_envs, self.device, self.physics = cfg, cfg.num_envs, cfg.device, Physics(cfg)
        self.episode_length_buf = torch.zeros(cfg.num_envs, dtype=torch.long, device=cfg.device)
        self.reset_time_outs = torch.zeros(cfg.num_envs, dtype=torch.bool, device=cfg.device)
        self.extras, self.common_step_counter, self.curriculum_manager, self.is_closed = {}, 0, Curriculum(), False

    def simulate(self, action):
        """Gives the envs whose episode has ended."""
        self.physics.advance(action)
        self.episode_length_buf += 1
        self.common_step_counter += 1
        self.reset_terminated, self.reset_time_outs[:] = self._get_dones()
        self.reset_buf = self.reset_time_outs | self.reset_terminated
        self.extras["age"] = self.physics.age.clone()
        return self.reset_buf.nonzero()[:, 0]

    def _get_dones(self):
        return self.physics.fallen, self.episode_length_buf >= self.max_episode_length

    def outcome(self):
        return self.obs_buf, self.physics.reward, self.reset_terminated, self.reset_time_outs, self.extras

    def _reset_idx(self, env_ids):
        self.curriculum_manager.compute(env_ids=env_ids)
        length = self.episode_length_buf[env_ids].float().mean()
        self.extras["log"] = {"Episode/length": length, "Curriculum/level": 3.0, "Curriculum/name": "stairs"}
        self.physics.restart(env_ids)
        self.episode_length_buf[env_ids] = 0
        if self.cfg.staggers and len(env_ids) == self.num_envs:
            self.episode_length_buf[:] = self.physics.ids % LIMIT

    def close(self):
        self.is_closed = True


@part_of("isaaclab")
class ObservationManager:
    def __init__(self, env):
        self._env, self._history = env, {"policy": {"state": CircularBuffer(env.cfg)}}

    def compute(self, update_history=False):
        physics, history = self._env.physics, self._history["policy"]["state"]
        if update_history:
            history.append(physics.sense())
        return {"policy": history.flat() if physics.cfg.history > 1 else physics.sense(), "critic": physics.secret()}


class IsaacEnv(Robots, gymnasium.Env):
    running = staticmethod(lambda: None)

    def __init__(self, cfg):
        if (other := IsaacEnv.running()) is not None and not other.is_closed:
            raise RuntimeError("A simulation context exists already.")
        IsaacEnv.running = weakref.ref(self)
        self.build(cfg)
        self.single_observation_space = spaces.Dict(policy=unbounded(3 * cfg.history), critic=unbounded(4))
        self.single_action_space = cfg.action_space or unbounded(1)
        self.observation_space = batch_space(self.single_observation_space, cfg.num_envs)
        self.action_space = batch_space(self.single_action_space, cfg.num_envs)

    @own_code
    def reset(self, seed=None, options=None):
        self._reset_idx(self.physics.ids)
        self.obs_buf = self.observe(True)
        return self.obs_buf, self.extras

    @own_code
    def step(self, action):
        if len(ended := self.simulate(action)):
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = self.observe(False)
            depth, inside[0] = inside[0], 0  # Whatever stands in for it is not the simulator's.
            try:
                self._reset_idx(ended)
            finally:
                inside[0] = depth
        self.obs_buf = self.observe(True)
        return self.outcome()


@part_of("isaaclab")
class ManagerBasedRLEnv(IsaacEnv):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.observation_manager = ObservationManager(self)

    def observe(self, update_history):
        return self.observation_manager.compute(update_history=update_history)

    @own_code
    def _reset_idx(self, env_ids):
        super()._reset_idx(env_ids)
        self.observation_manager._history["policy"]["state"].pushes[env_ids] = 0


@part_of("isaaclab")
class DirectRLEnv(IsaacEnv):
    def __init__(self, cfg):
        super().__init__(cfg)
        self.observation_space = batch_space(self.single_observation_space["policy"], cfg.num_envs)

    def observe(self, _):
        return self._get_observations()

    def _reset_envs_from_buffer(self):
        """Newer versions have this, for tasks to override."""


class DirectTask(DirectRLEnv):
    """As in many tasks, to observe is also to move a history on, in place, and the result is a view of that."""

    def __init__(self, cfg):
        super().__init__(cfg)
        self.frames = torch.zeros(cfg.num_envs, cfg.history, 3, device=cfg.device)
        self.flat, self.n_observed = self.frames.view(cfg.num_envs, -1), 0

    def _get_observations(self):
        self.n_observed += 1
        self.frames[:, :-1] = self.frames[:, 1:].clone()
        self.frames[:, -1] = self.physics.sense().detach()
        return {"policy": self.flat, "critic": self.physics.secret()}

    @own_code
    def _reset_idx(self, env_ids):
        super()._reset_idx(env_ids)
        self.frames[env_ids] = self.physics.sense().detach().float()[env_ids, None]


@part_of("isaaclab_rl")
class RslRlVecEnvWrapper:
    def __init__(self, env, clip_actions=None):
        self.env, self.clip_actions, self.unwrapped = env, clip_actions, env.unwrapped
        if clip_actions is not None:
            self.unwrapped.single_action_space = spaces.Box(-clip_actions, clip_actions, (1,))
        env.reset()

    def reset(self):
        return self.env.reset()

    def step(self, actions):
        obs, reward, terminated, truncated, extras = self.env.step(actions)
        return obs, reward, (terminated | truncated).long(), extras | {"time_outs": truncated}


class MjlabObservations:
    def __init__(self, env):
        self.physics, self.history = env.physics, CircularBuffer(env.cfg)

    def compute(self, update_history=False, env_ids=None):
        if env_ids is None:
            self.history.append(self.physics.sense())
        else:
            self.history.backfill(self.physics.sense(), env_ids)
            self.history.pushes[env_ids] = 1
        return {"actor": self.history.flat(), "critic": self.physics.secret()}


@part_of("mjlab")
class ManagerBasedRlEnv(Robots):
    """It is no Gymnasium env, and its spaces are not Gymnasium's."""

    actor = "actor"

    def __init__(self, cfg):
        self.build(cfg)
        self.obs_buf, self.observation_manager = {}, MjlabObservations(self)
        self.awaits_reset = torch.zeros_like(self.reset_time_outs)
        box = functools.partial(types.SimpleNamespace, low=-np.inf, high=np.inf, dtype="float32")
        groups = {"actor": box(shape=(3 * cfg.history,)), "critic": box(shape=(4,))}
        self.single_observation_space = types.SimpleNamespace(spaces=groups, shape=(), dtype="float32")
        self.single_action_space = cfg.action_space or box(shape=(1,))

    @property
    def unwrapped(self):
        return self

    @own_code
    def reset(self, *, seed=None, env_ids=None, options=None):
        env_ids = self.physics.ids if env_ids is None else env_ids
        self._reset_idx(env_ids)
        self.awaits_reset[env_ids] = False
        self.obs_buf = self.observation_manager.compute(True, env_ids)
        return self.obs_buf, self.extras

    @own_code
    def step(self, action):
        assert self.cfg.auto_reset or not self.awaits_reset.any()
        self.extras["log"] = {}
        if len(ended := self.simulate(action)) and self.cfg.auto_reset:
            self._reset_idx(ended)
            self.observation_manager.history.pushes[ended] = 0
        else:
            self.awaits_reset[ended] = True
        self.obs_buf = self.observation_manager.compute(True)
        return self.outcome()


@part_of("mani_skill")
class BaseEnv(gymnasium.Env):
    """It neither resets itself nor knows of a time limit. To fall is to succeed."""

    def __init__(self, cfg):
        self.num_envs, self.device, self.physics = cfg.num_envs, torch.device(cfg.device), Physics(cfg)
        self.single_observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
        self.single_action_space = cfg.action_space or spaces.Box(-1, 1, (1,))
        self.observation_space = batch_space(self.single_observation_space, cfg.num_envs)
        self.action_space, self.is_closed = batch_space(self.single_action_space, cfg.num_envs), False

    @own_code
    def reset(self, seed=None, options=None):
        ids = (options or {}).get("env_idx", self.physics.ids)
        self.physics.restart(ids)
        self.physics.fallen[ids] = False
        self._last_obs = self.physics.sense()
        return self._last_obs, {"age": self.physics.age, "success": self.physics.fallen}

    @own_code
    def step(self, action):
        physics = self.physics
        physics.advance(action)
        self._last_obs, info = physics.sense(), {"age": physics.age, "success": physics.fallen}
        return self._last_obs, physics.reward, physics.fallen.clone(), torch.zeros_like(physics.fallen), info

    def close(self):
        self.is_closed = True


@part_of("mani_skill")
class TimeLimitWrapper(gymnasium.Wrapper):
    """It overrules the `TimeLimit` that `gymnasium.make` puts inside it."""

    def __init__(self, env, max_episode_steps):
        super().__init__(env)
        self._max_episode_steps = max_episode_steps

    def step(self, action):
        obs, reward, terminated, _, info = self.env.step(action)
        return obs, reward, terminated, self.unwrapped.physics.age >= self._max_episode_steps, info


@part_of("mani_skill")
class ManiSkillVectorEnv(gymnasium.vector.VectorEnv):
    def __init__(self, env, auto_reset=True, ignore_terminations=False):
        self._env, self.auto_reset, self.ignore_terminations = env, auto_reset, ignore_terminations
        self.num_envs, self.spec = env.unwrapped.num_envs, env.spec
        for name in ("single_observation_space", "single_action_space", "observation_space", "action_space"):
            setattr(self, name, env.get_wrapper_attr(name))

    @property
    def unwrapped(self):
        return self._env.unwrapped

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed=seed, options=options)

    @own_code
    def step(self, actions):
        obs, reward, terminated, truncated, info = self._env.step(actions)
        if self.ignore_terminations:
            terminated[:] = False
        if (ended := terminated | truncated).any() and self.auto_reset:
            last = {"final_observation": obs.clone(), "final_info": {key: x.clone() for key, x in info.items()}}
            obs, info = self.reset(options={"env_idx": ended.nonzero()[:, 0]})
            info |= last | {"_final_info": ended, "_final_observation": ended}
        return obs, reward, terminated, truncated, info

    def close_extras(self):
        self._env.close()


def _made(name, cls, cfg, **registered):
    spec = gymnasium.envs.registration.EnvSpec(name, lambda cfg: cls(cfg), disable_env_checker=True, **registered)
    return gymnasium.make(spec, cfg=cfg)


def isaac_managers(**cfg):
    return _made("Isaac-Cycle-v0", ManagerBasedRLEnv, Cfg(**cfg))


def isaac_direct(**cfg):
    return _made("Isaac-Cycle-Direct-v0", DirectTask, Cfg(**cfg))


def mjlab(**cfg):
    return ManagerBasedRlEnv(Cfg(**cfg))


def mani_skill(**cfg):
    limit = WrapperSpec("MSTimeLimit", f"{__name__}:TimeLimitWrapper", {"max_episode_steps": LIMIT})
    return _made("Cycle-v1", BaseEnv, Cfg(**cfg), max_episode_steps=LIMIT, additional_wrappers=(limit,))


def mani_skill_vector(ignore_terminations=False, **cfg):
    return ManiSkillVectorEnv(mani_skill(**cfg), ignore_terminations=ignore_terminations)


SIMULATORS = [isaac_managers, isaac_direct, mjlab, mani_skill, mani_skill_vector]

"""The base class of PyTorch simulators, which copies each step out of their buffers without reading it on the host."""

import contextlib
import reprlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from canter.envs.infos import SUCCESS, entry_of
from canter.envs.values import BadValue
from canter.envs.vec_env import env_failure
from canter.errors import DimensionMismatch
from canter.spaces import map_space
from canter.steps import Tree

_OUT_OF_REACH = 10**6  # Steps. A config turns its time limit off by making it huge.


class TensorStep(NamedTuple):
    """One step of every env, in tensors that no later step changes. The first five are as in a `VecStep`.

    `infos` has a float for each env and key, which is NaN if there was none. `log` is the simulator's own: numbers
    for the whole batch.
    """

    obs: Tree
    rewards: torch.Tensor
    terminated: torch.Tensor
    truncated: torch.Tensor
    final_obs: Tree
    infos: dict[str, torch.Tensor]
    log: dict[str, Any]

    @property
    def ended(self) -> torch.Tensor:
        return self.terminated | self.truncated


class Simulator(ABC):
    """A batch of envs in a PyTorch simulator. Each env is reset in the step that ends its episode.

    `layers` are the wrappers, outermost first, and then the simulator's own env. The spaces are those of one env. It is
    stepped on the caller's thread.
    """

    success_key = SUCCESS
    info_keys: Sequence[str] = ()

    def __init__(self, layers: Sequence[Any], max_episode_steps: int | None) -> None:
        self.env, self.base = layers[0], layers[-1]
        self.max_episode_steps = max_episode_steps if (max_episode_steps or 0) < _OUT_OF_REACH else None
        self.n_envs = int(self.base.num_envs)
        self.device = torch.empty(0, device=self.base.device).device  # "cuda" gains its index.
        self.observation_space = self._as_gymnasium(_outermost(layers, "single_observation_space"))
        self.action_space = self._as_gymnasium(_outermost(layers, "single_action_space"))
        self._clip: float | None = None
        self._seen_keys: set[str] = set()
        self._last_info_keys: list[str] = []

    @abstractmethod
    def _step(self, actions: Tree) -> TensorStep:
        """Step every env. `final_obs` needs to be correct only where an episode has ended."""

    @abstractmethod
    def trace(self) -> list[Any]:
        """Objects of which at least one is replaced at every step, so that steps by other code can be detected."""

    def reset(self, seed: int | None, whole_episodes: bool = False) -> Tree:
        """Reset every env. Some tasks start episodes partway to the time limit, which `whole_episodes` prevents."""
        with self._doing("reset"):
            if seed is not None:
                torch.manual_seed(seed)  # ManiSkill seeds this one reset, and not those that follow.
            obs = self._own(self.env.reset(seed=seed)[0])
            if whole_episodes and hasattr(self.base, "episode_length_buf"):
                self.base.episode_length_buf.zero_()
            return obs

    def cut_episodes(self, limits: np.ndarray) -> bool:
        """Have the episodes that were just reset be truncated after so many steps. Returns whether that can be done."""
        clock = getattr(self.base, "episode_length_buf", None)
        if clock is None or self.max_episode_steps is None or self._is_finite_horizon:
            return False
        clock.copy_(torch.from_numpy(self.max_episode_steps - limits))
        return True

    def step(self, actions: Tree) -> TensorStep:
        with self._doing("step"):
            step = self._step(map_space(self._own_action, self.action_space, actions))
            ended = step.ended
            if self._is_finite_horizon:
                step = step._replace(terminated=ended, truncated=torch.zeros_like(ended))
            if step.final_obs is step.obs:
                return step

            def successor(_: Any, final: torch.Tensor, obs: torch.Tensor) -> torch.Tensor:
                rows = (-1, *[1] * (obs.ndim - 1))
                # Tasks end an episode whose physics has blown up. No value is taken from that observation.
                is_lost = step.terminated.reshape(rows) & ~final.isfinite()
                return torch.where(ended.reshape(rows) & ~is_lost, final, obs)

            return step._replace(final_obs=map_space(successor, self.observation_space, step.final_obs, step.obs))

    def explain_fault(self) -> None:  # noqa: B027
        """Called after a NaN reward. If this adapter wrote the NaN to mark an error, raise that error."""

    def warn_of_unseen_keys(self) -> None:
        """Warn once about info keys that have never appeared. Call it after episodes have ended."""
        if unseen := sorted({*self.info_keys} - self._seen_keys):
            self._seen_keys.update(unseen)
            message = f"No episode has yet ended with {unseen} in its info. The last had {self._last_info_keys}."
            warnings.warn(message, stacklevel=1)

    def clip_actions(self, bound: float) -> None:
        """Clip actions to ±`bound`, as rsl_rl does.

        A bound above 1 is left out of the action space, since stretching a policy's output over ±100 would wreck a
        robot.
        """
        self._clip, limit = bound, bound if bound <= 1 else np.inf
        self.action_space = spaces.Box(-limit, limit, self.action_space.shape, np.float32)

    @property
    def curriculum_step(self) -> int | None:
        """The count of steps that the task's curriculum follows, if it has one."""
        return getattr(self.base, "common_step_counter", None)

    @curriculum_step.setter
    def curriculum_step(self, count: int | None) -> None:
        if count is not None and self.curriculum_step is not None:
            self.base.common_step_counter = count

    @contextlib.contextmanager
    def curriculum_paused(self) -> Iterator[None]:
        """Pause the curriculum, which would take resets outside training for failures and demote robots."""
        count, manager = self.curriculum_step, getattr(self.base, "curriculum_manager", None)
        with replaced(manager, "compute", lambda *_, **__: None) if manager is not None else contextlib.nullcontext():
            try:
                yield
            finally:
                self.curriculum_step = count

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Lend the simulator to an evaluation, and then restore PyTorch's random state and the curriculum.

        The evaluation's seed would otherwise make training draw the same starts after each evaluation.
        """
        cards = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(cards), self.curriculum_paused():
            yield

    @property
    def _is_finite_horizon(self) -> bool:
        return bool(getattr(getattr(self.base, "cfg", None), "is_finite_horizon", False))

    def _as_gymnasium(self, space: Any) -> spaces.Space:
        return space

    def _read(self, obs: Tree, rewards: Any, terminated: Any, truncated: Any, info: Any) -> TensorStep:
        """Copies of what a step returned, with `obs` as the final observation too."""
        obs = self._own(obs)
        rewards = self._copied("its reward", rewards, (), torch.float32)
        terminated = self._copied("terminated", terminated, (), torch.bool)
        truncated = self._copied("truncated", truncated, (), torch.bool)
        return TensorStep(obs, rewards, terminated, truncated, obs, self._infos(info), self._log(info))

    def _own(self, obs: Tree) -> Tree:
        def copied(leaf: Any, value: Any) -> torch.Tensor:
            # Other whole numbers cross as floats, so that one which does not fit its space is found and not wrapped.
            is_exact = getattr(value, "dtype", None) in (torch.uint8, torch.bool) and leaf.dtype.char in "B?"
            return self._copied("its observation", value, leaf.shape, torch.uint8 if is_exact else torch.float32)

        return map_space(copied, self.observation_space, obs)

    def _own_action(self, leaf: Any, action: torch.Tensor) -> torch.Tensor:
        """A copy of the action on the simulator's device, since the simulator may keep it or edit it."""
        is_real = leaf.dtype.kind == "f"
        action = action.to(self.device, torch.float32 if is_real else torch.int64, copy=True)
        return action if self._clip is None else action.clamp_(-self._clip, self._clip)

    def _copied(self, name: str, value: Any, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        needed = (self.n_envs, *shape)
        if not isinstance(value, torch.Tensor) or value.is_complex():
            raise BadValue(f"{name} must be a real tensor of shape {needed}, got {reprlib.repr(value)}.")
        if value.shape != needed and (shape or value.shape != (self.n_envs, 1)):
            raise BadValue(f"{name} has shape {tuple(value.shape)}, but needs {needed}.")
        return torch.empty(needed, dtype=dtype, device=self.device).copy_(value.detach().reshape(needed))

    def _infos(self, info: Any) -> dict[str, torch.Tensor]:
        found, self._last_info_keys = {}, list(info)
        for key in dict.fromkeys((*self.info_keys, SUCCESS)):
            value = entry_of(info, key)
            value = entry_of(info, self.success_key) if value is None and key == SUCCESS else value
            if _is_number(value):
                value = value.reshape(()).expand(self.n_envs) if torch.is_tensor(value) else self._filled(float(value))
            try:
                found[key] = self._copied(f"info[{key!r}]", value, (), torch.float32)
                self._seen_keys.add(key)
            except BadValue:
                if value is not None and key in self.info_keys:
                    raise
                found[key] = self._filled(np.nan)
        return found

    def _log(self, info: Any) -> dict[str, Any]:
        """The numbers in `info["log"]`. Tensors are copied together, since there are dozens in every step."""
        given = info.get("log")
        log = {key: x for key, x in given.items() if _is_number(x)} if isinstance(given, Mapping) else {}
        tensors = {key: x.detach().reshape(()).to(self.device) for key, x in log.items() if torch.is_tensor(x)}
        return log | dict(zip(tensors, torch.stack([*tensors.values()]).float() if tensors else (), strict=True))

    def _filled(self, value: float) -> torch.Tensor:
        return torch.full((self.n_envs,), value, dtype=torch.float32, device=self.device)

    @contextlib.contextmanager
    def _doing(self, what: str) -> Iterator[None]:
        try:
            with torch.no_grad():
                yield
        except DimensionMismatch as error:
            raise env_failure(f"batch {type(self.base).__name__}", what, BadValue(str(error))) from error
        except Exception as error:
            raise env_failure(f"batch {type(self.base).__name__}", what, error) from error


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the length of the block, so that the user's object is left as it was."""
    had = {key: x for key, x in vars(owner).items() if key == name}
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(had)


def _outermost(layers: Sequence[Any], name: str) -> Any:
    return next(getattr(layer, name) for layer in layers if name in vars(layer) or layer is layers[-1])


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if torch.is_tensor(value) else isinstance(value, int | float | np.number | np.bool_)

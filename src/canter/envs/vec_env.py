"""Several envs stepped as one."""

import copy
import math
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from canter.arrays import framework_of
from canter.errors import DimensionMismatch, EnvError, InvalidHyperparameter
from canter.runs import signals
from canter.spaces import leaves, map_space
from canter.steps import MASK, Tree

CLOSE_SECONDS = 2.0
"""How long worker processes get to close their envs before they are killed."""


@runtime_checkable
class Env(Protocol):
    """What Canter needs of an env: Gymnasium's `reset` and `step`, and the two spaces."""

    observation_space: Space
    action_space: Space

    def reset(self, *, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        """Return `(observation, info)`."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Return `(observation, reward, terminated, truncated, info)`."""


@dataclass(frozen=True, eq=False)
class VecStep:
    """One step of every env, `[n_envs, ...]`, in arrays that no later step changes.

    `obs` is what to act on next. `final_obs` is what the step led to, so the two differ only for an env that has ended
    and been reset. `infos` holds a shallow copy of each env's info from this step.
    """

    obs: Tree
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final_obs: Tree
    infos: Sequence[dict[str, Any]] = ()

    @property
    def dones(self) -> np.ndarray:
        return self.terminated | self.truncated


class HostEnvs(Protocol):
    """Envs that the host loop can step: a `VecEnv`, or an adapter that acts like one.

    `envs` lists the objects that it steps in this process. An adapter's infos may hold no more than action masks, and
    be an empty sequence if there are none. `resetting` is None if envs are reset in the step that ends an episode;
    otherwise it marks those that will spend the next step on a reset.
    """

    envs: list[Any]
    n_envs: int
    observation_space: Space
    action_space: Space

    @property
    def resetting(self) -> np.ndarray | None: ...

    @property
    def reset_infos(self) -> Sequence[dict[str, Any]]: ...

    def reset_all(self, seed: int | None = None) -> Tree: ...

    def step(self, actions: Tree) -> VecStep: ...

    def close(self) -> None: ...


def env_failure(index: object, doing: str, error: BaseException) -> EnvError:
    return EnvError(f"Env {index} failed in {doing}: {describe_error(error)}")


def describe_error(error: BaseException) -> str:
    """With the line that raised, since neither the command line nor a worker shows a traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not Path(frame.filename).is_relative_to(Path(__file__).parents[1])]
    place = f" ({outside[-1].filename}, line {outside[-1].lineno})" if outside else ""
    return f"{type(error).__name__}: {error}{place}"


class VecEnv:
    """Steps `envs` one after another, and resets an env in the same step that ends its episode.

    `observation_space` and `action_space` are those of one env. Errors count the envs from `first_index`.
    `reset_infos` holds a shallow copy of the info from each env's latest reset.
    """

    resetting = None

    def __init__(self, envs: Sequence[Env], *, first_index: int = 0) -> None:
        self.envs, self._first_index = list(envs), first_index
        self.n_envs = len(self.envs)
        if not self.envs:
            raise DimensionMismatch("envs is empty, but needs at least one env.")
        if len(set(map(id, self.envs))) < self.n_envs:
            raise InvalidHyperparameter("envs holds the same env object twice; make a new one for each place.")
        for index, env in enumerate(self.envs):
            for name in ("observation_space", "action_space"):
                if not isinstance(space := getattr(env, name, None), Space):
                    raise EnvError(f"Env {index} needs a Gymnasium space as its {name}, got {space!r}.")
                if space != (first := getattr(self.envs[0], name)):
                    raise DimensionMismatch(f"Env {index} has the {name} {space}, but env 0 has {first}.")
        self.observation_space, self.action_space = self.envs[0].observation_space, self.envs[0].action_space
        leaves(spaces.Tuple([self.observation_space, self.action_space]))
        self._box_shape = self.observation_space.shape if isinstance(self.observation_space, spaces.Box) else None
        self._is_real_box = self._box_shape is not None and np.dtype(self.observation_space.dtype).kind == "f"
        self.reset_infos: list[dict[str, Any]] = [{} for _ in self.envs]
        self._has_nested_actions = isinstance(self.action_space, spaces.Dict | spaces.Tuple)

    def reset_all(self, seed: int | None = None) -> Tree:
        """Reset env i with `seed + i`, and return the observations, `[n_envs, ...]`."""
        obs = self._blank()
        for index in range(self.n_envs):
            self._reset(obs, index, None if seed is None else int(seed) + index)
        return obs

    def step(self, actions: Tree) -> VecStep:
        """Take `actions`, given as `[n_envs, ...]` or flat."""
        n, final_obs, infos = self.n_envs, self._blank(), []
        rewards, terminated, truncated = np.empty(n), np.empty(n, bool), np.empty(n, bool)
        for index, (env, action) in enumerate(zip(self.envs, self._each(actions), strict=True)):
            try:
                obs, reward, terminated[index], truncated[index], info = env.step(action)
                rewards[index] = reward if isinstance(reward, float) else np.asarray(reward).item() + 0
                self._write(final_obs, index, obs)
            except Exception as error:
                raise env_failure(self._first_index + index, "step", error) from error
            infos.append(info.copy() if isinstance(info, dict) else info)
        obs = map_space(lambda _, x: x.copy(), self.observation_space, final_obs)
        for index in (terminated | truncated).nonzero()[0].tolist():
            if isinstance(infos[index], dict) and MASK in infos[index]:  # The reset may edit it in place.
                infos[index][MASK] = copy.deepcopy(infos[index][MASK])
            self._reset(obs, index, None)
        return VecStep(obs, rewards, terminated, truncated, final_obs, infos)

    def close(self) -> None:
        """Close each env that can be. The first failure is raised once all have been tried."""
        failures = []
        with signals.interruptible():
            for env in self.envs:
                try:
                    if hasattr(env, "close"):
                        env.close()
                except Exception as failure:
                    failures.append(failure)
        if failures:
            raise failures[0]

    def _blank(self) -> Tree:
        return map_space(lambda leaf: np.empty((self.n_envs, *leaf.shape), leaf.dtype), self.observation_space)

    def _reset(self, into: Tree, index: int, seed: int | None) -> None:
        try:
            result = self.envs[index].reset(seed=seed)
            if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
                raise TypeError(f"reset must return (observation, info), got {result!r}")
            self._write(into, index, result[0])
            self.reset_infos[index] = result[1].copy()
        except Exception as error:
            raise env_failure(self._first_index + index, "reset", error) from error

    def _write(self, into: Tree, index: int, obs: Tree) -> None:
        space = self.observation_space
        if type(obs) is np.ndarray and obs.shape == self._box_shape and (self._is_real_box or obs.dtype.kind != "f"):
            into[index] = obs
            return
        for leaf, rows, value in leaves(space, into, obs):
            if np.shape(value) != leaf.shape:
                raise DimensionMismatch(f"its observation has shape {np.shape(value)}, but its space is {leaf}.")
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete) and not leaf.contains(np.asarray(value)[()]):
                raise ValueError(f"its observation {value} is outside its space, {leaf}.")
            if leaf.dtype.kind != "f" and _has_fractions(np.asarray(value)):
                raise ValueError(f"its observation must hold whole numbers for {leaf}; scaled values need a float Box.")
            rows[index] = value

    def _each(self, actions: Tree) -> Any:
        """Each env's own action."""
        space = self.action_space
        batch = map_space(self._as_batch, space, actions)
        if self._has_nested_actions:
            return [map_space(lambda _, x, i=i: x[i], space, batch) for i in range(self.n_envs)]
        return batch

    def _as_batch(self, leaf: Any, actions: Any) -> np.ndarray:
        if framework_of(actions) == "torch":
            actions = (actions.float() if actions.dtype == sys.modules["torch"].bfloat16 else actions).numpy(force=True)
        try:
            actions = np.array(actions)  # A copy, since an env may edit its action in place.
        except (ValueError, TypeError, RuntimeError) as error:
            raise DimensionMismatch(f"actions must be one array, or a list of rows of one length: {error}") from None
        if actions.dtype.kind not in "biuf":
            if actions.dtype.name != "bfloat16":
                raise InvalidHyperparameter(f"actions must hold real numbers, got {actions.tolist()!r}.")
            actions = actions.astype(np.float32)
        shape = (self.n_envs, *leaf.shape)
        if actions.shape != shape:
            if actions.shape not in ((math.prod(shape),), (self.n_envs, math.prod(leaf.shape))):
                raise DimensionMismatch(f"actions has shape {actions.shape}, but needs {shape} or that flat.")
            actions = actions.reshape(shape)
        if leaf.dtype.kind != "f" and _has_fractions(actions):
            raise InvalidHyperparameter(f"actions must be whole numbers for {leaf}, got {actions.tolist()}.")
        return actions.astype(leaf.dtype, copy=False)


def _has_fractions(x: np.ndarray) -> bool:
    return x.dtype.kind == "f" and not (np.isfinite(x) & (np.trunc(x) == x)).all()

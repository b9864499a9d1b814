"""Several envs stepped as one."""

import contextlib
import copy
import inspect
import math
import reprlib
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from canter.envs.infos import InfoReader, Reported
from canter.envs.returns import Recorded, ReturnReader
from canter.envs.values import BadValue, as_flag, as_leaf, as_numbers, as_reward
from canter.envs.wrappers import innermost, layers
from canter.errors import DimensionMismatch, EnvError, InvalidHyperparameter
from canter.runs import signals
from canter.spaces import has_choices, leaves, map_space, split_mask, without_text
from canter.steps import MASK, Tree

CLOSE_SECONDS = 2.0
"""How long worker processes get to close their envs before they are killed."""
_NUMBERS, _FLAGS, _BOOL = (float, int, np.floating), (bool, np.bool_), np.dtype(bool)


@runtime_checkable
class Env(Protocol):
    """The protocol of a Python env: Gymnasium's `reset` and `step`, and two spaces. Every Gymnasium env meets it.

    An env need not inherit from this class. A space may be a Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or
    Tuple of them. Text entries of a Dict observation are left out.

    Attributes:
        observation_space: The Gymnasium space of one observation.
        action_space: The Gymnasium space of one action.
    """

    observation_space: Space
    action_space: Space

    def reset(self, *, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        """Starts a new episode.

        Args:
            seed: A seed for the env's random numbers. None continues their current stream.

        Returns:
            `(observation, info)`.
        """

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """Takes one action.

        Args:
            action: An element of `action_space`.

        Returns:
            `(observation, reward, terminated, truncated, info)`.
        """


@dataclass(eq=False, slots=True)
class VecStep:
    """The result of `VecEnv.step`: one step of every env, in NumPy arrays that no later step changes.

    Attributes:
        obs: The observations to act on next, `[n_envs, ...]`. Where an episode ended, this is the first observation of
            the next episode.
        rewards: The rewards, `[n_envs]`.
        terminated: Whether each env reached a terminal state, `[n_envs]`.
        truncated: Whether a time limit cut each episode off, `[n_envs]`.
        final_obs: The observations that the step led to, before any reset, `[n_envs, ...]`. Store these as next
            observations, and bootstrap from them. They equal `obs` wherever no episode ended.
        infos: A shallow copy of each env's info from this step, which belongs with `final_obs`. An episode's last
            "action_mask" is a deep copy, because the reset may edit it in place.
        recorded: By env index, the return that the env itself recorded for an episode that ended, where that may differ
            from the sum of the rewards. It is None if the env only lost a life.
        reported: By env index, the metrics that were read from the info of an episode that ended.
    """

    obs: Tree
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final_obs: Tree
    infos: Sequence[dict[str, Any]] = ()
    recorded: Recorded = field(default_factory=dict)
    reported: Reported = field(default_factory=dict)

    @property
    def dones(self) -> np.ndarray:
        """Whether each episode ended for either reason, `terminated | truncated`, as `[n_envs]`."""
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
    if isinstance(error, BadValue):
        return EnvError(f"Env {index if error.index is None else error.index} failed in {doing}: {error}")
    lacks_seed = isinstance(error, TypeError) and "reset() got an unexpected keyword argument 'seed'" in str(error)
    hint = ". Define it as reset(self, *, seed=None, options=None)." if lacks_seed else ""
    return EnvError(f"Env {index} failed in {doing}: {describe_error(error)}{hint}")


def say_when(error: EnvError, moment: str) -> None:
    """Adds the moment of the run to an env's error message, since the env itself does not know it."""
    first, newline, rest = str(error).partition("\n")
    error.args = (f"{first.removesuffix('.')}. This was at {moment}.{newline}{rest}",)


def describe_error(error: BaseException) -> str:
    """An error's type and message, with the line that raised it, since a worker or a command shows no traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not Path(frame.filename).is_relative_to(Path(__file__).parents[1])]
    place = f" ({outside[-1].filename}, line {outside[-1].lineno})" if outside else ""
    return f"{type(error).__name__}: {error}{place}"


class VecEnv:
    """A vector env that steps several envs one after another, and resets each in the step that ends its episode.

    An action mask that comes from an env's `action_masks()` method, or from an observation entry that the space does
    not declare, is put in the env's info as "action_mask".

    Args:
        envs: The envs, each a separate object that meets the `Env` protocol. All must have the same spaces.
        first_index: The number that error messages give the first env, for when these envs are part of a larger set.

    Attributes:
        envs: The list of envs.
        n_envs: The number of envs.
        observation_space: The observation space of one env.
        action_space: The action space of one env.
        reset_infos: A shallow copy of the info from each env's latest reset, which belongs with the first observation
            of its episode.

    Raises:
        DimensionMismatch: If there are no envs, or their spaces differ.
        InvalidHyperparameter: If two of the envs are the same object, or wrap the same object.
    """

    resetting = None
    _info_reader = InfoReader()
    _reset_options: Mapping[str, Any] | None = None

    def __init__(self, envs: Sequence[Env], *, first_index: int = 0) -> None:
        self.envs, self._first_index = list(envs), first_index
        self.n_envs = len(self.envs)
        if not self.envs:
            raise DimensionMismatch("envs is empty, but needs at least one env.")
        check_distinct(self.envs)
        self.observation_space = _common_space(self.envs, "observation_space")
        self.action_space = _common_space(self.envs, "action_space")
        leaves(spaces.Tuple([self.observation_space, self.action_space]))
        self._box_shape = self.observation_space.shape if isinstance(self.observation_space, spaces.Box) else None
        self._plain_dtypes = {self.observation_space.dtype}
        if self._box_shape is not None and np.dtype(self.observation_space.dtype).kind == "f":
            self._plain_dtypes |= {np.dtype(np.float32), np.dtype(float)}
        self.reset_infos: list[dict[str, Any]] = [{} for _ in self.envs]
        self._has_nested_actions = isinstance(self.action_space, spaces.Dict | spaces.Tuple)
        self._plain_actions = (self.n_envs, *(self.action_space.shape or ())), self.action_space.dtype
        self._has_choices = has_choices(self.action_space)
        self._maskers: list[Callable[[], Any] | None] = [None] * self.n_envs

    def reset_all(self, seed: int | None = None) -> Tree:
        """Resets every env.

        Args:
            seed: If given, env i is reset with `seed + i`.

        Returns:
            The first observations, `[n_envs, ...]`.
        """
        obs = self._blank()
        for index in range(self.n_envs):
            self._reset(obs, index, None if seed is None else int(seed) + index)
        return obs

    def step(self, actions: Tree) -> VecStep:
        """Steps every env once, and resets those whose episode ends.

        Args:
            actions: One action for each env, `[n_envs, ...]` or flattened, as an array, a list or a tensor. A CUDA
                tensor is copied to the host. For a Dict or Tuple space, pass a dict or tuple of such arrays.

        Returns:
            A `VecStep`.

        Raises:
            DimensionMismatch: If `actions` has the wrong shape.
            InvalidHyperparameter: If an action is not a number, or an integer space cannot hold it.
            EnvError: If an env raises, or returns a malformed result. The message gives the env's index.
        """
        n, final_obs, infos, ended = self.n_envs, self._blank(), [], []
        rewards, terminated, truncated = np.empty(n), np.empty(n, _BOOL), np.empty(n, _BOOL)
        actions = self._each(actions)  # Indexed, since to iterate over an array ends in a costly exception.
        for index, env in enumerate(self.envs):
            try:
                result = env.step(actions[index])
                if type(result) is not tuple or len(result) != 5:
                    _check_five(result)
                obs, reward, is_over, is_cut, info = result
                rewards[index] = reward if isinstance(reward, _NUMBERS) else as_reward(reward)
                terminated[index] = is_over = is_over if type(is_over) in _FLAGS else as_flag("terminated", is_over)
                truncated[index] = is_cut = is_cut if type(is_cut) in _FLAGS else as_flag("truncated", is_cut)
                infos.append(self._take(final_obs, index, obs, info, is_over or is_cut))
                if is_over or is_cut:
                    ended.append(index)
            except Exception as error:
                raise env_failure(self._first_index + index, "step", error) from error
        is_array = type(final_obs) is np.ndarray
        obs = final_obs.copy() if is_array else map_space(lambda _, x: x.copy(), self.observation_space, final_obs)
        recorded: dict[int, float | None] = {}
        reported: dict[int, dict[str, float]] = {}
        for index in ended:
            try:
                reported |= self._info_reader.read(index, infos[index])
            except BadValue as error:
                raise env_failure(self._first_index + index, "step", error) from error
            if MASK in infos[index]:  # The reset may edit it in place.
                infos[index][MASK] = copy.deepcopy(infos[index][MASK])
            reader = ReturnReader(self.envs[index])
            self._reset(obs, index, None)
            recorded |= reader.after_reset(index, infos[index], terminated[index])
        return VecStep(obs, rewards, terminated, truncated, final_obs, infos, recorded, reported)

    def close(self) -> None:
        """Closes every env that has a `close` method. If any fails, the first error is raised after all are tried."""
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
        if self._box_shape is not None:
            return np.empty((self.n_envs, *self._box_shape), self.observation_space.dtype)
        return map_space(lambda leaf: np.empty((self.n_envs, *leaf.shape), leaf.dtype), self.observation_space)

    def _reset(self, into: Tree, index: int, seed: int | None) -> None:
        try:
            options = {"options": copy.deepcopy(self._reset_options)} if self._reset_options else {}
            result = self.envs[index].reset(seed=seed, **options)
            if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
                raise BadValue(f"reset must return (observation, info), got {reprlib.repr(result)}.")
            if self._has_choices:  # A wrapper may have put in a new env.
                self._maskers[index] = masker_of(self.envs[index])
            self.reset_infos[index] = self._take(into, index, *result, has_ended=False)
        except Exception as error:
            raise env_failure(self._first_index + index, "reset", error) from error

    def _take(self, into: Tree, index: int, obs: Tree, info: Any, has_ended: bool) -> dict[str, Any]:
        """Write an observation into its row, and return a copy of its info, with the env's mask wherever that was."""
        if type(info) is not dict and not isinstance(info, Mapping | None) and not _is_empty(info):
            raise BadValue(f"its info must be a dict, got {reprlib.repr(info)}.")
        info = {**info} if info else {}
        if type(obs) is np.ndarray and obs.shape == self._box_shape and obs.dtype in self._plain_dtypes:
            into[index] = obs
        else:
            obs, mask = split_mask(self.observation_space, obs)
            for leaf, rows, value in leaves(self.observation_space, into, obs):
                rows[index] = as_leaf(leaf, value)
            if mask is not None:
                info[MASK] = mask
        if (masker := self._maskers[index]) and info.get(MASK) is None:
            # Stable-Baselines3 never asks in an episode's last state, so an env may have no answer there.
            with contextlib.suppress(Exception) if has_ended else contextlib.nullcontext():
                info[MASK] = masker()
        return info

    def _each(self, actions: Tree) -> Any:
        """Each env's own action."""
        space = self.action_space
        if not self._has_nested_actions:
            is_plain = type(actions) is np.ndarray and (actions.shape, actions.dtype) == self._plain_actions
            return actions.copy() if is_plain else self._as_batch(space, actions)
        batch = map_space(self._as_batch, space, actions)
        return [map_space(lambda _, x, i=i: x[i], space, batch) for i in range(self.n_envs)]

    def _as_batch(self, leaf: Any, actions: Any) -> np.ndarray:
        """A copy, since an env may edit its action in place."""
        shape = (self.n_envs, *leaf.shape)
        if type(actions) is np.ndarray and actions.shape == shape and actions.dtype == leaf.dtype:
            return actions.copy()
        try:
            np.shape(actions)
        except ValueError as error:
            raise DimensionMismatch(f"actions must be one array, or a list of rows of one length: {error}") from None
        try:
            actions = as_numbers("actions", actions)
            if actions.shape not in (shape, (math.prod(shape),), (self.n_envs, math.prod(leaf.shape))):
                raise DimensionMismatch(f"actions has shape {actions.shape}, but needs {shape} or that flat.")
            return as_leaf(leaf, actions.reshape(shape), shape[:1], "actions").copy()
        except BadValue as error:
            raise InvalidHyperparameter(str(error)) from None


def check_distinct(envs: Sequence[Any]) -> None:
    if len({id(innermost(env)) for env in envs}) < len(envs):
        raise InvalidHyperparameter(
            "envs holds the same env object twice, bare or inside wrappers, so one's steps would move the other. "
            "Make a new one for each place."
        )


def masker_of(env: Any) -> Callable[[], Any] | None:
    """The env's `action_masks` method, which sb3-contrib's MaskablePPO also calls, or None if it has none."""
    for layer in layers(env):
        # A property is not run, and is not that method.
        found = getattr(layer, "__dict__", {}).get("action_masks", getattr(type(layer), "action_masks", None))
        if callable(found) and _gives_an_answer(masker := layer.action_masks):
            return masker
    return None


def has_masker(env: Any) -> bool:
    return masker_of(env) is not None


def _gives_an_answer(method: Any) -> bool:
    """Whether a method can be called with no arguments, and is not a base class's stub."""
    if not inspect.isfunction(getattr(method, "__func__", method)):
        return True
    required = method.__code__.co_argcount - len(method.__defaults__ or ()) - inspect.ismethod(method)
    return required <= 0 and method.__code__.co_names != ("NotImplementedError",)


def _is_empty(info: Any) -> bool:
    return isinstance(info, list | tuple | str) and not info


def _common_space(envs: Sequence[Env], name: str) -> Space:
    found = []
    for index, env in enumerate(envs):
        if not isinstance(space := getattr(env, name, None), Space):
            raise EnvError(f"Env {index} needs a Gymnasium space as its {name}, got {space!r}.")
        found.append(without_text(space) if name == "observation_space" else space)
        if found[-1] != found[0]:
            raise DimensionMismatch(f"Env {index} has the {name} {space}, but env 0 has {found[0]}.")
    return found[0]


_OLD_STEP = " Replace the old Gym API's `done` with two flags: `terminated` at a true end, `truncated` at a time limit."


def _check_five(result: Any) -> None:
    if not isinstance(result, tuple | list) or len(result) != 5:
        found = f"{len(result)} values" if isinstance(result, tuple | list) else reprlib.repr(result)
        hint = _OLD_STEP if found == "4 values" else ""
        raise BadValue(f"step must return (observation, reward, terminated, truncated, info), got {found}.{hint}")

"""Gymnasium's vector envs, in any autoreset mode, behind the interface of `VecEnv`."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from canter.envs.adapters.base import Adapted, name_of
from canter.envs.adapters.gymnasium_env import batched
from canter.envs.infos import SUCCESS, InfoReader, Reported
from canter.envs.members import on_members
from canter.envs.returns import EPISODE, Recorded, has_recorder, return_in, return_so_far
from canter.envs.seeding import seed_globals
from canter.envs.values import BadValue, as_flags, as_leaf, as_observations, as_rewards
from canter.envs.vec_env import CLOSE_SECONDS, VecEnv, VecStep, check_distinct, env_failure, has_masker, masker_of
from canter.envs.wrappers import frame_stack_of
from canter.errors import EnvError
from canter.spaces import has_choices, leaves, without_text
from canter.steps import MASK, Tree


def adapt_vector_env(envs: Any) -> Adapted | None:
    if not isinstance(envs, VectorEnv):
        return None
    if type(envs) is SyncVectorEnv:
        # Stepping its members directly is exact in every mode, also for an env that edits its observation in place.
        return batched(VecEnv(envs.envs))._replace(name=name_of(envs))
    inner = envs.unwrapped
    forks = isinstance(inner, AsyncVectorEnv) and type(inner.processes[0]).__name__ == "ForkProcess"
    sizes = set(on_members(envs, frame_stack_of)) if type(envs) is AsyncVectorEnv else {1}
    frame_stack = sizes.pop() if len(sizes) == 1 else 1
    return Adapted(name_of(envs), GymnasiumVector(envs), frame_stack=frame_stack, forks=forks)


def _row(batch: Any, index: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _row(part, index) for key, part in batch.items() if not (key[:1] == "_" and key[1:] in batch)}
    return copy.deepcopy(batch[index])


def _entry(info: Any, key: str, index: int) -> Any:
    """What one env put under `key`, or None. `info` is a dict of batches, or a list of dicts."""
    if not isinstance(info, Mapping):
        return copy.deepcopy(info[index].get(key))
    is_given = key in info and (f"_{key}" not in info or info[f"_{key}"][index])
    return _row(info[key], index) if is_given else None


def _wanted_of(info: Any, keys: Sequence[str], index: int) -> Any:
    """One env's info. Of a dict of batches, only what `keys` may lead to is copied out."""
    if not isinstance(info, Mapping):
        return info[index]
    own = dict.fromkeys(key for key in info if not (key[:1] == "_" and key[1:] in info))
    for key in own.keys() & {*keys, *(x.partition(".")[0] for x in keys)}:
        if isinstance(info[key], Mapping):
            own[key] = _wanted_of(info[key], [x.partition(".")[2] for x in keys], index)
        else:
            own[key] = _entry(info, key, index) if np.ndim(info[key]) else info[key]
    return own


def _return_of(info: Any, index: int) -> float | None:
    with contextlib.suppress(TypeError, IndexError):  # A native vector env may give one value for all, such as a count.
        return return_in({EPISODE: _entry(info, EPISODE, index)})
    return None


def _final_info(info: Any) -> Any:
    if isinstance(info, Mapping):
        return info.get("final_info", {})
    return [own.get("final_info", {}) for own in info]


def _batch_masker(envs: VectorEnv) -> Callable[[], Any] | None:
    """A function that gives the masks of all envs, if they have an `action_masks` method."""
    inner = envs.unwrapped
    if not has_choices(envs.single_action_space):
        return None
    has_members = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
    if has_members and all(on_members(inner, has_masker)):
        return masker_of(envs) or functools.partial(inner.call, "action_masks")  # type: ignore[attr-defined]
    return masker_of(envs)


class GymnasiumVector:
    """Steps a Gymnasium vector env, and recovers final observations in every autoreset mode.

    A member that resets on its next step, and cannot be reset alone, spends that step idle. `resetting` marks such
    members beforehand, so that the collector can drop the step.
    """

    _info_reader = InfoReader()

    def __init__(self, envs: VectorEnv) -> None:
        self._envs, self.envs, self.n_envs = envs, [envs], envs.num_envs
        self.observation_space = without_text(envs.single_observation_space)
        self.action_space = envs.single_action_space
        if isinstance(envs.unwrapped, SyncVectorEnv):
            check_distinct(envs.unwrapped.envs)
        self._masker, self._has_recorders = _batch_masker(envs), any(on_members(envs.unwrapped, has_recorder))
        # Vector envs of one env class share their metadata dict, so the attribute is the more reliable.
        declared = envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(envs.unwrapped, "autoreset_mode", declared))
        resets_alone = type(envs) is AsyncVectorEnv and envs.shared_memory
        idles = self._mode == AutoresetMode.NEXT_STEP and not resets_alone
        self.resetting = np.zeros(self.n_envs, bool) if idles else None
        self.reset_infos: Sequence[dict[str, Any]] = ()

    def reset_all(self, seed: int | None = None) -> Tree:
        # Without shared memory, AsyncVectorEnv's workers keep a pending autoreset through a reset.
        if self.resetting is not None and getattr(self._envs.unwrapped, "shared_memory", True):
            self.resetting = np.zeros(self.n_envs, bool)
        try:
            if seed is not None and isinstance(inner := self._envs.unwrapped, AsyncVectorEnv):
                # Forked workers would otherwise all draw the same numbers from np.random.
                inner.set_attr("_seed_globals", [functools.partial(seed_globals, seed + i) for i in range(self.n_envs)])
                inner.call("_seed_globals")
            obs = self._reset(seed=seed)
            self.reset_infos = self._with_masks(self.reset_infos, np.ones(self.n_envs, bool))
            return obs
        except Exception as error:
            raise self._failure("reset", error) from error

    def step(self, actions: Tree) -> VecStep:
        try:
            obs, rewards, terminated, truncated, info = self._envs.step(copy.deepcopy(actions))
            rewards = as_rewards(rewards, self.n_envs)
            terminated = as_flags("terminated", terminated, self.n_envs)
            truncated = as_flags("truncated", truncated, self.n_envs)
            ended, obs, infos = terminated | truncated, self._own(obs), self._mask_infos(info, self.n_envs)
            final_obs, recorded = obs, self._recorded(info, ended, truncated)
            reported = self._reported(info, ended)
            if self.resetting is not None:
                self.resetting = ended
            elif np.count_nonzero(ended) and self._mode == AutoresetMode.SAME_STEP:
                self.reset_infos = infos
                final_obs, infos = self._before_reset(ended, obs, info)
            elif np.count_nonzero(ended):
                obs = self._reset_some(ended, obs)
            if self._masker:
                infos = self._with_masks(infos, ~ended | (self.resetting is not None))
                self.reset_infos = self._with_masks(self.reset_infos, ended & (self.resetting is None))
            return VecStep(obs, rewards, terminated, truncated, final_obs, infos, recorded, reported)
        except Exception as error:
            raise self._failure("step", error) from error

    def close(self) -> None:
        if isinstance(inner := self._envs.unwrapped, AsyncVectorEnv):
            inner.close(timeout=CLOSE_SECONDS)  # Or it would wait for ever for a step that was interrupted.
        self._envs.close()

    def _reset(self, **arguments: Any) -> Tree:
        obs, info = self._envs.reset(**arguments)
        self.reset_infos = self._mask_infos(info, self.n_envs)
        return self._own(obs)

    def _reset_some(self, ended: np.ndarray, obs: Tree) -> Tree:
        """`obs`, with a new episode's first observation where one has `ended`."""
        return self._reset(options={"reset_mask": ended})

    def _before_reset(self, ended: np.ndarray, obs: Tree, info: Any) -> tuple[Tree, Sequence[dict[str, Any]]]:
        """The observations and infos that a step led to, when it has already reset the envs that `ended`."""
        final_obs = self._own(obs)
        blank: list[dict[str, Any]] = [{}] * self.n_envs
        infos = list(self.reset_infos or blank)
        final_infos = self._mask_infos(_final_info(info), self.n_envs) or blank
        for index in np.flatnonzero(ended).tolist():
            infos[index] = final_infos[index]
            last = info["final_obs"][index] if isinstance(info, Mapping) else info[index]["final_obs"]
            for leaf, rows, value in leaves(self.observation_space, final_obs, last):
                rows[index] = as_leaf(leaf, value)
        return final_obs, infos

    def _recorded(self, info: Any, ended: np.ndarray, truncated: np.ndarray) -> Recorded:
        recorded: dict[int, float | None] = {}
        so_far: list[float | None] = []
        for index in ended.nonzero()[0].tolist():
            # A member's own record comes before that of a wrapper around them all.
            own = _final_info(info) if self._mode == AutoresetMode.SAME_STEP else info
            found = [_return_of(each, index) for each in (own, info)]
            if found[0] is None and self._has_recorders and truncated[index] and own is info:
                # A time limit outside the recorder has ended the episode, and the member has not been reset yet.
                so_far = so_far or on_members(self._envs.unwrapped, return_so_far)
                found[0] = so_far[index]
            if totals := [total for total in found if total is not None]:
                recorded[index] = totals[0]
            elif self._has_recorders and not truncated[index] and _entry(own, "lives", index):
                recorded[index] = None
        return recorded

    def _reported(self, info: Any, ended: np.ndarray) -> Reported:
        reported: dict[int, dict[str, float]] = {}
        for index in ended.nonzero()[0].tolist():
            final = _final_info(info) if self._mode == AutoresetMode.SAME_STEP else info
            reported |= self._info_reader.read(index, _wanted_of(final, (*self._info_reader.keys, SUCCESS), index))
        return reported

    def _with_masks(self, infos: Sequence[dict[str, Any]], wanted: np.ndarray) -> Sequence[dict[str, Any]]:
        """`infos`, and where one is `wanted`, the mask that `action_masks` now gives."""
        if not (self._masker and wanted.any()):
            return infos
        rows = zip(infos or [{}] * self.n_envs, self._masker(), wanted, strict=True)
        return [{MASK: copy.deepcopy(mask)} | info if is_wanted else info for info, mask, is_wanted in rows]

    def _mask_infos(self, info: Any, n_envs: int) -> Sequence[dict[str, Any]]:
        """Each env's action mask as an info of its own; or nothing, if no env gave one."""
        if not (MASK in info if isinstance(info, Mapping) else any(MASK in own for own in info)):
            return ()
        return [{} if (mask := _entry(info, MASK, index)) is None else {MASK: mask} for index in range(n_envs)]

    def _own(self, obs: Tree) -> Tree:
        return as_observations(self.observation_space, obs, self.n_envs)

    def _failure(self, doing: str, error: Exception) -> EnvError:
        inner = self._envs.unwrapped
        batch = f"batch {type(inner).__name__}"
        if not isinstance(inner, AsyncVectorEnv) or inner.closed or isinstance(error, BadValue):
            return env_failure(batch, doing, error)
        members = zip(inner.parent_pipes, inner.processes, strict=True)
        failed = [str(i) for i, (pipe, process) in enumerate(members) if pipe is None or not process.is_alive()]
        # It cannot go on with a worker gone, and the others must not outlive the error.
        for process in inner.processes:
            process.terminate()
            process.join()
        inner.closed = True
        return env_failure(", ".join(failed) or batch, doing, error)

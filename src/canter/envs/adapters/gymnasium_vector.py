"""Gymnasium's vector envs, in any autoreset mode, behind the interface of `VecEnv`."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from canter.envs.adapters.base import Adapted, name_of
from canter.envs.adapters.gymnasium_env import batched
from canter.envs.frame_stacks import frame_stack_of
from canter.envs.vec_env import CLOSE_SECONDS, VecEnv, VecStep, env_failure
from canter.errors import EnvError
from canter.spaces import leaves, map_space
from canter.steps import MASK, Tree


def adapt_vector_env(envs: Any) -> Adapted | None:
    if not isinstance(envs, VectorEnv):
        return None
    if type(envs) is SyncVectorEnv:
        # Stepping its members directly is exact in every mode, also for an env that edits its observation in place.
        return batched(VecEnv(envs.envs))._replace(name=name_of(envs))
    inner = envs.unwrapped
    forks = isinstance(inner, AsyncVectorEnv) and type(inner.processes[0]).__name__ == "ForkProcess"
    frame_stack = _frame_stack_in_workers(envs) if type(envs) is AsyncVectorEnv else 1
    return Adapted(name_of(envs), GymnasiumVector(envs), frame_stack=frame_stack, forks=forks)


def _frame_stack_in_workers(envs: AsyncVectorEnv) -> int:
    # Asking a worker for an attribute that it lacks would end it, so its env is looked at through a new one.
    members = set(envs.call("__repr__"))
    if len(members) > 1 or wrappers.FrameStackObservation.__name__ not in members.pop():
        return 1
    with contextlib.closing(envs.env_fns[0]()) as member:
        return frame_stack_of(member)


def _row(batch: Any, index: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _row(part, index) for key, part in batch.items() if not (key[:1] == "_" and key[1:] in batch)}
    return copy.deepcopy(batch[index])


class GymnasiumVector:
    """An env that resets on its next step, and cannot be reset alone, spends that step idle.

    `resetting` marks those envs beforehand, so that the collector can leave the step out.
    """

    def __init__(self, envs: VectorEnv) -> None:
        self._envs, self.envs, self.n_envs = envs, [envs.unwrapped], envs.num_envs
        self.observation_space, self.action_space = envs.single_observation_space, envs.single_action_space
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
            return self._reset(seed=seed)
        except Exception as error:
            raise self._failure("reset", error) from error

    def step(self, actions: Tree) -> VecStep:
        try:
            obs, rewards, terminated, truncated, info = self._envs.step(copy.deepcopy(actions))
            terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
            ended, obs, infos = terminated | truncated, self._own(obs), self._mask_infos(info, self.n_envs)
            final_obs = obs
            if self.resetting is not None:
                self.resetting = ended
            elif np.count_nonzero(ended) and self._mode == AutoresetMode.SAME_STEP:
                self.reset_infos = infos
                final_obs, infos = self._before_reset(ended, obs, info)
            elif np.count_nonzero(ended):
                obs = self._reset_some(ended, obs)
            return VecStep(obs, np.array(rewards, float), terminated, truncated, final_obs, infos)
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
        final_infos = self._mask_infos(info.get("final_info", {}), self.n_envs) or blank
        for index in np.flatnonzero(ended).tolist():
            infos[index] = final_infos[index]
            for _, rows, value in leaves(self.observation_space, final_obs, info["final_obs"][index]):
                rows[index] = value
        return final_obs, infos

    def _mask_infos(self, info: Mapping[str, Any], n_envs: int) -> Sequence[dict[str, Any]]:
        """Each env's action mask as an info of its own; or nothing, if no env gave one."""
        if MASK not in info:
            return ()
        given = info.get(f"_{MASK}", [True] * n_envs)
        return [{MASK: _row(info[MASK], index)} if given[index] else {} for index in range(n_envs)]

    def _own(self, obs: Tree) -> Tree:
        return map_space(lambda _, x: np.array(x), self.observation_space, obs)

    def _failure(self, doing: str, error: Exception) -> EnvError:
        inner = self._envs.unwrapped
        batch = f"batch {type(inner).__name__}"
        if not isinstance(inner, AsyncVectorEnv) or inner.closed:
            return env_failure(batch, doing, error)
        members = zip(inner.parent_pipes, inner.processes, strict=True)
        failed = [str(i) for i, (pipe, process) in enumerate(members) if pipe is None or not process.is_alive()]
        # It cannot go on with a worker gone, and the others must not outlive the error.
        for process in inner.processes:
            process.terminate()
            process.join()
        inner.closed = True
        return env_failure(", ".join(failed) or batch, doing, error)

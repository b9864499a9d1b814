"""Gymnasium's vector envs, in any autoreset mode, behind the interface of `VecEnv`."""

import copy

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from canter.envs.vec_env import HostEnvs, VecEnv, VecStep, env_failure
from canter.errors import EnvError
from canter.spaces import leaves, map_space
from canter.steps import Tree


def adapt_vector_env(envs: VectorEnv) -> HostEnvs:
    # Stepping its members directly is exact in every mode, also for an env that edits its observation in place.
    return VecEnv(envs.envs) if type(envs) is SyncVectorEnv else GymnasiumVector(envs)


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
        self._resets_alone = self._mode == AutoresetMode.DISABLED or (
            self._mode == AutoresetMode.NEXT_STEP and type(envs) is AsyncVectorEnv and envs.shared_memory
        )
        self.resetting = np.zeros(self.n_envs, bool)

    def reset_all(self, seed: int | None = None) -> Tree:
        # Without shared memory, AsyncVectorEnv's workers keep a pending autoreset through a reset.
        if getattr(self._envs.unwrapped, "shared_memory", True):
            self.resetting = np.zeros(self.n_envs, bool)
        try:
            return self._own(self._envs.reset(seed=seed)[0])
        except Exception as error:
            raise self._failure("reset", error) from error

    def step(self, actions: Tree) -> VecStep:
        try:
            obs, rewards, terminated, truncated, info = self._envs.step(copy.deepcopy(actions))
            terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
            ended, obs = terminated | truncated, self._own(obs)
            final_obs = obs
            if self._mode == AutoresetMode.SAME_STEP:
                final_obs = self._own(obs)
                for index in np.flatnonzero(ended):
                    for _, rows, value in leaves(self.observation_space, final_obs, info["final_obs"][index]):
                        rows[index] = value
            elif not self._resets_alone:
                self.resetting = ended
            elif ended.any():
                obs = self._own(self._envs.reset(options={"reset_mask": ended})[0])
            return VecStep(obs, np.array(rewards, float), terminated, truncated, final_obs)
        except Exception as error:
            raise self._failure("step", error) from error

    def close(self) -> None:
        self._envs.close()

    def _own(self, obs: Tree) -> Tree:
        return map_space(lambda _, x: np.array(x), self.observation_space, obs)

    def _failure(self, doing: str, error: Exception) -> EnvError:
        inner = self._envs.unwrapped
        if not isinstance(inner, AsyncVectorEnv) or inner.closed:
            return env_failure(f"batch {self._envs}", doing, error)
        members = zip(inner.parent_pipes, inner.processes, strict=True)
        failed = [str(i) for i, (pipe, process) in enumerate(members) if pipe is None or not process.is_alive()]
        # It cannot go on with a worker gone, and the others must not outlive the error.
        for process in inner.processes:
            process.terminate()
            process.join()
        inner.closed = True
        return env_failure(", ".join(failed) or f"batch {self._envs}", doing, error)

"""The base wrapper around every batch of Python envs that a run uses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from canter.envs.atari import end_game
from canter.envs.members import on_members
from canter.envs.seeding import seed_globals
from canter.envs.vec_env import HostEnvs, VecStep
from canter.steps import Tree


class Guard:
    """Forwards calls to a batch of envs, and makes `reset_all` start new Atari games.

    A seeded reset also seeds `np.random` and `random`, so use it only inside `GlobalStreams.in_use`.
    """

    def __init__(self, envs: HostEnvs) -> None:
        self._inner, self.envs, self.n_envs = envs, envs.envs, envs.n_envs
        self.observation_space, self.action_space = envs.observation_space, envs.action_space

    @property
    def resetting(self) -> np.ndarray | None:
        return self._inner.resetting

    @property
    def reset_infos(self) -> Sequence[dict[str, Any]]:
        return self._inner.reset_infos

    def reset_all(self, seed: int | None = None) -> Tree:
        if seed is not None:
            seed_globals(seed)
        for env in self.envs:
            if isinstance(env, VectorEnv):
                on_members(env.unwrapped, end_game)
            else:
                end_game(env)
        return self._inner.reset_all(seed)

    def step(self, actions: Tree) -> VecStep:
        return self._inner.step(actions)

    def close(self) -> None:
        self._inner.close()

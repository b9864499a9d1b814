"""A simulator behind the interface of `VecEnv`, to evaluate and record in. Each step goes through the host."""

import jax
import numpy as np
import torch

from canter.envs.infos import reported_at
from canter.envs.simulators.simulator import Simulator
from canter.envs.values import BadValue, as_observations
from canter.envs.vec_env import VecStep, env_failure
from canter.spaces import map_space
from canter.steps import Tree


class HostedSimulator:
    """Steps a simulator with NumPy arrays, in the manner of a `VecEnv`.

    A seeded reset shuffles the envs, since evaluation counts only the first few, and neighbors share a terrain.
    """

    resetting, reset_infos = None, ()

    def __init__(self, simulator: Simulator) -> None:
        self.simulator, self.envs, self.n_envs = simulator, [simulator.env], simulator.n_envs
        self.observation_space, self.action_space = simulator.observation_space, simulator.action_space
        self._order = self._places = np.arange(self.n_envs)

    def reset_all(self, seed: int | None = None) -> Tree:
        if seed is not None:
            self._order = np.random.default_rng(seed).permutation(self.n_envs)
            self._places = np.argsort(self._order)
        return self._observations(self._on_host(self.simulator.reset(seed, whole_episodes=True)))

    def step(self, actions: Tree) -> VecStep:
        actions = map_space(lambda _, x: torch.from_numpy(np.asarray(x)[self._places]), self.action_space, actions)
        obs, rewards, terminated, truncated, final_obs, infos = self._on_host(self.simulator.step(actions)[:6])
        if np.isnan(rewards).any():
            self.simulator.explain_fault()
        reported = reported_at(terminated | truncated, infos)
        obs, final_obs = self._observations(obs), self._observations(final_obs)
        return VecStep(obs, rewards.astype(float), terminated, truncated, final_obs, reported=reported)

    def close(self) -> None:
        self.simulator.env.close()

    def _on_host(self, tensors: Tree) -> Tree:
        return jax.tree.map(lambda x: x.numpy(force=True)[self._order], tensors)

    def _observations(self, obs: Tree) -> Tree:
        try:
            return as_observations(self.observation_space, obs, self.n_envs)
        except BadValue as error:
            raise env_failure(self._order[error.index or 0], "step", BadValue(str(error))) from None

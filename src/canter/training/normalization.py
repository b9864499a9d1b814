"""Observation and reward normalisation. Steps are stored raw, and scaled by the current statistics when used."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.algorithms import Algorithm
from canter.arrays import Array
from canter.primitives.estimators import compute_returns
from canter.primitives.moments import Moments, advance_returns, no_moments, rescale, standardize, update_moments
from canter.steps import Spec, Steps, Tree
from canter.stored import stored_as
from canter.team import REWARDS
from canter.training.replay.dataset import DatasetArrays

CLIP = 10.0


@stored_as("obs", "reward", "running_returns")
class Scaling(NamedTuple):
    """`obs` has an entry for each leaf of the observation: None unless it is real-valued and to be normalized."""

    obs: list[Moments | None]
    reward: Moments | None
    running_returns: Array | None

    @classmethod
    def create(cls, algorithm: Algorithm, spec: Spec) -> "Scaling":
        blank = spec.blank_observation()
        if spec.action_mask(blank) is not None:
            blank["action_mask"] = blank["action_mask"].astype(bool)  # Whatever its dtype, a mask is never scaled.
        if spec.team:
            blank[REWARDS] = blank[REWARDS].astype(bool)  # Nor are the agents' rewards, which only travel there.
        obs = [
            no_moments(jnp, leaf.shape, jnp.float32) if algorithm.normalize_obs and leaf.dtype == jnp.float32 else None
            for leaf in jax.tree.leaves(blank)
        ]
        if not algorithm.normalize_reward:
            return cls(obs, None, None)
        return cls(obs, no_moments(jnp, (), jnp.float32), jnp.zeros(algorithm.n_envs, jnp.float32))

    def of_dataset(self, dataset: DatasetArrays, algorithm: Algorithm) -> "Scaling":
        """With the statistics of the steps that are trained on, as NumPy. `self` may hold only shapes."""
        rows, pairs = dataset.training, zip(self.obs, jax.tree.leaves(dataset.observations), strict=True)
        obs = [None if m is None else _moments_of(x, rows) for m, x in pairs]
        if self.reward is None:
            return self._replace(obs=obs)
        rewards = np.clip(dataset.reward, -1, 1) if algorithm.clip_reward else dataset.reward
        # A running discounted sum is a return-to-go with time reversed.
        running = compute_returns(rewards[::-1], dataset.timestep[::-1] == 0, gamma=algorithm.at(1.0).gamma)[::-1]
        return Scaling(obs, _moments_of(running, rows), np.zeros(algorithm.n_envs, np.float32))

    def scale_values(self, values: jax.Array) -> jax.Array:
        return values if self.reward is None else rescale(self.reward, values, math.inf)

    def scale_obs(self, obs: Tree) -> Tree:
        leaves, structure = jax.tree.flatten(obs)
        with jax.numpy_rank_promotion("allow"):
            scaled = [x if m is None else standardize(m, x, CLIP) for m, x in zip(self.obs, leaves, strict=True)]
        return jax.tree.unflatten(structure, scaled)

    def scale(self, steps: Steps) -> Steps:
        reward = steps.reward if self.reward is None else rescale(self.reward, steps.reward, CLIP)
        return steps._replace(obs=self.scale_obs(steps.obs), next_obs=self.scale_obs(steps.next_obs), reward=reward)

    def with_obs(self, steps: Steps) -> "Scaling":
        pairs = zip(self.obs, jax.tree.leaves(steps.obs), strict=True)
        with jax.numpy_rank_promotion("allow"):
            return self._replace(obs=[None if m is None else update_moments(m, x) for m, x in pairs])

    def with_rewards(self, steps: Steps, gamma: jax.Array) -> "Scaling":
        """Rewards are scaled by the spread of each env's running discounted sum."""
        if self.reward is None:
            return self

        def advance(returns: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            reward, ended, first = step
            return advance_returns(jnp.where(first, 0, returns), reward, ended, gamma)

        assert self.running_returns is not None
        running, returns = jax.lax.scan(advance, self.running_returns, (steps.reward, steps.ended, steps.first))
        return self._replace(reward=update_moments(self.reward, returns), running_returns=running)


def _moments_of(x: np.ndarray, rows: np.ndarray) -> Moments:
    moments = no_moments(np, x.shape[1:], np.float64)
    for part in np.array_split(rows, 1 + x.nbytes // 2**24):
        moments = update_moments(moments, x[part].astype(np.float64))
    return Moments(*(np.asarray(part, np.float32) for part in moments))

"""Observation and reward normalization. Steps are stored raw, and scaled by the current statistics when used.

No constant here has a unit, so other units of observations or rewards give the same inputs, but for rounding.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from canter.algorithms import Algorithm
from canter.algorithms.multi_agent.sided import lineup_of
from canter.arrays import Array, Scalar, where_leading
from canter.networks.images import image_axes
from canter.primitives.estimators import compute_returns
from canter.primitives.moments import Moments, advance_returns, no_moments, rescale, standardize, update_moments
from canter.spaces import leaves
from canter.steps import Spec, Steps, Tree
from canter.stored import stored_as
from canter.team import AGENTS, ALIVE, REWARDS
from canter.training.replay.dataset import DatasetArrays
from canter.training.value_units import value_units

BOUND = 10.0
"""No normalized observation is larger."""
LARGEST_RETURN = 5.0
"""No running discounted sum of normalized rewards has been larger."""
_KNEE = BOUND / 2


@stored_as("obs", "reward", "running_returns", "peak_return")
class Scaling(eqx.Module):
    """The running statistics that normalize observations and rewards.

    `obs` has an entry for each leaf of the observation: None unless it is real-valued and to be normalized.

    `pooled` has each leaf's axes that share their statistics, as an image's pixels do. With `clips`, values are
    scaled as Stable-Baselines3's `VecNormalize` does it. `actor_spec` is the part of `spec` that the policy reads.
    If it `is_fixed`, `reward` holds a dataset's `value_units`, which no step in an env changes.
    `frozen` has the places of the agents that do not learn, whose statistics stay as their policy knows them.
    """

    obs: list[Moments | None]
    reward: Moments | None
    running_returns: Array | None
    peak_return: Array | None
    pooled: tuple[tuple[int, ...], ...] = eqx.field(static=True)
    clips: bool = eqx.field(static=True)
    spec: Spec = eqx.field(static=True)
    actor_spec: Spec = eqx.field(static=True)
    is_fixed: bool = eqx.field(static=True, default=False)
    frozen: tuple[int, ...] = eqx.field(static=True, default=())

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
        has_images = not spec.team and getattr(algorithm, "encoder", "flat") != "flat"
        pooled = tuple((has_images and image_axes(leaf)) or () for (leaf,) in leaves(spec.observation_space))
        clips = algorithm.normalization == "clipped"
        actor = algorithm.roles(spec).actor
        plain = cls(obs, None, None, None, pooled, clips, spec, actor)._holding_opponents(algorithm)
        if not algorithm.normalize_reward:
            return plain
        is_fixed = getattr(algorithm, "reward_statistics", None) == "dataset"
        running, peak = jnp.zeros(algorithm.n_envs, jnp.float32), None if clips and not is_fixed else jnp.float32(0)
        moments = no_moments(jnp, (), jnp.float32)
        return replace(plain, reward=moments, running_returns=running, peak_return=peak, is_fixed=is_fixed)

    def _holding_opponents(self, algorithm: Algorithm) -> "Scaling":
        """Each entry of the agents' observations then needs a count of its own."""
        lineup, obs = lineup_of(algorithm, self.spec), list(self.obs)
        if not lineup or not lineup.opponents or (moments := obs[self.place_of_agents]) is None:
            return self
        obs[self.place_of_agents] = where_agents((), moments, moments)
        frozen = tuple(place for side in lineup.sides if side.name in lineup.opponents for place in side.places)
        return replace(self, obs=obs, frozen=frozen)

    @property
    def place_of_agents(self) -> int:
        """Among the leaves of a team's observation."""
        return sorted(self.spec.blank_observation()).index(AGENTS)

    def of_dataset(self, dataset: DatasetArrays, algorithm: Algorithm) -> "Scaling":
        """With the statistics of the steps that are trained on, as NumPy. `self` may hold only shapes."""
        rows, pairs = dataset.training, zip(self.obs, jax.tree.leaves(dataset.observations), strict=True)
        scaling = replace(self, obs=[None if m is None else _moments_of(x, rows) for m, x in pairs])
        if self.reward is None:
            return scaling
        rewards = np.clip(dataset.reward, -1, 1) if algorithm.clip_reward else dataset.reward
        gamma = float(algorithm.at(1.0).gamma)
        # A running discounted sum is a return-to-go with time reversed.
        running = compute_returns(rewards[::-1], dataset.timestep[::-1] == 0, gamma=gamma)[::-1]
        return replace(
            scaling,
            reward=value_units(dataset, gamma) if self.is_fixed else _moments_of(running, rows),
            running_returns=np.zeros(algorithm.n_envs, np.float32),
            peak_return=None if self.peak_return is None else np.asarray(np.abs(running[rows]).max(), np.float32),
        )

    @property
    def reward_scale(self) -> jax.Array:
        """What rewards are divided by: the spread of returns, or more if a rare one would then be huge.

        Clipped rewards have no one scale, and so count as 1. A fixed one stands unless the dataset had no reward.
        """
        if self.reward is None or self.peak_return is None:
            return jnp.float32(1)
        scale = jnp.maximum(jnp.sqrt(self.reward.var), self.peak_return / LARGEST_RETURN)
        if self.is_fixed:
            scale = jnp.where(self.reward.var > 0, jnp.sqrt(self.reward.var), scale)
        return jnp.where(scale > 0, scale, 1)

    @property
    def value_offset(self) -> Scalar:
        """The value, in the env's units, that a critic's 0 stands for."""
        return self.reward.mean if self.reward is not None and self.is_fixed else 0.0

    def scale_values(self, values: jax.Array) -> jax.Array:
        return self.scale_rewards(values - self.value_offset)

    def restore_values(self, values: jax.Array) -> jax.Array:
        """A critic's, in the env's units."""
        return values / self.scale_rewards(jnp.float32(1)) + self.value_offset

    def centred(self, steps: Steps, gamma: Scalar) -> Steps:
        """With rewards that lower every value by `value_offset`, wherever episodes end. No choice changes by that."""
        if not self.is_fixed:
            return steps
        return steps._replace(reward=steps.reward - self.value_offset * jnp.where(steps.terminated, 1, 1 - gamma))

    def scale_rewards(self, rewards: jax.Array, bound: float = math.inf) -> jax.Array:
        if self.reward is None:
            return rewards
        return rescale(self.reward, rewards, bound) if self.peak_return is None else rewards / self.reward_scale

    def scale_obs(self, obs: Tree) -> Tree:
        def scale(moments: Moments, axes: tuple[int, ...], x: jax.Array) -> jax.Array:
            if self.clips:
                return standardize(moments, x, BOUND)
            mean, var = pool(moments, axes)
            # An entry that has never changed has taught the networks nothing, so it stays 0 until it has.
            z = (x - mean) * jnp.where((var > 0) & (moments.total > 0), jax.lax.rsqrt(var), 0)
            # Outliers are squeezed, where a clip would make them all alike.
            return jnp.where(jnp.abs(z) > _KNEE, jnp.sign(z) * BOUND - _KNEE**2 / z, z)

        return self._map(scale, obs)

    def for_actor(self, obs: Tree) -> Tree:
        """Scaled, and without privileged entries, so that no algorithm can act on one by mistake."""
        return self.of_role(self.actor_spec).scale_obs(self.actor_spec.picked(obs))

    def of_role(self, role: Spec) -> "Scaling":
        """For observations that have only the entries of `role`."""
        places = self.spec.places_of(role.observation_space)
        obs, pooled = [self.obs[x] for x in places], tuple(self.pooled[x] for x in places)
        return replace(self, obs=obs, pooled=pooled, spec=role, actor_spec=role)

    def restore_obs(self, obs: Tree) -> Tree:
        """In the env's units again, as far as they were not clipped."""

        def restore(moments: Moments, axes: tuple[int, ...], z: jax.Array) -> jax.Array:
            mean, var = pool(moments, () if self.clips else axes)
            unsqueezed = jnp.sign(z) * _KNEE**2 / jnp.maximum(BOUND - jnp.abs(z), 1e-3)
            return mean + jnp.sqrt(var) * (z if self.clips else jnp.where(jnp.abs(z) > _KNEE, unsqueezed, z))

        return self._map(restore, obs)

    def scale(self, steps: Steps) -> Steps:
        obs, next_obs = self.scale_obs(steps.obs), self.scale_obs(steps.next_obs)
        return steps._replace(obs=obs, next_obs=next_obs, reward=self.scale_rewards(steps.reward, BOUND))

    def with_obs(self, steps: Steps) -> "Scaling":
        def updated(moments: Moments, x: jax.Array) -> Moments:
            if self.spec.team and not self.clips and x is steps.obs[AGENTS]:
                return _with_agents(moments, x, steps.obs[ALIVE] != 0)
            return update_moments(moments, x)

        pairs = zip(self.obs, jax.tree.leaves(steps.obs), strict=True)
        with jax.numpy_rank_promotion("allow"):
            moved: list[Any] = [None if m is None else updated(m, x) for m, x in pairs]
        if self.frozen and (before := self.obs[place := self.place_of_agents]):
            moved[place] = where_agents(self.frozen, before, moved[place])
        return replace(self, obs=moved)

    def with_rewards(self, steps: Steps, gamma: jax.Array) -> "Scaling":
        """The statistics are those of each env's running discounted sum.

        Like a value, it passes a time limit; but not undiscounted, when it would grow for the whole run.
        """
        if self.reward is None:
            return self

        def advance(returns: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            reward, ended, first = step
            return advance_returns(jnp.where(first, 0, returns), reward, ended, gamma)

        assert self.running_returns is not None
        ends = jnp.where(gamma < 1, steps.terminated, steps.ended)
        cuts = (steps.ended, steps.first) if self.clips else (ends, jnp.zeros_like(steps.first))
        running, returns = jax.lax.scan(advance, self.running_returns, (steps.reward, *cuts))
        peak = None if self.peak_return is None else jnp.maximum(self.peak_return, jnp.abs(returns).max())
        moments = self.reward if self.is_fixed else update_moments(self.reward, returns)
        return replace(self, reward=moments, running_returns=running, peak_return=peak)

    def _map(self, change: Callable[..., jax.Array], obs: Tree) -> Tree:
        parts, structure = jax.tree.flatten(obs)
        with jax.numpy_rank_promotion("allow"):
            each = zip(self.obs, self.pooled, parts, strict=True)
            return jax.tree.unflatten(structure, [x if m is None else change(m, axes, x) for m, axes, x in each])


def where_agents(places: Sequence[int], chosen: Moments, others: Moments) -> Moments:
    """`chosen` in the rows of the agents at `places`, and `others` in the rest, with a count for each entry."""
    flags = np.zeros(others.mean.shape, bool)
    flags[list(places)] = True
    return Moments(*(jnp.where(flags, x, y) for x, y in zip(chosen, others, strict=True)))


def pool(moments: Moments, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """The mean and the variance that the entries along `axes` share."""
    if not axes:
        return moments.mean, moments.var
    # Measured from one pixel, a constant channel has a variance of exactly 0.
    corner = jnp.min(moments.mean, axes, keepdims=True)
    mean = corner + jnp.mean(moments.mean - corner, axes, keepdims=True)
    return mean, jnp.mean(moments.var + jnp.square(moments.mean - mean), axes, keepdims=True)


def _with_agents(moments: Moments, rows: jax.Array, alive: jax.Array) -> Moments:
    """An absent agent's zeros are no observation, and would swamp one that lies far from 0. It counts as its mean."""
    rows, alive = rows.reshape(-1, *moments.mean.shape), alive.reshape(-1, alive.shape[-1])
    is_known = (((moments.mean != 0) | (moments.var > 0)) & (moments.total > 0)).reshape(alive.shape[1], -1).any(axis=1)
    mean = where_leading(is_known, moments.mean, rows[alive.argmax(axis=0), jnp.arange(alive.shape[1])])
    return update_moments(moments._replace(mean=mean), where_leading(alive, rows, mean))


def _moments_of(x: np.ndarray, rows: np.ndarray) -> Moments:
    moments = no_moments(np, x.shape[1:], np.float64)
    for part in np.array_split(rows, 1 + x.nbytes // 2**24):
        moments = update_moments(moments, x[part].astype(np.float64))
    return Moments(*(np.asarray(part, np.float32) for part in moments))

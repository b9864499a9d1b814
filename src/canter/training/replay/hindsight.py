"""Hindsight experience replay (arXiv:1707.01495): raw windows, relabelled with goals that were achieved later."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.algorithms import Hindsight
from canter.arrays import where_leading
from canter.envs.goals import CONTRACT, Goals, Scores
from canter.envs.vec_env import describe_error
from canter.errors import EnvError
from canter.networks.batch_axis import unsplit
from canter.primitives.moments import Moments, merge_moments
from canter.steps import ACHIEVED, DESIRED, Spec, Steps, Tree, goal_entries, with_goals
from canter.stored import stored_as
from canter.training.normalization import LARGEST_RETURN, Scaling
from canter.training.replay.futures import Future

SHARE = "hindsight_share"
"""The metric: the share of a batch's steps that were relabelled, or NaN if the env's functions are at fault."""
_NUDGE = 4 * float(np.finfo(np.float32).eps)


@stored_as("going_on", "ending")
class Endings(NamedTuple):
    """Whether meeting a goal ends the episode, as real steps show it, for an env with no `compute_terminated`.

    `going_on` is the highest computed reward of a step that did not end its episode, and `ending` the lowest one above
    that of a step that did.
    """

    going_on: jax.Array
    ending: jax.Array

    @classmethod
    def unknown(cls) -> "Endings":
        largest = jnp.finfo(jnp.float32).max  # A checkpoint holds no infinity.
        return cls(jnp.float32(-largest), jnp.float32(largest))

    def after(self, reward: jax.Array, terminated: jax.Array, counts: jax.Array) -> "Endings":
        lowest, highest = Endings.unknown()
        going_on = jnp.maximum(self.going_on, jnp.where(counts & ~terminated, reward, lowest).max())
        ends = jnp.append(jnp.where(counts & terminated, reward, highest), self.ending)
        return Endings(going_on, jnp.where(ends > going_on, ends, highest).min())


class Relabelled(NamedTuple):
    """`changed`, `[window, batch]`, marks the steps that have a new goal."""

    steps: Steps
    changed: jax.Array
    endings: Endings
    is_faulty: jax.Array

    @property
    def metrics(self) -> dict[str, jax.Array]:
        return {SHARE: jnp.where(self.is_faulty, jnp.nan, self.changed.mean(dtype=jnp.float32))}

    def known(self, hindsight: Hindsight | None) -> Hindsight | None:
        """What a dataset's play was worth for its own goal says nothing of another."""
        if hindsight is None:
            return None
        changed = self.changed[:, : hindsight.values.shape[1]]
        return hindsight._replace(values=jnp.where(changed, -jnp.inf, hindsight.values))

    def real_extras(self, rewritten: Tree) -> Tree:
        """Those that an update gave, but the stored ones for a window with a new goal."""
        kept = jnp.broadcast_to(self.changed.any(axis=0, keepdims=True), self.changed.shape)
        return jax.tree.map(lambda old, new: where_leading(kept, old, new), self.steps.extras, rewritten)

    def covered_by(self, scaling: Scaling, clip_reward: bool) -> Scaling:
        """With a scale of at least any new reward: real ones may all be 0, and so say nothing of the unit."""
        if scaling.peak_return is None:
            return scaling
        largest = jnp.where(self.changed, jnp.abs(self.steps.reward), 0).max()
        largest = jnp.minimum(largest, 1) if clip_reward else largest
        return replace(scaling, peak_return=jnp.maximum(scaling.peak_return, LARGEST_RETURN * largest))


@dataclass(frozen=True)
class Relabeller:
    """Gives `n_goals` windows a new goal for each that keeps its own."""

    goals: Goals
    spec: Spec
    n_goals: int

    def __call__(self, steps: Steps, future: Future, endings: Endings, key: jax.Array) -> Relabelled:
        """Each episode's part of a window takes the `future` goal of its first step, and becomes an episode of its own.

        That ends where the goal was achieved, or sooner if the env would end it. The steps after it stay as they were.
        """
        goals, (length, size) = self.goals, steps.reward.shape
        time, column = jnp.arange(length, dtype=jnp.int32)[:, None], jnp.arange(size, dtype=jnp.int32)[None]
        starts = _previous(steps.ended, True)
        start = jax.lax.cummax(jnp.where(starts, time, 0))
        goal, ahead = self._as_desired(future.goal[start, column]), future.ahead[start, column]

        before, after = goal_entries(steps.obs), goal_entries(steps.next_obs)
        both = self._score(after[ACHIEVED], after[DESIRED], goal)
        real, new = (Scores(*(x[i] for x in both)) for i in range(2))
        is_broken = ~jnp.isfinite(both.reward).all()
        # Where the goal moved, nothing says which one the reward was for.
        is_known = (before[DESIRED] == after[DESIRED]).reshape(length, size, -1).all(axis=2) & (future.ahead >= 0)
        is_known &= ~is_broken
        agrees = goals.alike(steps.reward, real.reward) | (goals.adds_info & ~steps.terminated)
        is_usable = is_known & agrees & (steps.terminated | ~real.terminated)
        is_faulty = is_broken | self._contradicts(steps, real, is_known & ~is_usable)

        if not goals.says_endings:
            endings = endings.after(real.reward, steps.terminated, is_known)
            real, new = (x._replace(terminated=x.reward >= endings.ending) for x in (real, new))
        terminated = new.terminated | (steps.terminated & ~real.terminated)  # A fall ends it for any goal.
        reward = new.reward + (steps.reward - real.reward) if goals.adds_info else new.reward

        is_last = terminated | steps.ended | (time - start >= ahead)
        stops = ~is_usable | (_previous(is_last, False) & ~starts)
        chosen = jax.random.uniform(key, (1, size), jnp.float32) < self.n_goals / (self.n_goals + 1)
        changed = chosen & (jax.lax.cummax(jnp.where(stops, time, -1)) < start)
        ends = changed & (is_last | jnp.concatenate([~changed[1:], jnp.zeros((1, size), bool)]))
        obs, next_obs = (
            with_goals(x, desired_goal=where_leading(changed, goal, goal_entries(x)[DESIRED]))
            for x in (steps.obs, steps.next_obs)
        )
        steps = steps._replace(
            obs=obs,
            next_obs=next_obs,
            reward=jnp.where(changed, reward, steps.reward),
            terminated=jnp.where(changed, terminated, steps.terminated),
            truncated=jnp.where(changed, ends & ~terminated, steps.truncated),
            first=steps.first | (changed & starts) | _previous(ends, False),  # No memory of another goal carries over.
        )
        return Relabelled(steps, changed, endings, is_faulty)

    def fault(self) -> EnvError:
        """What a `SHARE` of NaN stands for."""
        if failure := self.goals.failure:
            return EnvError(f"The env's goal function failed in hindsight replay: {describe_error(failure)}")
        return EnvError(
            "Hindsight replay met a real step, from the env or the dataset, that the env's goal functions do not "
            f"explain: {CONTRACT} and be finite, and it must end its episode if compute_terminated says so. Remove any "
            "wrapper that changes rewards, goals or endings, or start a run with hindsight_goals=0."
        )

    def _score(self, achieved: jax.Array, *desired: jax.Array) -> Scores:
        """For each of the `desired` goals, in one call. Python's functions cannot be split among devices."""
        pairs = unsplit((jnp.stack([achieved] * len(desired)), jnp.stack(desired)))
        return unsplit(self.goals.score(self.spec, *pairs))

    def _as_desired(self, achieved: jax.Array) -> jax.Array:
        shift = self.spec.goal_offsets[ACHIEVED] - self.spec.goal_offsets[DESIRED]
        return achieved + jnp.broadcast_to(shift.astype(achieved.dtype), achieved.shape) if shift.any() else achieved

    def _contradicts(self, steps: Steps, real: Scores, differs: jax.Array) -> jax.Array:
        """Whether any step that `differs` from its computed scores has no excuse."""
        goals, after = self.goals, goal_entries(steps.next_obs)
        is_excused = goals.reads_info | goals.is_penalty(steps.reward, real.reward, steps.terminated)
        suspect = differs & ~(is_excused & (steps.terminated | ~real.terminated))
        achieved, desired = after[ACHIEVED], after[DESIRED]
        if achieved.dtype != jnp.float32:
            return suspect.any()

        def beyond_rounding() -> jax.Array:
            """Replay holds goals as float32, which may have moved one across the edge of its tolerance."""
            own = self._as_desired(achieved)
            nudge = _NUDGE * jnp.maximum(jnp.abs(own), jnp.abs(desired)) * jnp.sign(desired - own)
            near = self._score(achieved, desired - nudge, desired + nudge)
            nearest = jnp.clip(steps.reward, near.reward.min(axis=0), near.reward.max(axis=0))
            fits = (goals.reads_info | goals.alike(steps.reward, nearest)) & (
                steps.terminated | ~near.terminated.all(0)
            )
            return (suspect & ~fits).any()

        return jax.lax.cond(suspect.any(), beyond_rounding, lambda: jnp.asarray(False))


def with_pooled_goals(steps: Steps, spec: Spec) -> Steps:
    """For the statistics of observations. A relabelled goal is an achieved one, and a real one may never vary."""
    entries, offsets = goal_entries(steps.obs), spec.goal_offsets
    if entries[ACHIEVED].dtype != jnp.float32:
        return steps
    shift = np.broadcast_to(np.float32(offsets[ACHIEVED] - offsets[DESIRED]), entries[ACHIEVED].shape)
    both = jnp.concatenate([entries[ACHIEVED] + shift, entries[DESIRED]])
    return steps._replace(obs=with_goals(steps.obs, achieved_goal=both - shift[:1], desired_goal=both))


def with_pooled_moments(scaling: Scaling, spec: Spec) -> Scaling:
    """The same for a dataset's statistics, which are NumPy."""
    structure, offsets = jax.tree.structure(spec.blank_observation()), spec.goal_offsets
    moments = jax.tree.unflatten(structure, scaling.obs)
    if (achieved := goal_entries(moments)[ACHIEVED]) is None:
        return scaling
    shift = np.float32(offsets[ACHIEVED] - offsets[DESIRED])
    both = merge_moments(achieved._replace(mean=achieved.mean + shift), goal_entries(moments)[DESIRED])
    moments = with_goals(moments, achieved_goal=both._replace(mean=both.mean - shift), desired_goal=both)
    return replace(scaling, obs=jax.tree.leaves(moments, is_leaf=lambda x: x is None or isinstance(x, Moments)))


def _previous(flags: jax.Array, at_first: bool) -> jax.Array:
    return jnp.concatenate([jnp.full_like(flags[:1], at_first), flags[:-1]])

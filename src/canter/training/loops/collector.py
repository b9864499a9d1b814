"""Collecting steps from envs that run in Python."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np

from canter.envs.jax_env import seed_words
from canter.envs.returns import true_ends
from canter.envs.vec_env import HostEnvs, say_when
from canter.errors import EnvError
from canter.steps import Seen, Spec, Steps, Tree
from canter.training.episodes import EpisodeLog
from canter.training.faults import fault, not_finite

Act: TypeAlias = Callable[[Seen], tuple[Tree, Tree]]
"""From what the policy sees to `(action, extras)`, as NumPy arrays."""


class HostCollector:
    """Steps Python envs and returns their transitions. Errors count the envs from `first_index`."""

    def __init__(self, envs: HostEnvs, spec: Spec, episodes: EpisodeLog, seed: int, first_index: int = 0) -> None:
        self.envs, self._spec, self._episodes, self._seed = envs, spec, episodes, seed
        self._first_index = first_index
        self._seen: Seen | None = None
        self._returns, self._lengths = np.zeros(envs.n_envs), np.zeros(envs.n_envs, int)

    def restart_episodes(self) -> None:
        self._seen = None

    def collect(self, act: Act, n_steps: int, steps_before: int, stop_requested: Callable[[], object]) -> Steps | None:
        """`n_steps` of each env, or None if asked to stop first.

        After a stop or an error the episodes start afresh, since the steps played so far are gone.
        """
        n_envs = self.envs.n_envs
        seen, self._seen = self._seen or self._reset(steps_before), None
        played: list[Steps] = []
        idle: list[np.ndarray] = []
        missing = n_steps
        while len(played) < missing:
            if played and stop_requested():
                return None
            resetting = self.envs.resetting
            step, seen = self._step(act, seen, resetting, steps_before + (len(played) + 1) * n_envs)
            played.append(step)
            if resetting is not None:
                idle.append(resetting)
                missing = n_steps + int(np.sum(idle, axis=0).max()) if resetting.any() else missing
        self._seen = seen
        steps = jax.tree.map(lambda *rows: np.array(rows), *played)
        return steps if len(played) == n_steps else _without_idle_steps(steps, np.array(idle), n_steps)

    def _reset(self, steps_before: int) -> Seen:
        n_envs, seed = self.envs.n_envs, int(seed_words(self._seed, 2, steps_before)[0] >> 2)
        self._returns[:], self._lengths[:] = 0, 0
        try:
            obs = self._spec.encode_observation(self.envs.reset_all(seed))
        except EnvError as error:
            say_when(error, f"step {steps_before:,}")
            raise
        self._check("observation", obs, steps_before)
        return Seen(obs, np.ones(n_envs, bool), np.zeros(n_envs, np.float32))

    def _step(self, act: Act, seen: Seen, resetting: np.ndarray | None, count: int) -> tuple[Steps, Seen]:
        action, extras = act(seen)
        self._check("action", action, count)
        try:
            result = self.envs.step(self._spec.decode_action(action))
        except EnvError as error:
            say_when(error, f"step {count:,}")
            raise
        reward, next_obs = result.rewards.astype(np.float32), self._spec.encode_observation(result.final_obs)
        self._check("reward", reward, count)
        self._check("observation", next_obs, count)
        step = Steps(seen.obs, action, reward, result.terminated, result.truncated, next_obs, seen.first, extras)

        self._returns += result.rewards if resetting is None else np.where(resetting, 0, result.rewards)
        self._lengths += 1 if resetting is None else ~resetting
        ended = step.ended
        first = ended if resetting is None else ended | resetting
        if not np.count_nonzero(first):
            return step, Seen(next_obs, first, reward)
        over = true_ends(result.recorded, ended, self._returns)
        self._episodes.extend(self._returns[over], self._lengths[over])
        self._returns[over], self._lengths[over] = 0, 0
        obs = self._spec.encode_observation(result.obs)
        self._check("observation", obs, count)
        return step, Seen(obs, first, np.where(first, np.float32(0), reward))

    def _check(self, kind: str, tree: Tree, count: int) -> None:
        for leaf in (tree,) if type(tree) is np.ndarray else jax.tree.leaves(tree):
            if leaf.dtype.kind == "f" and b"\0" in np.isfinite(leaf).tobytes():  # Several times as fast as .all().
                raise fault(kind, self._first_index + int(not_finite(tree, self._returns).argmax()), count)


def to_numpy(tree: Tree) -> Tree:
    return np.asarray(tree) if hasattr(tree, "dtype") else jax.tree.map(np.asarray, tree)


def _without_idle_steps(steps: Steps, idle: np.ndarray, n_steps: int) -> Steps:
    """Each env's first `n_steps` real steps. One that played more is cut there, and the rest is not learned from."""
    times = np.argsort(idle, axis=0, kind="stable")[:n_steps]
    kept = jax.tree.map(lambda x: x[times, np.arange(idle.shape[1])], steps)
    kept.truncated[-1] |= ((~idle).sum(axis=0) > n_steps) & ~kept.terminated[-1]
    return kept

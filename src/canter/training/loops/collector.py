"""Collecting steps from envs that run in Python."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from canter.envs.jax_env import seed_words
from canter.envs.returns import true_ends
from canter.envs.vec_env import HostEnvs, say_when
from canter.errors import EnvError
from canter.steps import Seen, Spec, Steps, Tree
from canter.training.episodes import EpisodeLog
from canter.training.faults import fault, not_finite


class HostCollector:
    """Steps Python envs and returns their transitions. Errors count the envs from `first_index`.

    For each rollout: `begin`, then `step` with an action for `seen` while it `wants_more`, then `finish`.
    """

    seen: Seen

    def __init__(self, envs: HostEnvs, spec: Spec, episodes: EpisodeLog, seed: int, first_index: int = 0) -> None:
        self.envs, self._spec, self._episodes, self._seed = envs, spec, episodes, seed
        self._first_index = first_index
        self._returns, self._lengths = np.zeros(envs.n_envs), np.zeros(envs.n_envs, int)
        self._ones = np.ones(envs.n_envs, int)
        self.can_go_on = False
        """Whether `seen` follows the last rollout. After a stop or an error it does not, since steps are gone."""

    def begin(self, n_steps: int, steps_before: int, stop_requested: Callable[[], object]) -> None:
        if not self.can_go_on:
            self.seen = self._reset(steps_before)
        self.can_go_on, self._stop_requested = False, stop_requested
        self._n_steps = self._needed = n_steps
        self._count = steps_before
        self._played: list[tuple[Any, ...]] = []
        self._idle: list[np.ndarray] = []

    def wants_more(self) -> bool:
        return not self._played or (len(self._played) < self._needed and not self._stop_requested())

    def step(self, action: Tree, extras: Tree) -> None:
        """It keeps both."""
        seen, resetting = self.seen, self.envs.resetting
        self._count = count = self._count + self.envs.n_envs
        self._check("action", action, count)
        try:
            result = self.envs.step(self._spec.decode_action(action))
        except EnvError as error:
            say_when(error, f"step {count:,}")
            raise
        reward, next_obs = result.rewards.astype(np.float32), self._spec.encode_observation(result.final_obs)
        self._check("reward", reward, count)
        self._check("observation", next_obs, count)

        first = ended = result.terminated | result.truncated
        self._returns += result.rewards if resetting is None else np.where(resetting, 0, result.rewards)
        self._lengths += self._ones if resetting is None else ~resetting
        if resetting is not None:
            first = ended | resetting
            self._idle.append(resetting)
            if resetting.any():
                self._needed = self._n_steps + int(np.sum(self._idle, axis=0).max())
        if b"\1" in first.tobytes():
            over = true_ends(result.recorded, ended, self._returns)
            self._episodes.extend(self._returns[over], self._lengths[over])
            self._returns[over], self._lengths[over] = 0, 0
            obs = self._spec.encode_observation(result.obs)
            self._check("observation", obs, count)
            self.seen = Seen(obs, first, np.where(first, np.float32(0), reward))
        else:
            self.seen = Seen(next_obs, first, reward)
        self._played.append((seen.obs, action, reward, result.terminated, result.truncated, next_obs, seen.first, extras))

    def finish(self) -> Steps | None:
        """`n_steps` of each env, or None if it was asked to stop first."""
        played, self._played = self._played, []
        if len(played) < self._needed:
            return None
        steps = Steps(*map(_stacked, zip(*played, strict=True)))
        self.can_go_on = True
        return steps if len(played) == self._n_steps else _without_idle_steps(steps, np.array(self._idle), self._n_steps)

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

    def _check(self, kind: str, tree: Tree, count: int) -> None:
        for leaf in (tree,) if type(tree) is np.ndarray else jax.tree.leaves(tree):
            if leaf.dtype.kind == "f" and b"\0" in np.isfinite(leaf).tobytes():  # Several times as fast as .all().
                raise fault(kind, self._first_index + int(not_finite(tree, self._returns).argmax()), count)


def _stacked(rows: tuple[Tree, ...]) -> Tree:
    return np.array(rows) if type(rows[0]) is np.ndarray else jax.tree.map(lambda *parts: np.array(parts), *rows)


def _without_idle_steps(steps: Steps, idle: np.ndarray, n_steps: int) -> Steps:
    """Each env's first `n_steps` real steps. One that played more is cut there, and the rest is not learned from."""
    times = np.argsort(idle, axis=0, kind="stable")[:n_steps]
    kept = jax.tree.map(lambda x: x[times, np.arange(idle.shape[1])], steps)
    kept.truncated[-1] |= ((~idle).sum(axis=0) > n_steps) & ~kept.terminated[-1]
    return kept

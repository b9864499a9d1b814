"""Collecting steps from envs that run in Python."""

from collections.abc import Callable

import jax
import numpy as np
from gymnasium.spaces import Box

from canter.envs.jax_env import seed_words
from canter.envs.returns import true_ends
from canter.envs.vec_env import HostEnvs, VecStep, say_when
from canter.errors import EnvError
from canter.steps import Seen, Spec, Steps, Tree
from canter.training.episodes import EpisodeLog
from canter.training.faults import fault, not_finite
from canter.training.loops.record import Record, assign


class HostCollector:
    """Steps Python envs and returns their transitions. Errors count the envs from `first_index`.

    For each rollout: `begin`, then `step` with a decision for `seen` while it `wants_more`, then `finish`. The arrays
    of `seen` are always the same ones.
    """

    def __init__(self, envs: HostEnvs, spec: Spec, episodes: EpisodeLog, seed: int, first_index: int = 0) -> None:
        self.envs, self._spec, self._episodes, self._seed = envs, spec, episodes, seed
        self._first_index, self._n_envs = first_index, envs.n_envs
        self._returns, self._started_at, self._time = np.zeros(envs.n_envs), np.zeros(envs.n_envs, int), 0
        obs, flags = spec.blank_observation(envs.n_envs), np.zeros(envs.n_envs, bool)
        self._record = Record(Steps(obs, (), flags.astype(np.float32), flags, flags, obs, flags, ()))
        self._latest: Steps = self._record.tree
        self.seen = Seen(self._latest.obs, self._latest.first, self._latest.reward)
        self._has_first, self._has_real_actions = False, spec.action_kind != "discrete"
        self._is_cast = isinstance(spec.observation_space, Box) and not spec.origins  # To assign it then encodes it.
        self.can_go_on = False
        """Whether `seen` follows the last rollout. After a stop or an error it does not, since steps are gone."""

    def begin(self, n_steps: int, steps_before: int, stop_requested: Callable[[], object]) -> None:
        if not self.can_go_on:
            self._reset(steps_before)
        self.can_go_on, self._stop_requested = False, stop_requested
        self._n_steps = self._needed = n_steps
        self._count = steps_before
        self._played: list[bytes] = []
        self._decided: list[bytes] = []
        self._idle: list[np.ndarray] = []

    def wants_more(self) -> bool:
        return not self._played or (len(self._played) < self._needed and not self._stop_requested())

    def step(self, decision: Record) -> None:
        """It holds the action and the extras."""
        obs, _, reward, terminated, truncated, next_obs, first, _ = self._latest
        action, resetting, self._decision = decision.tree[0], self.envs.resetting, decision
        self._count += self._n_envs
        if self._has_real_actions and not decision.is_surely_finite():
            self._check("action", action)
        try:
            result = self.envs.step(self._spec.decode_action(action))
        except EnvError as error:
            say_when(error, f"step {self._count:,}")
            raise
        reward[...], terminated[...], truncated[...] = result.rewards, result.terminated, result.truncated
        assign(next_obs, result.final_obs if self._is_cast else self._spec.encode_observation(result.final_obs))
        if not self._record.is_surely_finite():
            self._check("reward", reward)
            self._check("observation", next_obs)
        self._played.append(self._record.copy())
        self._decided.append(decision.copy())

        self._time += 1
        self._returns += result.rewards if resetting is None else np.where(resetting, 0, result.rewards)
        if resetting is not None:
            self._idle.append(resetting)
        if b"\1" in terminated.tobytes() or b"\1" in truncated.tobytes() or (resetting is not None and resetting.any()):
            self._end_episodes(result, resetting)
            return
        assign(obs, next_obs)
        if self._has_first:
            first[...] = self._has_first = False

    def finish(self) -> Steps | None:
        """`n_steps` of each env, or None if it was asked to stop first."""
        played, decided, self._played, self._decided = self._played, self._decided, [], []
        if len(played) < self._needed:
            return None
        action, extras = self._decision.stacked(decided)
        steps = self._record.stacked(played)._replace(action=action, extras=extras)
        self.can_go_on = True
        if len(played) == self._n_steps:
            return steps
        return _without_idle_steps(steps, np.array(self._idle), self._n_steps)

    def _end_episodes(self, result: VecStep, resetting: np.ndarray | None) -> None:
        first = ended = result.terminated | result.truncated
        if resetting is not None and resetting.any():
            first = ended | resetting
            self._started_at += resetting
            self._needed = self._n_steps + int(np.sum(self._idle, axis=0).max())
        over = true_ends(result.recorded, ended, self._returns)
        infos = [result.reported.get(i, {}) for i in np.flatnonzero(over).tolist()] if result.reported else None
        self._episodes.extend(self._returns[over], self._time - self._started_at[over], infos)
        self._returns[over], self._started_at[over] = 0, self._time
        self._show(result.obs, first)

    def _reset(self, steps_before: int) -> None:
        self._returns[:], self._started_at[:], self._count = 0, self._time, steps_before
        try:
            obs = self.envs.reset_all(int(seed_words(self._seed, 2, steps_before)[0] >> 2))
        except EnvError as error:
            say_when(error, f"step {steps_before:,}")
            raise
        self._show(obs, np.ones(self._n_envs, bool))

    def _show(self, obs: Tree, first: np.ndarray) -> None:
        assign(self.seen.obs, self._spec.encode_observation(obs))
        self.seen.first[...], self.seen.reward[first], self._has_first = first, 0, True
        if not self._record.is_surely_finite():
            self._check("observation", self.seen.obs)

    def _check(self, kind: str, tree: Tree) -> None:
        if (is_bad := not_finite(tree, self._returns)).any():
            raise fault(kind, self._first_index + int(is_bad.argmax()), self._count)


def _without_idle_steps(steps: Steps, idle: np.ndarray, n_steps: int) -> Steps:
    """Each env's first `n_steps` real steps. One that played more is cut there, and the rest is not learned from."""
    times = np.argsort(idle, axis=0, kind="stable")[:n_steps]
    kept = jax.tree.map(lambda x: x[times, np.arange(idle.shape[1])], steps)
    kept.truncated[-1] |= ((~idle).sum(axis=0) > n_steps) & ~kept.terminated[-1]
    return kept

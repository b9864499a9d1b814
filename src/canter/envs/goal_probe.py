"""Takes random steps in a goal env, against which its `compute_reward` and `compute_terminated` are checked."""

from typing import Any, NamedTuple

import jax
import numpy as np

from canter.envs.jax_env import JaxEnv
from canter.envs.vec_env import HostEnvs
from canter.errors import EnvError
from canter.steps import ACHIEVED, DESIRED, Spec, Tree, goal_entries

EPISODES, STEPS = 4, 32
_MOST_PAIRS = 100_000


class Played(NamedTuple):
    """The random steps that were taken, with goals as the env gives them."""

    achieved: np.ndarray
    desired: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    infos: list[dict[str, Any]]


class WithInfo:
    """Wraps a JAX env as one Python env whose `step` returns the whole info."""

    def __init__(self, env: JaxEnv) -> None:
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._env, self._reset, self._step, self._n_keys = env, jax.jit(env.reset), jax.jit(env.step), 0

    def reset(self, *, seed: int | None = None) -> tuple[Tree, dict[str, Any]]:
        (self._state, obs), self._elapsed = self._reset(self._key()), 0
        return jax.device_get(obs), {}

    def step(self, action: Tree) -> tuple[Any, ...]:
        self._state, *outcome = self._step(self._key(), self._state, action)
        obs, reward, terminated, truncated, *info = jax.device_get(outcome)
        self._elapsed += 1
        return obs, reward, terminated, truncated | (self._elapsed == self._env.max_episode_steps), dict(*info)

    def _key(self) -> jax.Array:
        self._n_keys += 1
        return jax.random.key(self._n_keys, impl=self._env.key_impl)


def play(envs: HostEnvs, spec: Spec) -> Played:
    """Take random legal actions, the same ones on every call. Steps in which the env changes the goal are dropped."""
    rng, kept, n_steps = np.random.default_rng(0), [], 0
    for episode in range(-(-EPISODES // envs.n_envs)):
        obs = envs.reset_all(episode * envs.n_envs)
        for _ in range(STEPS):
            idle = np.zeros(envs.n_envs, bool) if envs.resetting is None else envs.resetting.copy()
            goals = goal_entries(obs)[DESIRED].copy()
            step = envs.step(_random_actions(spec, obs, envs.n_envs, rng))
            obs, n_steps = step.obs, n_steps + (~idle).sum()
            for i in np.flatnonzero(~idle).tolist():
                entries = jax.tree.map(lambda x, i=i: x[i].copy(), goal_entries(step.final_obs))
                if np.array_equal(goals[i], entries[DESIRED]):
                    kept.append((entries, step.rewards[i], step.terminated[i], step.infos[i] if step.infos else {}))
    if len(kept) < n_steps / 2:
        raise EnvError("its desired_goal changes in most of its steps, so no one goal could replace it")
    *rows, infos = zip(*kept[: EPISODES * STEPS], strict=True)
    entries, reward, terminated = (jax.tree.map(lambda *x: np.array(x), *column) for column in rows)
    achieved, desired = entries.pop(ACHIEVED), entries.pop(DESIRED)
    _check_goal_is_apart(entries, *(x.reshape(len(x), -1).astype(np.float64) for x in (achieved, desired)))
    return Played(achieved, desired, reward, terminated, list(infos))


def _check_goal_is_apart(others: dict[str, Tree], achieved: np.ndarray, desired: np.ndarray) -> None:
    """Raise if another entry holds a copy of the real goal, which would contradict a relabeled goal."""
    varies = [len(np.unique(column)) > 2 for column in desired.T]  # Bits may agree by chance.
    signs = np.concatenate([x[:, varies] for x in (desired, desired - achieved, achieved - desired)], axis=1)
    signs = signs[:, np.ptp(signs, axis=0) > 0]
    for name, entry in others.items():
        for rows in (x.reshape(len(x), -1, 1) for x in jax.tree.leaves(entry)):
            is_small = rows.shape[1] * signs.shape[1] <= _MOST_PAIRS
            if is_small and (np.abs(rows - signs[:, None]).max(axis=0) <= 1e-5 * np.ptp(signs, axis=0)).any():
                raise EnvError(
                    f"its entry {name!r} holds the desired_goal too, or the way to it, which a new goal would leave "
                    "as it was; keep the goal in desired_goal alone"
                )


def _random_actions(spec: Spec, obs: Tree, n: int, rng: np.random.Generator) -> Tree:
    mask, reals = spec.action_mask(obs), rng.uniform(-1, 1, (n, spec.action_size)).astype(np.float32)
    if spec.action_kind == "continuous":
        return spec.decode_action(reals)
    draws = rng.random((n, sum(spec.action_choices))) + (0 if mask is None else mask)
    parts = np.split(draws, np.cumsum(spec.action_choices, dtype=int), axis=1)[:-1]
    choices = np.array([part.argmax(axis=1) for part in parts], np.int32).reshape(-1, n).T
    return spec.decode_action(choices[:, 0] if spec.action_kind == "discrete" else (choices, reals))

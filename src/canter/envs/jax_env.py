"""Envs written as pure JAX functions, and batches of them that reset themselves."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Space

from canter.envs.infos import SUCCESS, entry_of
from canter.envs.jax_checks import (
    Flaw,
    checked_flags,
    checked_observation,
    first_flaw,
    raise_any,
    single,
    without_legal_action,
)
from canter.envs.vec_env import VecStep, describe_error
from canter.errors import EnvError, RlError
from canter.kernels.xla.one_core import on_one_core
from canter.spaces import has_choices, map_space, split_mask
from canter.steps import Spec, Tree
from canter.stored import stored_as

_SMALL_STATE = 64


def seed_words(*entropy: int) -> np.ndarray:
    """Two uint32 that any change to the whole numbers in `entropy` scrambles."""
    return np.random.SeedSequence(entropy).generate_state(2)


def key_from(words: Any) -> jax.Array:
    """Philox, because on a CPU it fuses into its users, where JAX's default generator runs as a loop of its own."""
    return jax.random.wrap_key_data(words, impl="philox4x32")


class JaxEnv(ABC):
    """One env as pure functions. Observations and actions are in the env's own units, with no batch axis.

    Canter batches it, resets it when an episode ends, and truncates episodes at `max_episode_steps`.
    """

    observation_space: Space
    action_space: Space
    max_episode_steps: int | None = None
    key_impl: str = "threefry2x32"
    """The generator behind the keys. "philox4x32" is faster on a CPU, but `jax.random.poisson` does not take it."""

    @abstractmethod
    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        """Return `(state, observation)`."""

    @abstractmethod
    def step(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Any, ...]:
        """Return `(state, observation, reward, terminated, truncated)`, and then an `info` dict if it has one."""


def gives_undeclared_mask(env: JaxEnv) -> bool:
    """Whether its observations have an "action_mask" entry that its space leaves out."""
    if not has_choices(env.action_space):
        return False
    obs = jax.eval_shape(lambda: _call(env, "reset", 2, key_from(seed_words(0)))[1])
    return split_mask(env.observation_space, obs)[1] is not None


@stored_as("key", "envs", "elapsed")
class BatchState(NamedTuple):
    key: jax.Array
    envs: Tree
    elapsed: jax.Array


class Outcome(NamedTuple):
    """The fields of a `VecStep`, as JAX arrays. `infos` has each reported number of the step, by key."""

    obs: Tree
    rewards: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    final_obs: Tree
    infos: dict[str, jax.Array]


@dataclass(frozen=True)
class JaxEnvBatch:
    """`n_envs` copies of `env`, each reset in the step that ends its episode. Each call also gives any `Flaw`."""

    env: JaxEnv
    n_envs: int
    info_keys: Sequence[str] = ()

    @functools.cached_property
    def spec(self) -> Spec:
        return Spec(self.env.observation_space, self.env.action_space)

    def reported_keys(self, state: BatchState) -> list[str]:
        """Those of an `Outcome`'s `infos`. Only the shapes of `state` are read."""

        def infos(state: BatchState) -> dict[str, jax.Array]:
            envs = jax.tree.map(lambda x: x[0], state.envs)
            dtype = jax.dtypes.canonicalize_dtype
            action = map_space(lambda leaf: jnp.zeros(leaf.shape, dtype(leaf.dtype)), self.env.action_space)
            return self._reported(*_call(self.env, "step", 5, state.key, envs, action)[5:])

        return list(jax.eval_shape(infos, state))

    def reset(self, key: jax.Array) -> tuple[BatchState, Tree, Flaw | None]:
        keys = jax.random.split(key, self.n_envs + 1)
        envs, obs, flaw = jax.vmap(self._reset_one)(keys[1:])
        return BatchState(keys[0], envs, jnp.zeros(self.n_envs, jnp.int32)), obs, flaw

    def step(self, state: BatchState, actions: Tree) -> tuple[BatchState, Outcome, Flaw | None]:
        def keys(first: int, last: int) -> jax.Array:
            return jax.random.split(state.key, 2 * self.n_envs + 1)[first : last + 1]

        n = self.n_envs
        envs, outcome, flaw = jax.vmap(self._step_one)(keys(1, n), state.envs, state.elapsed, actions)
        ended = outcome.terminated | outcome.truncated

        def restarted() -> tuple[Tree, Tree, Flaw | None]:
            return jax.vmap(self._restart_one)(keys(n + 1, 2 * n), ended, envs, outcome.obs)

        def unchanged() -> tuple[Tree, Tree, Flaw | None]:
            no_flaw = jax.tree.map(jnp.zeros_like, jax.eval_shape(restarted)[2])
            return envs, outcome.obs, no_flaw

        # A branch costs more than the reset of a small state does, and on a GPU it waits for the host.
        branches = on_one_core.value and sum(x.size for x in jax.tree.leaves(envs)) > n * _SMALL_STATE
        envs, obs, of_start = jax.lax.cond(ended.any(), restarted, unchanged) if branches else restarted()
        after = BatchState(keys(0, 0)[0], envs, jnp.where(ended, 0, state.elapsed + 1))
        return after, outcome._replace(obs=obs), first_flaw(flaw, of_start)

    def _reset_one(self, key: jax.Array) -> tuple[Tree, Tree, Flaw | None]:
        state, obs = _call(self.env, "reset", 2, key)
        obs, flaw = checked_observation(self.spec, obs)
        return jax.tree.map(strongly_typed, state), obs, first_flaw(flaw, without_legal_action(self.spec, obs))

    def _step_one(
        self, key: jax.Array, state: Tree, elapsed: jax.Array, action: Tree
    ) -> tuple[Tree, Outcome, Flaw | None]:
        stepped, obs, reward, is_over, is_cut, *info = _call(self.env, "step", 5, key, state, action)
        _check_alike(state, stepped)
        stepped = jax.tree.map(lambda old, new: strongly_typed(jnp.asarray(new, old.dtype)), state, stepped)
        reward = single("reward", reward).astype(jnp.float32)
        terminated, truncated, of_flags = checked_flags(is_over, is_cut)
        if self.env.max_episode_steps is not None:
            truncated |= elapsed + 1 >= self.env.max_episode_steps
        obs, of_obs = checked_observation(self.spec, obs)
        stuck = without_legal_action(self.spec, obs)
        flaw = first_flaw(of_flags, of_obs, stuck and stuck.only_if(~(terminated | truncated)))
        return stepped, Outcome(obs, reward, terminated, truncated, obs, self._reported(*info)), flaw

    def _reported(self, info: Any = None) -> dict[str, jax.Array]:
        found = {key: value for key in (*self.info_keys, SUCCESS) if (value := entry_of(info, key)) is not None}
        if missing := [key for key in self.info_keys if key not in found]:
            has = f"has only {list(info)}" if info else "is empty: a JAX env returns it from step, as a sixth value"
            raise EnvError(f"The info key {missing[0]!r} was asked for, but the env's info {has}.")
        numbers = {key: x for key, x in found.items() if not isinstance(x, Mapping | str) and jnp.size(x) == 1}
        if others := [key for key in self.info_keys if key not in numbers]:
            raise EnvError(f"info[{others[0]!r}] must be one number to be reported, got {found[others[0]]!r}.")
        return {key: jnp.asarray(value, jnp.float32).reshape(()) for key, value in numbers.items()}

    def _restart_one(self, key: jax.Array, ended: jax.Array, *current: Tree) -> tuple[Tree, Tree, Flaw | None]:
        *started, flaw = self._reset_one(key)
        state, obs = jax.tree.map(functools.partial(jnp.where, ended), started, list(current))
        return state, obs, flaw and flaw.only_if(ended)


def _call(env: JaxEnv, method: str, n_results: int, key: jax.Array, *arguments: Any) -> tuple[Any, ...]:
    key = jax.random.wrap_key_data(jax.random.key_data(key), impl=env.key_impl)
    try:
        results = tuple(getattr(env, method)(key, *arguments))
        has_info = method == "step" and len(results) == n_results + 1 and isinstance(results[-1], Mapping)
        if len(results) != n_results + has_info:
            raise TypeError(f"it must return {n_results} values, got {len(results)}")
    except RlError:
        raise
    except Exception as error:
        raise EnvError(f"The JAX env failed in {method}: {describe_error(error)}") from error
    return results


def _check_alike(before: Tree, after: Tree) -> None:
    """The loop keeps the state in the form that `reset` gave it, which must not cut a float down to an integer."""

    def form(state: Tree) -> Tree:
        return jax.tree.map(lambda x: f"{jnp.asarray(x).dtype}{list(jnp.shape(x))}", state)

    def fits(old: Any, new: Any) -> bool:
        old, new = jnp.asarray(old), jnp.asarray(new)
        return old.shape == new.shape and (
            jnp.issubdtype(old.dtype, jnp.inexact) or not jnp.issubdtype(new.dtype, jnp.inexact)
        )

    structures = {jax.tree.structure(before), jax.tree.structure(after)}
    if len(structures) > 1 or not jax.tree.all(jax.tree.map(fits, before, after)):
        raise EnvError(f"A JAX env's state must keep its form, but reset gave {form(before)} and step {form(after)}.")


def strongly_typed(x: Any) -> jax.Array:
    """A loop whose carry starts weakly typed, as Python numbers are, would be traced a second time."""
    x = jnp.asarray(x)
    return jax.lax.convert_element_type(x, x.dtype) if getattr(x, "weak_type", False) else x


class HostedJaxEnvs:
    """A JAX env stepped from the host, behind the interface of `VecEnv`."""

    resetting, reset_infos = None, ()

    def __init__(self, env: JaxEnv, n_envs: int, first_index: int = 0, info_keys: Sequence[str] = ()) -> None:
        self.n_envs, self.observation_space, self.action_space = n_envs, env.observation_space, env.action_space
        self.envs: list[Any] = []
        batch = JaxEnvBatch(env, n_envs, info_keys)
        self._reset, self._step = jax.jit(batch.reset), jax.jit(batch.step)
        self._spec, self._first_index = batch.spec, first_index

    def reset_all(self, seed: int | None = None) -> Tree:
        key = self._state.key if seed is None else key_from(seed_words(seed))  # type: ignore[has-type]
        self._state, obs, flaw = self._reset(key)
        raise_any(self._spec, flaw, "reset", self._first_index)
        return jax.device_get(obs)

    def step(self, actions: Tree) -> VecStep:
        self._state, outcome, flaw = self._step(self._state, actions)
        raise_any(self._spec, flaw, "step", self._first_index)
        *fields, infos = jax.device_get(outcome)
        step = VecStep(*fields)
        for index in np.flatnonzero(step.dones).tolist() if infos else ():
            step.reported = {
                **step.reported,
                index: {k: float(x[index]) for k, x in infos.items() if np.isfinite(x[index])},
            }
        return step

    def close(self) -> None:
        """It holds nothing to release."""

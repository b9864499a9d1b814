"""Batches a JAX env, and resets each copy in the step that ends its episode."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from canter.envs.infos import SUCCESS, entry_of, reported_at
from canter.envs.jax_checks import (
    Flaw,
    checked_flags,
    checked_observation,
    first_flaw,
    raise_any,
    single,
    without_legal_action,
)
from canter.envs.jax_env import BatchedJaxEnv, JaxEnv, in_form_of, key_from, seed_words, strongly_typed, where
from canter.envs.start_pool import StartPool
from canter.envs.vec_env import VecStep, describe_error
from canter.errors import EnvError, RlError
from canter.kernels.xla.one_core import on_one_core
from canter.spaces import has_choices, map_space, split_mask
from canter.steps import Spec, Tree
from canter.stored import stored_as

_SMALL_STATE = 64
_CARRY_OVER = 2**31 - 1  # Folded into a key, it gives none that splitting the key does.


def gives_undeclared_mask(env: JaxEnv) -> bool:
    """Whether its observations have an "action_mask" entry that its space leaves out."""
    if not has_choices(env.action_space):
        return False
    obs = jax.eval_shape(lambda: _call(env, "reset", 2, key_from(seed_words(0)))[1])
    return split_mask(env.observation_space, obs)[1] is not None


@stored_as("key", "envs", "elapsed", "pool")
class BatchState(NamedTuple):
    """The state of a batch of JAX envs. An episode whose `elapsed` starts below 0 is truncated on reaching 0."""

    key: jax.Array
    envs: Tree
    elapsed: jax.Array
    pool: StartPool | None = None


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
    """`n_envs` copies of `env`, each reset in the step that ends its episode. Each call also returns any `Flaw`.

    Without `restarts`, an env that does not reset itself stays in its episode's last state.
    """

    env: JaxEnv
    n_envs: int
    info_keys: Sequence[str] = ()
    restarts: bool = True

    @functools.cached_property
    def spec(self) -> Spec:
        return Spec(self.env.observation_space, self.env.action_space)

    def reported_keys(self, state: BatchState) -> list[str]:
        """The keys that an `Outcome`'s `infos` will have. Only the shapes of `state` are read."""

        def infos(state: BatchState) -> dict[str, jax.Array]:
            dtype, space = jax.dtypes.canonicalize_dtype, self.env.action_space
            actions = map_space(lambda leaf: jnp.zeros((self.n_envs, *leaf.shape), dtype(leaf.dtype)), space)
            if isinstance(self.env, BatchedJaxEnv):
                return self._step_all(state, actions)[1].infos
            envs, action = jax.tree.map(lambda x: x[0], (state.envs, actions))
            return self._reported(*_call(self.env, "step", 5, state.key, envs, action)[5:])

        return list(jax.eval_shape(infos, state))

    def reset(self, key: jax.Array) -> tuple[BatchState, Tree, Flaw | None]:
        def start(key: jax.Array) -> tuple[Tree, Tree, Tree, Flaw | None]:
            state, obs = self._reset_one(key)
            return state, obs if is_pooled else None, *self._checked_start(obs)

        keys, pool = jax.random.split(key, self.n_envs + 1), None
        is_pooled = self.env.costly_reset and self.restarts
        if isinstance(self.env, BatchedJaxEnv):
            envs, obs = _call(self.env, "reset_all", 2, keys[1], self.n_envs)
            envs = jax.tree.map(strongly_typed, envs)
            obs, flaw = jax.vmap(self._checked_start)(self._one_for_each("observations", obs))
        else:
            envs, as_given, obs, flaw = jax.vmap(start)(keys[1:])
            if is_pooled:
                as_given = jax.tree.map(strongly_typed, as_given)
                pool = StartPool.spent(jax.random.fold_in(key, _CARRY_OVER), (envs, as_given))
        return BatchState(keys[0], envs, jnp.zeros(self.n_envs, jnp.int32), pool), obs, flaw

    def refilled(self, state: BatchState) -> BatchState:
        """`state` with its pool of start states topped up, if it has a pool."""
        return state if state.pool is None else state._replace(pool=state.pool.refilled(self._reset_one))

    def step(self, state: BatchState, actions: Tree) -> tuple[BatchState, Outcome, Flaw | None]:
        if isinstance(self.env, BatchedJaxEnv):
            return self._step_all(state, actions)

        def keys(first: int, last: int) -> jax.Array:
            return jax.random.split(state.key, 2 * self.n_envs + 1)[first : last + 1]

        n, pool = self.n_envs, state.pool
        envs, outcome, flaw = jax.vmap(self._step_one)(keys(1, n), state.envs, state.elapsed, actions)
        ended = outcome.terminated | outcome.truncated

        def restarted() -> tuple[Tree, Tree, Flaw | None]:
            starts = None if pool is None else pool.next_for(ended)
            return jax.vmap(self._restart_one)(keys(n + 1, 2 * n), ended, starts, envs, outcome.obs)

        def unchanged() -> tuple[Tree, Tree, Flaw | None]:
            no_flaw = jax.tree.map(jnp.zeros_like, jax.eval_shape(restarted)[2])
            return envs, outcome.obs, no_flaw

        # A branch costs more than the reset of a small state does, and on a GPU it waits for the host.
        if self.restarts and on_one_core.value and sum(x.size for x in jax.tree.leaves(envs)) > n * _SMALL_STATE:
            envs, obs, of_start = jax.lax.cond(ended.any(), restarted, unchanged)
        else:
            envs, obs, of_start = restarted() if self.restarts else (envs, outcome.obs, None)
        after = BatchState(keys(0, 0)[0], envs, jnp.where(ended, 0, state.elapsed + 1), pool and pool.after(ended))
        return after, outcome._replace(obs=obs), first_flaw(flaw, of_start)

    def _step_all(self, state: BatchState, actions: Tree) -> tuple[BatchState, Outcome, Flaw | None]:
        def checked(obs: Tree, final_obs: Tree, reward: Any, is_over: Any, is_cut: Any, info: Any) -> Any:
            ended = jnp.logical_or(single("terminated", is_over), single("truncated", is_cut))
            if jax.tree.map(jnp.shape, final_obs) != jax.tree.map(jnp.shape, obs):
                raise EnvError("The final observations from step_all must have the form of its observations.")
            outcome, flaw = self._outcome(None, where(ended, final_obs, obs), reward, is_over, is_cut, info)
            obs, of_start = self._checked_start(obs)
            return outcome._replace(obs=obs), first_flaw(flaw, of_start)

        key, step_key = jax.random.split(state.key)
        envs, obs, rewards, is_over, is_cut, final_obs, *info = _call(
            self.env, "step_all", 6, step_key, state.envs, actions
        )
        # One number may stand for every env, as in `truncated=False`.
        numbers = rewards, is_over, is_cut, self._asked_for(*info)
        numbers = jax.tree.map(lambda x: x if jnp.ndim(x) else jnp.full(self.n_envs, x), numbers)
        names = "observations", "final observations", "rewards", "terminated", "truncated", "info"
        outcome, flaw = jax.vmap(checked)(*map(self._one_for_each, names, (obs, final_obs, *numbers)))
        elapsed = jnp.where(outcome.terminated | outcome.truncated, 0, state.elapsed + 1)
        return BatchState(key, in_form_of(state.envs, envs), elapsed), outcome, flaw

    def _one_for_each(self, name: str, tree: Tree) -> Tree:
        for shape in map(jnp.shape, jax.tree.leaves(tree)):
            if shape[:1] != (self.n_envs,):
                raise EnvError(
                    f"A BatchedJaxEnv's {name} must be [n_envs, ...], with n_envs={self.n_envs}; got {shape}."
                )
        return tree

    def _reset_one(self, key: jax.Array) -> tuple[Tree, Tree]:
        state, obs = _call(self.env, "reset", 2, key)
        return jax.tree.map(strongly_typed, state), obs

    def _checked_start(self, obs: Tree) -> tuple[Tree, Flaw | None]:
        obs, flaw = checked_observation(self.spec, obs)
        return obs, first_flaw(flaw, without_legal_action(self.spec, obs))

    def _step_one(
        self, key: jax.Array, state: Tree, elapsed: jax.Array, action: Tree
    ) -> tuple[Tree, Outcome, Flaw | None]:
        stepped, *results = _call(self.env, "step", 5, key, state, action)
        return in_form_of(state, stepped), *self._outcome(elapsed, *results)

    def _outcome(
        self, elapsed: jax.Array | None, obs: Tree, reward: Any, is_over: Any, is_cut: Any, info: Any = None
    ) -> tuple[Outcome, Flaw | None]:
        reward = single("reward", reward).astype(jnp.float32)
        terminated, truncated, of_flags = checked_flags(is_over, is_cut)
        if elapsed is not None and self.env.max_episode_steps is not None:
            truncated |= (elapsed + 1 >= self.env.max_episode_steps) | (elapsed == -1)
        obs, of_obs = checked_observation(self.spec, obs)
        stuck = without_legal_action(self.spec, obs)
        flaw = first_flaw(of_flags, of_obs, stuck and stuck.only_if(~(terminated | truncated)))
        return Outcome(obs, reward, terminated, truncated, obs, self._reported(info)), flaw

    def _asked_for(self, info: Any = None) -> dict[str, Any]:
        found = {key: value for key in (*self.info_keys, SUCCESS) if (value := entry_of(info, key)) is not None}
        if missing := [key for key in self.info_keys if key not in found]:
            has = f"has only {list(info)}" if info else "is empty: a JAX env returns it from step, as a sixth value"
            raise EnvError(f"The info key {missing[0]!r} was asked for, but the env's info {has}.")
        return found

    def _reported(self, info: Any = None) -> dict[str, jax.Array]:
        found = self._asked_for(info)
        numbers = {key: x for key, x in found.items() if not isinstance(x, Mapping | str) and jnp.size(x) == 1}
        if others := [key for key in self.info_keys if key not in numbers]:
            raise EnvError(f"info[{others[0]!r}] must be one number to be reported, got {found[others[0]]!r}.")
        return {key: jnp.asarray(value, jnp.float32).reshape(()) for key, value in numbers.items()}

    def _restart_one(
        self, key: jax.Array, ended: jax.Array, start: Tree, last: Tree, last_obs: Tree
    ) -> tuple[Tree, Tree, Flaw | None]:
        start = start or self._reset_one(key)
        state, obs = _call(self.env, "carry_over", 2, jax.random.fold_in(key, _CARRY_OVER), last, *start)
        obs, flaw = self._checked_start(obs)
        state, obs = where(ended, (in_form_of(last, state, "carry_over"), obs), (last, last_obs))
        return state, obs, flaw and flaw.only_if(ended)


def _call(env: JaxEnv, method: str, n_results: int, key: jax.Array, *arguments: Any) -> tuple[Any, ...]:
    key = jax.random.wrap_key_data(jax.random.key_data(key), impl=env.key_impl)
    try:
        results = tuple(getattr(env, method)(key, *arguments))
        has_info = method.startswith("step") and len(results) == n_results + 1 and isinstance(results[-1], Mapping)
        if len(results) != n_results + has_info:
            raise TypeError(f"it must return {n_results} values, got {len(results)}")
    except RlError:
        raise
    except Exception as error:
        raise EnvError(f"The JAX env failed in {method}: {describe_error(error)}") from error
    return results


class HostedJaxEnvs:
    """A JAX env stepped from the host, behind the interface of `VecEnv`."""

    resetting, reset_infos = None, ()

    def __init__(
        self, env: JaxEnv, n_envs: int, first_index: int = 0, info_keys: Sequence[str] = (), restarts: bool = True
    ) -> None:
        self.n_envs, self.observation_space, self.action_space = n_envs, env.observation_space, env.action_space
        self.envs: list[Any] = []
        batch = JaxEnvBatch(env, n_envs, info_keys, restarts)
        self._reset = jax.jit(batch.reset)
        self._step = jax.jit(lambda state, actions: batch.step(batch.refilled(state), actions))
        self._spec, self._first_index = batch.spec, first_index

    @property
    def states(self) -> Tree:
        """The envs' own, on the host."""
        return jax.device_get(self._state.envs)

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
        step.reported = reported_at(step.dones, infos)
        return step

    def close(self) -> None:
        """It holds nothing to release."""

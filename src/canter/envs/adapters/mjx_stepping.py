"""Compiles a Playground env's `reset` and `step`, keeping only the parts of its state that they need."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from canter.envs.jax_env import in_form_of, strongly_typed
from canter.steps import Tree
from canter.training.jax_internals import pruned

DRAWN = ("qpos", "qvel", "mocap_pos", "mocap_quat")
PHYSICS = "physics"
"""The name of these calls in a traced program."""


class Stepping:
    """A Playground env's compiled `reset` and `step`, on a pruned state.

    `reset(rng)` gives `(state, sums)`, where `sums` are the totals of the state's metrics over the episode so far.
    `step((state, sums), action)` gives the next such pair, and the reward of all `action_repeat` steps.

    Most of MJX's `Data` is recomputed in each step. So `state.data` is only a dict of the arrays that a later step or a
    renderer reads. The rest is never stored, copied at a reset, or computed where nothing needs it.
    """

    def __init__(self, env: Any, action_repeat: int) -> None:
        self._env, self._repeat = env, action_repeat
        # An NVIDIA GPU would otherwise multiply in TF32, which is too coarse for the constraint solver.
        with jax.default_matmul_precision("highest"):
            start, self._whole = jax.make_jaxpr(self._started, return_shape=True)(jax.random.PRNGKey(0))
            step = jax.make_jaxpr(self._stepped)(self._whole, jnp.zeros(env.action_size, jnp.float32))
        self.obs = self._whole[0].obs
        self._is_mjx = hasattr(env, "mj_model") and hasattr(self._whole[0], "data")
        self._names = [
            _name_in_data(path) if self._is_mjx else None for path, _ in jax.tree.leaves_with_path(self._whole)
        ]
        self._kept = [name is None or name in DRAWN for name in self._names]
        while True:
            step_on_kept, read = pruned(step, [*self._kept, True])
            if (kept := [a or b for a, b in zip(self._kept, read, strict=False)]) == self._kept:
                break
            self._kept = kept
        # Each is traced once, which takes seconds, though a run has several programs that contain it.
        self.reset = _jitted(self._reset, *pruned(start, self._kept))
        self.step = _jitted(self._step, step_on_kept, read)

    def motion(self, state: Any) -> Tree:
        """MJX's positions and velocities, if it has any."""
        return [state.data.get(name) for name in ("qpos", "qvel") if self._is_mjx]

    def _reset(self, start: Callable[..., Any], read: list[bool], rng: jax.Array) -> Tree:
        return self._from_kept(start(*itertools.compress([rng], read)))

    def _step(self, step: Callable[..., Any], read: list[bool], state: Tree, action: jax.Array) -> Any:
        data, others = (state[0].data, (state[0].replace(data=None), state[1])) if self._is_mjx else ({}, state)
        others = iter(jax.tree.leaves(others))
        arrays = [next(others) if name is None else data.get(name) for name in self._names]
        *kept, reward = step(*itertools.compress([*arrays, jnp.asarray(action, jnp.float32)], read))
        return self._from_kept(kept), reward

    def _from_kept(self, arrays: list[jax.Array]) -> Tree:
        named = list(zip(itertools.compress(self._names, self._kept), arrays, strict=True))
        state, sums = self._whole
        structure = jax.tree.structure((state.replace(data=None) if self._is_mjx else state, sums))
        state, sums = jax.tree.unflatten(structure, [x for name, x in named if name is None])
        return state.replace(data={name: x for name, x in named if name is not None}) if self._is_mjx else state, sums

    def _started(self, rng: jax.Array) -> Tree:
        # An env may start a metric, or an entry of its info, as Python's 0, and then give it fractions.
        state = jax.tree.map(jnp.asarray, self._env.reset(rng))
        info, metrics = state.info, jax.tree.map(lambda x: x.astype(jnp.float32), state.metrics)
        if any(map(_is_python_int, jax.tree.leaves(info))):
            later = jax.eval_shape(self._env.step, state, jnp.zeros(self._env.action_size)).info
            info = jax.tree.map(lambda x, y: x.astype(y.dtype) if _is_python_int(x) else x, info, later)
        state = jax.tree.map(strongly_typed, state.replace(info=info, metrics=metrics))
        return state, jax.tree.map(jnp.zeros_like, state.metrics)

    def _stepped(self, state: Tree, action: jax.Array) -> tuple[Tree, jax.Array]:
        def once(state: Tree) -> Tree:
            before, sums = state
            after = self._env.step(jax.tree.map(lambda x: x, before), action)  # It edits the dicts that it is given.
            after = in_form_of(before, after)
            return after, jax.tree.map(jnp.add, sums, after.metrics)

        def repeat(carry: tuple[Tree, jax.Array], _: None) -> tuple[tuple[Tree, jax.Array], jax.Array]:
            state, is_over = carry
            state = jax.tree.map(functools.partial(jnp.where, is_over), state, once(state))
            return (state, state[0].done != 0), jnp.where(is_over, 0, state[0].reward)

        if self._repeat == 1:
            state = once(state)
            return state, state[0].reward
        (state, _), rewards = jax.lax.scan(repeat, (state, jnp.array(False)), length=self._repeat)
        return state, rewards.sum()


def _is_python_int(x: jax.Array) -> bool:
    return getattr(x, "weak_type", False) and jnp.issubdtype(x.dtype, jnp.integer)


def _jitted(fn: Callable[..., Any], *given: Any) -> Any:
    def call(*arguments: Any) -> Any:
        return fn(*given, *arguments)

    call.__name__ = PHYSICS
    return jax.jit(call)


def _name_in_data(path: tuple[Any, ...]) -> str | None:
    """The name within `state.data` of a leaf of `(state, sums)`, or None if the leaf is elsewhere."""
    name = functools.partial(jax.tree_util.keystr, simple=True, separator=".")
    return name(path[2:]) if name(path[:2]) == "0.data" else None

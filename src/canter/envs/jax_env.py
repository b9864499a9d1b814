"""Envs written as pure JAX functions."""

import functools
from abc import ABC, abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Space

from canter.errors import EnvError
from canter.steps import Tree


def seed_words(*entropy: int) -> np.ndarray:
    """Two uint32 that any change to the whole numbers in `entropy` scrambles."""
    return np.random.SeedSequence(entropy).generate_state(2)


def key_from(words: Any) -> jax.Array:
    """Philox, because on a CPU it fuses into its users, where JAX's default generator runs as a loop of its own."""
    return jax.random.wrap_key_data(words, impl="philox4x32")


def key_like(old: jax.Array, key: jax.Array) -> jax.Array:
    """`key`, typed or as its two words, to take the place of one that an env keeps. Anything else stays."""
    words = jax.random.key_data(key)
    return next((new for new in (key, words) if (new.shape, new.dtype) == (old.shape, old.dtype)), old)


class JaxEnv(ABC):
    """One env as pure functions. Observations and actions are in the env's own units, with no batch axis.

    Canter batches it, resets it when an episode ends, and truncates episodes at `max_episode_steps`.
    """

    observation_space: Space
    action_space: Space
    max_episode_steps: int | None = None
    key_impl: str = "threefry2x32"
    """The generator behind the keys. "philox4x32" is faster on a CPU, but `jax.random.poisson` does not take it."""
    costly_reset: bool = False
    """Whether to compute starts ahead, one for each episode. Otherwise every step may compute one for every env."""
    render_fps: float = 30

    @abstractmethod
    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        """Return `(state, observation)`."""

    @abstractmethod
    def step(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Any, ...]:
        """Return `(state, observation, reward, terminated, truncated)`, and then an `info` dict if it has one."""

    def carry_over(self, key: jax.Array, last: Tree, state: Tree, obs: Tree) -> tuple[Tree, Tree]:
        """Return the `(state, observation)` that follow an episode which ended in the state `last`.

        `state` and `obs` are from `reset`. Override it to keep something, such as a curriculum's level.
        """
        return state, obs

    def render(self, state: Tree) -> np.ndarray:
        """Return `[height, width, 3]` bytes, for a video. It is not compiled."""
        raise NotImplementedError


class BatchedJaxEnv(JaxEnv):
    """Envs that batch, truncate and reset themselves. All but the state, which has any form, is `[n_envs, ...]`."""

    @abstractmethod
    def reset_all(self, key: jax.Array, n_envs: int) -> tuple[Tree, Tree]:
        """Return `(state, observations)`."""

    @abstractmethod
    def step_all(self, key: jax.Array, state: Tree, actions: Tree) -> tuple[Any, ...]:
        """Return `(state, observations, rewards, terminated, truncated, final_observations)`, and then any `info`.

        Where an episode ends, `observations` has the next one's first, and `final_observations` its own last.
        Elsewhere `final_observations` is not read.
        """

    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        """A batch of one."""
        state, obs = self.reset_all(key, 1)
        return state, jax.tree.map(lambda x: x[0], obs)

    def step(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Any, ...]:
        state, *results = self.step_all(key, state, jax.tree.map(lambda x: jnp.asarray(x)[None], action))
        obs, reward, terminated, truncated, final_obs, *info = jax.tree.map(lambda x: x[0], results)
        return (
            state,
            where(jnp.logical_or(terminated, truncated), final_obs, obs),
            reward,
            terminated,
            truncated,
            *info,
        )


def where(condition: jax.Array, first: Tree, second: Tree) -> Tree:
    return jax.tree.map(functools.partial(jnp.where, condition), first, second)


def in_form_of(before: Tree, after: Tree, method: str = "step") -> Tree:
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
        raise EnvError(
            f"A JAX env's state must keep its form, but reset gave {form(before)} and {method} {form(after)}."
        )
    return jax.tree.map(lambda old, new: strongly_typed(jnp.asarray(new, old.dtype)), before, after)


def strongly_typed(x: Any) -> jax.Array:
    """A loop whose carry starts weakly typed, as Python numbers are, would be traced a second time."""
    x = jnp.asarray(x)
    return jax.lax.convert_element_type(x, x.dtype) if getattr(x, "weak_type", False) else x

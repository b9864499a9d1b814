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
    """Hash the integers in `entropy` to two uint32 words."""
    return np.random.SeedSequence(entropy).generate_state(2)


def key_from(words: Any) -> jax.Array:
    """A Philox key. On a CPU Philox fuses with the code that uses it, where JAX's default runs as its own loop."""
    return jax.random.wrap_key_data(words, impl="philox4x32")


def key_like(old: jax.Array, key: jax.Array) -> jax.Array:
    """`key` in the form of `old`, which is a typed key or its two words. If `old` is neither, it is returned."""
    words = jax.random.key_data(key)
    return next((new for new in (key, words) if (new.shape, new.dtype) == (old.shape, old.dtype)), old)


class JaxEnv(ABC):
    """Base class for an env written as pure JAX functions, which compiles into one program with the learner.

    Set the two spaces, and write `reset` and `step` for a single env: observations and actions are in the env's own
    units, with no batch axis. Canter batches the env with `jax.vmap`, resets it when an episode ends, and truncates
    episodes at `max_episode_steps`. Keep everything that changes in the state, which is any pytree of arrays.

    Attributes:
        observation_space: The Gymnasium space of an observation.
        action_space: The Gymnasium space of an action.
        max_episode_steps: The number of steps after which an episode is truncated, or None for no time limit.
        key_impl: The random generator of the keys that the methods receive. "philox4x32" is faster on a CPU than the
            default, but `jax.random.poisson` does not accept it.
        costly_reset: Set it to True if `reset` is expensive. Canter then computes start states ahead of time, one for
            each episode. Otherwise every step may compute a reset for every env, and keep those that it needs.
        render_fps: The frame rate of videos made from `render`.
    """

    observation_space: Space
    action_space: Space
    max_episode_steps: int | None = None
    key_impl: str = "threefry2x32"
    costly_reset: bool = False
    render_fps: float = 30

    @abstractmethod
    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        """Start an episode.

        To accept the Trainer's `reset_options`, add a parameter named `options`.

        Args:
            key: A JAX random key.

        Returns:
            `(state, observation)`, the episode's first state and first observation.
        """

    @abstractmethod
    def step(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Any, ...]:
        """Take one step. Do not reset the env here when the episode ends: Canter does that.

        Args:
            key: A JAX random key, new in every step.
            state: The state from `reset` or from the previous step.
            action: An action in `action_space`.

        Returns:
            `(state, observation, reward, terminated, truncated)`, optionally followed by an `info` dict, from which
            `info_keys` and `is_success` are read. The new state must have the same structure, shapes and dtypes as the
            old one. The reward and the two flags are scalars.
        """

    def carry_over(self, key: jax.Array, last: Tree, state: Tree, obs: Tree) -> tuple[Tree, Tree]:
        """Adjust a new episode's start, given the state in which the previous episode ended.

        Override this method to keep something across a reset, such as a curriculum's level. By default it changes
        nothing. It may be computed in every step, so keep it cheap. An env's first episode, and so each episode of an
        evaluation, starts from `reset` alone.

        Args:
            key: A JAX random key.
            last: The final state of the episode that ended.
            state: The state that `reset` returned for the new episode.
            obs: The observation that `reset` returned for the new episode.

        Returns:
            `(state, observation)`, from which the new episode starts.
        """
        return state, obs

    def render(self, state: Tree) -> np.ndarray:
        """Draw one frame of a video. Override this method to record videos; it is not compiled.

        Args:
            state: The state to draw.

        Returns:
            An RGB image, as a `uint8` array of shape `[height, width, 3]`.
        """
        raise NotImplementedError


class BatchedJaxEnv(JaxEnv):
    """Base class for a JAX env that steps and resets a whole batch of envs itself.

    Use it instead of `JaxEnv` if the envs share state, or if your simulator is already batched. Write `reset_all` and
    `step_all`. The spaces are those of one env, and the state is one pytree of any form for the whole batch. All other
    arrays have a leading axis of `n_envs`.

    The env must apply its own time limit, stack its own frames, and declare any action mask in its observation space.
    Setting `max_episode_steps` or `costly_reset`, overriding `carry_over`, or training with `frame_stack` or reset
    options raises `EnvError`.
    """

    @abstractmethod
    def reset_all(self, key: jax.Array, n_envs: int) -> tuple[Tree, Tree]:
        """Start an episode in every env.

        Args:
            key: One JAX random key for the whole batch.
            n_envs: The number of envs, as a Python integer.

        Returns:
            `(state, observations)`, where the observations are `[n_envs, ...]`.
        """

    @abstractmethod
    def step_all(self, key: jax.Array, state: Tree, actions: Tree) -> tuple[Any, ...]:
        """Take one step in every env, and reset each env whose episode ends.

        Args:
            key: One JAX random key for the whole batch, new in every step.
            state: The state from `reset_all` or from the previous step.
            actions: The actions, `[n_envs, ...]`.

        Returns:
            `(state, observations, rewards, terminated, truncated, final_observations)`, optionally followed by an
            `info` dict of `[n_envs]` arrays. For an env whose episode ended, `observations` holds the first observation
            of the next episode, and `final_observations` the last one of the episode that ended. The other rows of
            `final_observations` are ignored.
        """

    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        """Start an episode in a batch of one env, by calling `reset_all`.

        Args:
            key: A JAX random key.

        Returns:
            `(state, observation)`, where the observation has no batch axis.
        """
        state, obs = self.reset_all(key, 1)
        return state, jax.tree.map(lambda x: x[0], obs)

    def step(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Any, ...]:
        """Take one step in a batch of one env, by calling `step_all`.

        Args:
            key: A JAX random key.
            state: The state from `reset` or from the previous step.
            action: One action, with no batch axis.

        Returns:
            The same values as `JaxEnv.step`. If the episode ends, the observation is its final one.
        """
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
    """`after` cast to the dtypes of `before`. Raises if the shapes differ, or a float would become an integer."""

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
    """`x` without JAX's weak type. A loop whose carry starts weakly typed would be traced a second time."""
    x = jnp.asarray(x)
    return jax.lax.convert_element_type(x, x.dtype) if getattr(x, "weak_type", False) else x

"""A JAX env as a run uses it: with its undeclared action mask, reset options, or stacked frames."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from canter.envs.frame_stack import map_frames, stacked_space
from canter.envs.jax_env import JaxEnv
from canter.envs.masks import spec_of
from canter.errors import EnvError
from canter.spaces import split_mask
from canter.steps import Tree, with_mask


class _Wrapper(JaxEnv):
    def __init__(self, env: JaxEnv) -> None:
        self.env, self.max_episode_steps, self.key_impl = env, env.max_episode_steps, env.key_impl
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def step(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Any, ...]:
        return self.env.step(key, state, action)


class WithOptions(_Wrapper):
    def __init__(self, env: JaxEnv, options: Mapping[str, Any]) -> None:
        super().__init__(env)
        self._options = options
        if "options" not in inspect.signature(env.reset).parameters:
            raise EnvError(f"Reset options were given, but {type(env).__name__}.reset has no parameter `options`.")

    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        return self.env.reset(key, options=dict(self._options))  # type: ignore[call-arg]


class MaskDeclared(_Wrapper):
    """With the observations that a Python env has when its mask comes in its info."""

    def __init__(self, env: JaxEnv) -> None:
        super().__init__(env)
        self.observation_space = spec_of(env, True).observation_space

    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        state, obs = self.env.reset(key)
        return state, with_mask(*split_mask(self.env.observation_space, obs))

    def step(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Any, ...]:
        state, obs, *rest = self.env.step(key, state, action)
        return state, with_mask(*split_mask(self.env.observation_space, obs)), *rest


class StackedFrames(_Wrapper):
    def __init__(self, env: JaxEnv, n_frames: int) -> None:
        super().__init__(env)
        self._n_frames, self.observation_space = n_frames, stacked_space(env.observation_space, n_frames)

    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        state, obs = self.env.reset(key)
        stack = map_frames(lambda _, x: jnp.stack([jnp.asarray(x)] * self._n_frames), self.observation_space, obs)
        return (state, stack), stack

    def step(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Any, ...]:
        def pushed(_: Any, frame: Any, old: jax.Array) -> jax.Array:
            return jnp.concatenate([old[1:], jnp.asarray(frame)[None]])

        inner, obs, *rest = self.env.step(key, state[0], action)
        stack = map_frames(pushed, self.observation_space, obs, state[1])
        return (inner, stack), stack, *rest

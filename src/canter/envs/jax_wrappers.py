"""Wrappers that a run puts around a JAX env: for an undeclared action mask, reset options, and frame stacking."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canter.envs.frame_stack import map_frames, stacked_space
from canter.envs.jax_env import BatchedJaxEnv, JaxEnv
from canter.envs.masks import spec_of
from canter.errors import EnvError
from canter.spaces import MASK, split_mask
from canter.steps import UNMASKED, Tree, with_mask


class _Wrapper(JaxEnv):
    def __init__(self, env: JaxEnv, if_batched: str) -> None:
        if isinstance(env, BatchedJaxEnv):
            raise EnvError(f"{type(env).__name__} resets itself, so {if_batched}.")
        self.costly_reset, self.render_fps = env.costly_reset, env.render_fps
        self.env, self.max_episode_steps, self.key_impl = env, env.max_episode_steps, env.key_impl
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def step(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Any, ...]:
        return self.env.step(key, state, action)

    def carry_over(self, key: jax.Array, last: Tree, state: Tree, obs: Tree) -> tuple[Tree, Tree]:
        return self.env.carry_over(key, last, state, obs)

    def render(self, state: Tree) -> np.ndarray:
        return self.env.render(state)


class WithOptions(_Wrapper):
    """Passes `options` to every `reset`."""

    def __init__(self, env: JaxEnv, options: Mapping[str, Any]) -> None:
        super().__init__(env, "it gets no reset options. Give them to its class, with env_kwargs")
        self._options = options
        if "options" not in inspect.signature(env.reset).parameters:
            raise EnvError(f"Reset options were given, but {type(env).__name__}.reset has no parameter `options`.")

    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        return self.env.reset(key, options=dict(self._options))  # type: ignore[call-arg]


class MaskDeclared(_Wrapper):
    """Declares an undeclared action mask, so observations match those of a Python env with a mask in its info."""

    def __init__(self, env: JaxEnv) -> None:
        super().__init__(env, f"its observation space must be a Dict that declares its {MASK!r}")
        self.observation_space = spec_of(env, True).observation_space

    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        state, obs = self.env.reset(key)
        return state, with_mask(*split_mask(self.env.observation_space, obs))

    def step(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Any, ...]:
        state, obs, *rest = self.env.step(key, state, action)
        return state, with_mask(*split_mask(self.env.observation_space, obs)), *rest

    def carry_over(self, key: jax.Array, last: Tree, state: Tree, obs: Tree) -> tuple[Tree, Tree]:
        given = jax.eval_shape(self.env.reset, key)[1]
        names, unmasked = given.keys() - {MASK}, split_mask(self.env.observation_space, given)[0]
        is_nested = any(unmasked is given[name] for name in names)
        entries = dict.fromkeys(names, obs[UNMASKED]) if is_nested else obs[UNMASKED]
        state, obs = self.env.carry_over(key, last, state, {**entries, MASK: obs[MASK]})
        return state, with_mask(*split_mask(self.env.observation_space, obs))


class StackedFrames(_Wrapper):
    """Stacks the last `n_frames` observations. The state is the inner env's state and the stack."""

    def __init__(self, env: JaxEnv, n_frames: int) -> None:
        super().__init__(env, "it must stack its own frames. Leave out frame_stack")
        self._n_frames, self.observation_space = n_frames, stacked_space(env.observation_space, n_frames)

    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        return self._first_stack(*self.env.reset(key))

    def carry_over(self, key: jax.Array, last: Tree, state: Tree, obs: Tree) -> tuple[Tree, Tree]:
        frame = map_frames(lambda _, x: x[0], self.observation_space, obs)
        return self._first_stack(*self.env.carry_over(key, last[0], state[0], frame))

    def render(self, state: Tree) -> np.ndarray:
        return self.env.render(state[0])

    def _first_stack(self, state: Tree, obs: Tree) -> tuple[Tree, Tree]:
        stack = map_frames(lambda _, x: jnp.stack([jnp.asarray(x)] * self._n_frames), self.observation_space, obs)
        return (state, stack), stack

    def step(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Any, ...]:
        def pushed(_: Any, frame: Any, old: jax.Array) -> jax.Array:
            return jnp.concatenate([old[1:], jnp.asarray(frame)[None]])

        inner, obs, *rest = self.env.step(key, state[0], action)
        stack = map_frames(pushed, self.observation_space, obs, state[1])
        return (inner, stack), stack, *rest

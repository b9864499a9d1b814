"""Jumanji's envs as `JaxEnv`s."""

import copy
import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.envs.adapters.base import Adapted, name_of
from canter.envs.identity.suites import record_arguments
from canter.envs.jax_env import JaxEnv, key_like
from canter.errors import EnvError, unknown_name
from canter.spaces import MASK
from canter.steps import Tree

_FOR_TRAINING = ("AutoResetWrapper", "VmapAutoResetWrapper", "VmapWrapper")  # Canter does the work of these.


def jumanji_named(name: str) -> Callable[..., Any]:
    import jumanji

    if name not in (known := sorted(jumanji.registered_environments())):
        raise EnvError(str(unknown_name("Jumanji env", name, known)))
    return functools.partial(_make, name)


def _make(name: str, /, **arguments: Any) -> Any:
    import jumanji

    env = jumanji.make(name, **arguments)
    defaults = {key: parameter.default for key, parameter in inspect.signature(type(env)).parameters.items()}
    record_arguments(env, arguments, defaults | jumanji.registration._REGISTRY[name].kwargs)
    return env


def adapt_jumanji(env: Any) -> Adapted | None:
    if getattr(sys.modules.get("jumanji"), "Environment", None) not in type(env).__mro__:
        return None
    while _is_for_training(env):
        env = env._env
    if inner := next(filter(_is_for_training, _layers(env)), None):
        raise EnvError(
            f"{name_of(env)} is wrapped in {type(inner).__name__}, which Canter cannot take off. Canter batches and "
            "resets envs itself, so leave that wrapper out."
        )
    return Adapted(name_of(env), jax_env=JumanjiEnv(env))


def _is_for_training(env: Any) -> bool:
    return type(env).__module__ == "jumanji.wrappers" and type(env).__name__ in _FOR_TRAINING


def _layers(env: Any) -> Iterator[Any]:
    yield env
    if env.unwrapped is not env:
        yield from _layers(env._env)


def _copy_with(env: Any, **attributes: Any) -> Any:
    """A copy, in the same wrappers, whose innermost env has other attributes."""
    is_wrapper, env = env.unwrapped is not env, copy.copy(env)
    vars(env).update({"_env": _copy_with(env._env, **attributes)} if is_wrapper else attributes)
    return env


class JumanjiEnv(JaxEnv):
    """A Jumanji env as a `JaxEnv`. If the env has several agents, one policy acts for all of them."""

    costly_reset = True
    render_fps = 5

    def __init__(self, env: Any) -> None:
        self.env, name = env, name_of(env)
        if env.reward_spec.shape and not type(env.unwrapped).__module__.startswith("jumanji."):  # Its own cooperate.
            raise EnvError(
                f"{name} gives a reward for each agent. If they cooperate, wrap it in Jumanji's MultiToSingleWrapper."
            )
        self.observation_space = _observation_space(env.observation_spec)
        entries = getattr(self.observation_space, "spaces", {})
        self._action_dtype = env.action_spec.dtype
        self._joint_shape: tuple[int, ...] | None = None
        self.action_space = _action_space(name, env.action_spec)
        self._mask_shape: tuple[int, ...] | None = None
        if MASK in entries and not isinstance(self.action_space, spaces.Box):
            self._read_mask(name, entries[MASK].shape)
            entries[MASK] = spaces.MultiBinary(math.prod(entries[MASK].shape))
        # Most of Jumanji's envs call their time limit a termination. This one says if the episode would have gone on.
        limit = vars(env.unwrapped).get("time_limit")
        self._given_longer = _copy_with(env, time_limit=limit + 1) if limit else None

    def _read_mask(self, name: str, shape: tuple[int, ...]) -> None:
        """Set the action space from the mask's shape: a row for each part, or an entry for each combination."""
        space: Any = self.action_space
        sizes = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        is_joint = sizes.ndim == 1 and shape == tuple(sizes)
        sizes = sizes - (name == "MultiCVRP")  # Its spec has one action more than the env.
        has_rows = bool(shape) and shape[:-1] == sizes.shape and bool(np.all(sizes == shape[-1]))
        if np.any(space.start) or is_joint == has_rows:
            raise EnvError(
                f"{name} has an {MASK} of shape {shape} for the actions {space}, and Canter cannot tell which entry "
                "stands for which action. Give it one DiscreteArray of actions, and a flat mask."
            )
        self._joint_shape, self._mask_shape = (shape, (math.prod(shape),)) if is_joint else (None, shape)
        rows, width = self._mask_shape[:-1], self._mask_shape[-1]
        self.action_space = spaces.MultiDiscrete(np.full(rows, width)) if rows else spaces.Discrete(width)

    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        state, timestep = self.env.reset(jax.random.key_data(key))
        return state, self._shown(timestep.observation)

    def step(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Any, ...]:
        def stepped(env: Any) -> tuple[Tree, Any]:
            return env.step(jax.tree.map(lambda x: x, state), action)  # It may edit the state that it is given.

        if self._joint_shape:
            action = jnp.stack(jnp.unravel_index(action, self._joint_shape))
        action = jnp.asarray(action, self._action_dtype)
        after, timestep = stepped(self.env)
        terminated = _is_terminal(timestep)
        if self._given_longer:
            # XLA computes what the two steps share once. A limit that changes the reward is part of the task.
            longer = stepped(self._given_longer)[1]
            terminated &= _is_terminal(longer) | jnp.any(longer.reward != timestep.reward)
        obs, reward = self._shown(timestep.observation), jnp.sum(timestep.reward)
        return after, obs, reward, terminated, timestep.last() & ~terminated, timestep.extras or {}

    def carry_over(self, key: jax.Array, last: Tree, state: Tree, obs: Tree) -> tuple[Tree, Tree]:
        """Give the state a new key, so that episodes that share a start do not share their later draws."""
        own: Any = getattr(state, "key", None)
        return jax.tree.map(lambda x: key_like(x, key) if x is own else x, state), obs

    def render(self, state: Tree) -> np.ndarray:
        frame: Any = self._drawing.render(jax.tree.map(jnp.asarray, state))
        return frame[..., :3] if isinstance(frame, np.ndarray) else frame

    @functools.cached_property
    def _drawing(self) -> Any:
        """The env with viewers that return their picture. By default they show it in a window."""
        from jumanji.viewer import MatplotlibViewer

        found = {name: copy.copy(x) for name, x in vars(self.env.unwrapped).items() if isinstance(x, MatplotlibViewer)}
        for viewer in found.values():
            viewer._display = viewer._display_rgb_array
        return _copy_with(self.env, **found)

    def _shown(self, observation: Any) -> Tree:
        obs = _entries(self.observation_space, observation)
        if self._mask_shape:
            # An agent that is trapped, or has finished, has no legal action, but the env still takes one.
            mask = jnp.asarray(obs[MASK], bool).reshape(self._mask_shape)
            obs[MASK] = mask.at[..., 0].set(mask[..., 0] | ~mask.any(axis=-1)).ravel()
        return obs


def _is_terminal(timestep: Any) -> jax.Array:
    return timestep.last() & jnp.all(timestep.discount == 0)


def _entries(space: spaces.Space, value: Any) -> Tree:
    if not isinstance(space, spaces.Dict):
        return value
    return {
        key: _entries(part, value[key] if isinstance(value, dict) else getattr(value, key))
        for key, part in space.spaces.items()
    }


def _observation_space(spec: Any, name: str = "") -> spaces.Space:
    from jumanji import specs

    if not isinstance(spec, specs.Array):
        return spaces.Dict({key: _observation_space(part, key) for key, part in spec._specs.items()})
    if isinstance(spec, specs.DiscreteArray) and name != "step_count":
        return spaces.Discrete(spec.num_values + 1, start=-1)  # TSP's position is -1 until the first move.
    return _box(spec)


def _action_space(name: str, spec: Any) -> spaces.Space:
    from jumanji import specs

    if isinstance(spec, specs.Array) and jnp.issubdtype(spec.dtype, jnp.floating):
        return _box(spec)
    if not isinstance(spec, specs.BoundedArray):
        raise EnvError(f"{name}'s action_spec must be one array, with bounds if it holds whole numbers; got {spec}.")
    low, high = (np.broadcast_to(bound, spec.shape).astype(int) for bound in (spec.minimum, spec.maximum))
    return (
        spaces.MultiDiscrete(high - low + 1, start=low)
        if spec.shape
        else spaces.Discrete(int(high - low) + 1, start=int(low))
    )


def _box(spec: Any) -> spaces.Box:
    """The Box for a Jumanji spec. Bytes stay bytes, since they may be pixels, and other integers become floats."""
    dtype: Any = np.uint8 if spec.dtype == np.uint8 else np.float32
    limits = (0, 255) if dtype is np.uint8 else (0, 1) if spec.dtype == bool else (-np.inf, np.inf)
    bounds = (getattr(spec, side, limit) for side, limit in zip(("minimum", "maximum"), limits, strict=True))
    low, high = (np.broadcast_to(bound, spec.shape).astype(dtype) for bound in bounds)
    return spaces.Box(low, high, spec.shape, dtype)

"""Swaps a Playground env's physics model: MJX's JAX model for Warp's, or a randomized model in each episode."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from canter.envs.wrappers import innermost
from canter.errors import EnvError

_VARIED = "randomized_model"
_swapping = threading.RLock()


def on_jax(env: Any) -> Any:
    """`env`, or a copy of it if it runs on Warp, as Playground's do by default. Warp's envs share their arrays."""
    bare = innermost(env)
    model = vars(bare).get("_mjx_model")
    if model is None or getattr(getattr(model, "impl", None), "value", "jax") == "jax":
        return env
    from mujoco import mjx

    given, unedited = map(jax.tree.leaves, (model, mjx.put_model(bare.mj_model, impl=model.impl)))
    is_as_made = all(np.array_equal(*pair, equal_nan=True) for pair in zip(given, unedited, strict=True))
    if not is_as_made or hasattr(env, "_mjx_model_v") or getattr(bare._config, "vision", False):
        raise EnvError(
            f"{type(bare).__name__} runs on Warp, and Canter on MJX's JAX implementation. Make it with "
            "config_overrides={'impl': 'jax'}, and without vision."
        )
    env = copy.deepcopy(env, {id(model): mjx.put_model(bare.mj_model, impl="jax")})
    if hasattr(config := innermost(env)._config, "impl"):
        config.impl = "jax"
    return env


def pick_from(models: Any, axes: Any, _: Any, rng: jax.Array) -> tuple[Any, Any]:
    """A randomizer that draws one of the `models` that another has made."""

    def pick(axis: int | None, x: jax.Array) -> jax.Array:
        return x if axis is None else jax.numpy.take(x, jax.random.randint(rng[0], (1,), 0, x.shape[axis]), axis)

    return jax.tree.map(pick, axes, models, is_leaf=lambda axis: axis is None), axes


class Randomized:
    """A wrapper that draws each episode's physics, and keeps the arrays that vary in the state's `info`.

    `randomize` is one of Playground's: from a model and a batch of keys, to a batch of models and its `in_axes`.
    """

    def __init__(self, env: Any, randomize: Callable[..., tuple[Any, Any]]) -> None:
        self.env, self._randomize = env, randomize

    def __getattr__(self, name: str) -> Any:
        if name == "env":  # It is being copied, and is still empty.
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, rng: jax.Array) -> Any:
        rng, drawing = jax.random.split(rng)
        with _swapping:
            models, axes = self._randomize(self.env.mjx_model, drawing[None])
        structure: Any = jax.tree.structure(models)
        pairs = enumerate(zip(jax.tree.leaves(models), structure.flatten_up_to(axes), strict=True))
        varied = {index: x.squeeze(axis) for index, (x, axis) in pairs if axis is not None}
        with self._model_with(varied):
            state = self.env.reset(rng)
        return state.replace(info=state.info | {_VARIED: varied})

    def step(self, state: Any, action: jax.Array) -> Any:
        info = dict(state.info)
        with self._model_with(varied := info.pop(_VARIED)):
            state = self.env.step(state.replace(info=info), action)
        return state.replace(info=state.info | {_VARIED: varied})

    @contextlib.contextmanager
    def _model_with(self, varied: dict[int, jax.Array]) -> Iterator[None]:
        """An env reads its model from an attribute, so that is replaced while it is traced."""
        with _swapping:
            bare = innermost(self.env)
            arrays, structure = jax.tree.flatten(original := bare._mjx_model)
            bare._mjx_model = jax.tree.unflatten(structure, [varied.get(index, x) for index, x in enumerate(arrays)])
            try:
                yield
            finally:
                bare._mjx_model = original

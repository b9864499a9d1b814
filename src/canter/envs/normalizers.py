"""Bypasses Gymnasium's normalization wrappers, so that the Trainer's own normalization replaces them.

Their statistics live in each env object, so a new env, a checkpoint and an export would all lack them.
"""

import contextlib
from typing import Any

import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.vector import VectorEnv

from canter.envs.members import on_members
from canter.envs.vec_env import HostEnvs, VecEnv
from canter.envs.wrappers import keeps_observations, keeps_rewards, layers
from canter.errors import EnvError

_REARRANGE = (wrappers.FrameStackObservation, wrappers.FlattenObservation, wrappers.vector.FlattenObservation)
_KEYS: dict[str, Any] = {
    "normalize_obs": (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation),
    "normalize_reward": (wrappers.NormalizeReward, wrappers.vector.NormalizeReward),
}
_MAY_CLIP = tuple(
    getattr(module, name)
    for module in (wrappers, wrappers.vector)
    for name in ("TransformObservation", "TransformReward", "ClipReward", "DtypeObservation")
)
_WIDE_CLIP = 5  # In standard deviations. The Trainer clips at 10.


def taken_over(envs: HostEnvs) -> tuple[HostEnvs, set[str]]:
    """Apply `take_over` to each env. Returns the batch, whose space may have changed, and the config keys."""
    keys = {key for env in envs.envs for key in take_over(env)}
    return VecEnv(envs.envs) if keys and type(envs) is VecEnv else envs, keys


def take_over(env: Any) -> set[str]:
    """Bypass the normalization wrappers of `env` in place, and return the config keys that replace them.

    A wrapper whose statistics are frozen stays active.
    """
    chain, found = list(layers(env, held=True)), []
    for place, wrapper in enumerate(chain):
        keys = [key for key, kinds in _KEYS.items() if isinstance(wrapper, kinds) and wrapper.update_running_mean]
        found += [(key, chain[: place + 1]) for key in keys]
    for result in on_members(chain[-1], _take_over_member) if isinstance(env, VectorEnv) else ():
        if isinstance(result, EnvError):
            raise result
        found += [(key, chain[:-1]) for key in result]
    bypassed = [wrapper for key, outer in found for wrapper in outer if _goes_with(wrapper, key)]
    for wrapper in (x for x in reversed(chain) if any(x is y for y in bypassed)):
        wrapper.step, wrapper.reset = wrapper.env.step, wrapper.env.reset
        inner, own = wrapper.env.observation_space, wrapper.observation_space
        if not isinstance(wrapper, VectorEnv) and own is not inner and inner.dtype == np.float64:
            # Raw values may need the digits that normalised ones did not.
            wrapper.observation_space = spaces.Box(-np.inf, np.inf, inner.shape, np.float64)
    return {key for key, _ in found}


def _take_over_member(env: Any) -> set[str] | EnvError:
    try:
        return take_over(env)
    except EnvError as error:  # Raised in a vector env's worker, it would end that.
        return error


def _goes_with(wrapper: Any, key: str) -> bool:
    """Whether to bypass `wrapper`: it normalizes, or only clips the result. Raises if it might do more."""
    is_obs = key == "normalize_obs"
    if isinstance(wrapper, _KEYS[key]):
        return True
    if keeps_observations(wrapper) or isinstance(wrapper, _REARRANGE) if is_obs else keeps_rewards(wrapper):
        return False
    if _only_clips(wrapper, is_obs):
        return True
    name = _KEYS[key][0].__name__
    raise EnvError(
        f"The env's {name} keeps statistics that evaluation and checkpoints would lack. Canter cannot take it over, "
        f"since {type(wrapper).__name__} may rely on its output. Remove {name}, and set {key}=True in the config."
    )


def _only_clips(wrapper: Any, is_obs: bool) -> bool:
    """Whether `wrapper` is only a wide clip. Only Gymnasium's stateless classes can be tested by calling them."""
    if type(wrapper) not in _MAY_CLIP:
        return False
    name, is_batch = "observation" if is_obs else "reward", hasattr(wrapper, "num_envs")
    shape = wrapper.env.observation_space.shape if is_obs else (wrapper.num_envs,) if is_batch else ()
    with contextlib.suppress(Exception):  # Then it is something else.
        # The entries differ, so that a change of their order shows.
        given = np.multiply.outer([-1e9, -_WIDE_CLIP, -0.3, 0, 1, _WIDE_CLIP, 1e9], _descending(shape))
        found = np.array([getattr(wrapper, name + "s" * is_batch)(x.copy()) for x in given])
        expected = np.clip(given, min(found.min(), -_WIDE_CLIP), max(found.max(), _WIDE_CLIP))
        is_cast = isinstance(wrapper, wrappers.DtypeObservation | wrappers.vector.DtypeObservation)
        return found.shape == given.shape and np.allclose(found, expected) and (is_cast or np.abs(found).max() < 1e8)
    return False


def _descending(shape: tuple[int, ...]) -> np.ndarray:
    return np.linspace(1, 0.5, int(np.prod(shape))).reshape(shape)

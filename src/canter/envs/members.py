"""Reaching the single envs inside a vector env, in this process or in the vector env's workers."""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv

_HOOK = "canter_on_member"


def is_sb3(envs: Any, class_name: str = "VecEnv") -> bool:
    """Whether it is an instance of this class of Stable-Baselines3's, which is not imported to find out."""
    classes = type(envs).__mro__
    return any(cls.__name__ == class_name and cls.__module__.startswith("stable_baselines3.") for cls in classes)


def on_members(envs: Any, function: Callable[[Any], Any]) -> list[Any]:
    """`function(env)` for each member of an unwrapped vector env, or `[]` if it is natively vectorized."""
    if isinstance(envs, AsyncVectorEnv):
        envs.set_attr(_HOOK, _in_worker)
        return list(envs.call(_HOOK, function))
    if is_sb3(envs, "SubprocVecEnv"):
        envs.set_attr(_HOOK, _in_worker)
        return list(envs.env_method(_HOOK, function))
    members = getattr(envs, "envs", None)
    return [function(env) for env in members] if isinstance(members, list | tuple) else []


def _in_worker(function: Callable[[Any], Any]) -> Any:
    """A worker calls its env's attributes without passing the env, so that is taken from the worker's frame."""
    frame: Any = inspect.currentframe()
    return function(next(value for value in frame.f_back.f_locals.values() if isinstance(value, gymnasium.Env)))

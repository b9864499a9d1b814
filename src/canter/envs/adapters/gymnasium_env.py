"""Gymnasium's single envs, or any objects with their `reset`, `step` and spaces, alone or in a `VecEnv`."""

from typing import Any

from gymnasium.utils import EzPickle

from canter.envs.adapters.base import Adapted, name_of
from canter.envs.vec_env import Env, VecEnv
from canter.envs.wrappers import frame_stack_of


def adapt_vec_env(envs: Any) -> Adapted | None:
    return batched(envs) if isinstance(envs, VecEnv) else None


def adapt_env(env: Any) -> Adapted | None:
    return single(env) if hasattr(env, "reset") and hasattr(env, "step") else None


def batched(envs: VecEnv) -> Adapted:
    sizes = {frame_stack_of(env) for env in envs.envs}
    frame_stack = sizes.pop() if len(sizes) == 1 and type(envs) is VecEnv else 1  # A subclass may change observations.
    # An EzPickle is copied by being built anew, which loses later changes.
    is_copyable = not any(isinstance(getattr(env, "unwrapped", env), EzPickle) for env in envs.envs)
    return Adapted(name_of(envs.envs[0]), envs, frame_stack=frame_stack, is_copyable=is_copyable)


def single(env: Env) -> Adapted:
    return batched(VecEnv([env]))._replace(as_single=_unchanged, renderer=env)


def _unchanged(env: Env) -> Env:
    return env

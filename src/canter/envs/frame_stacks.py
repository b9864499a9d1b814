"""Finding out whether an env's observations are stacks of frames, which replay can then store once each."""

import contextlib
from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from canter.envs.vec_env import VecEnv

# Any other step or reset may change an observation, or skip one.
_KEEPS_OBSERVATIONS = (
    gymnasium.Wrapper,
    gymnasium.ActionWrapper,
    gymnasium.RewardWrapper,
    wrappers.NormalizeReward,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.StickyAction,
    wrappers.TimeLimit,
)


def frame_stack_of(env: Any) -> int:
    """The number of frames in each observation, if an episode's first stack repeats its first frame; otherwise 1."""
    if type(env) is AsyncVectorEnv:
        # Asking a worker for an attribute that it lacks would end it, so its env is looked at through a new one.
        members = set(env.call("__repr__"))
        if len(members) > 1 or wrappers.FrameStackObservation.__name__ not in members.pop():
            return 1
        with contextlib.closing(env.env_fns[0]()) as member:
            return frame_stack_of(member)
    if type(env) in (VecEnv, SyncVectorEnv):
        sizes = {frame_stack_of(member) for member in env.envs}
        return sizes.pop() if len(sizes) == 1 else 1
    while isinstance(env, gymnasium.Wrapper) and _steps_like(env, *_KEEPS_OBSERVATIONS):
        env = env.env
    is_stack = isinstance(env, wrappers.FrameStackObservation) and _steps_like(env, wrappers.FrameStackObservation)
    return int(env.stack_size) if is_stack and env.padding_type == "reset" else 1


def _steps_like(env: gymnasium.Wrapper, *known: Any) -> bool:
    return all(getattr(type(env), name) in [getattr(cls, name) for cls in known] for name in ("step", "reset"))

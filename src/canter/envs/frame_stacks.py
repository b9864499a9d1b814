"""Finding out whether an env's observations are stacks of frames, which replay can then store once each."""

from typing import Any

import gymnasium
from gymnasium import wrappers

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
    while isinstance(env, gymnasium.Wrapper) and _steps_like(env, *_KEEPS_OBSERVATIONS):
        env = env.env
    is_stack = isinstance(env, wrappers.FrameStackObservation) and _steps_like(env, wrappers.FrameStackObservation)
    return int(env.stack_size) if is_stack and env.padding_type == "reset" else 1


def _steps_like(env: gymnasium.Wrapper, *known: Any) -> bool:
    return all(getattr(type(env), name) in [getattr(cls, name) for cls in known] for name in ("step", "reset"))

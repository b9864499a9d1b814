"""Inspects the wrappers around a Gymnasium env, to tell which may change its observations or rewards."""

from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium import vector, wrappers

# Any other step or reset may change an observation or a reward, or skip one.
_KEEPS_BOTH = (
    gymnasium.Wrapper,
    gymnasium.ActionWrapper,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.StickyAction,
    wrappers.TimeLimit,
    vector.VectorWrapper,
    vector.VectorActionWrapper,
    wrappers.vector.DictInfoToList,
    wrappers.vector.RecordEpisodeStatistics,
)
_CHANGES_REWARDS = (
    gymnasium.RewardWrapper,
    wrappers.NormalizeReward,
    vector.VectorRewardWrapper,
    wrappers.vector.NormalizeReward,
)
_CHANGES_OBSERVATIONS = (
    gymnasium.ObservationWrapper,
    wrappers.FrameStackObservation,
    wrappers.TimeAwareObservation,
    vector.VectorObservationWrapper,
    wrappers.vector.NormalizeObservation,
)


def layers(env: Any, held: bool = False) -> Iterator[Any]:
    """Yield `env` and then each env that it wraps, following the attribute `env`.

    An env that is not a wrapper may hold another env, such as its simulator. That one is yielded only with `held`.
    """
    seen = set()
    while hasattr(env, "step") and hasattr(env, "reset") and id(env) not in seen:
        seen.add(id(env))
        yield env
        if not held and isinstance(env, gymnasium.Env) and type(env).unwrapped is gymnasium.Env.unwrapped:
            return
        env = getattr(env, "__dict__", {}).get("env")


def innermost(env: Any) -> Any:
    *_, last = env, *layers(env, held=True)
    return getattr(last, "unwrapped", last)


def is_monitor(env: Any) -> bool:
    """Whether it is Stable-Baselines3's recorder of episodes."""
    return (type(env).__module__, type(env).__name__) == ("stable_baselines3.common.monitor", "Monitor")


def keeps_observations(wrapper: Any) -> bool:
    return is_monitor(wrapper) or steps_like(wrapper, *_KEEPS_BOTH, *_CHANGES_REWARDS)


def keeps_rewards(wrapper: Any) -> bool:
    return is_monitor(wrapper) or steps_like(wrapper, *_KEEPS_BOTH, *_CHANGES_OBSERVATIONS)


def steps_like(wrapper: Any, *known: Any) -> bool:
    names = ("step", "reset")
    return all(getattr(type(wrapper), name, None) in [getattr(cls, name) for cls in known] for name in names)


def frame_stack_of(env: Any) -> int:
    """The number of frames in each observation, if an episode's first stack repeats its first frame; otherwise 1.

    Replay can then store each frame once.
    """
    env = next((layer for layer in layers(env) if not keeps_observations(layer)), None)
    is_stack = isinstance(env, wrappers.FrameStackObservation) and steps_like(env, wrappers.FrameStackObservation)
    return int(env.stack_size) if is_stack and env.padding_type == "reset" else 1

"""Atari games with the preprocessing of the DQN papers."""

import re
from typing import Any

import gymnasium
from gymnasium import spaces, wrappers
from gymnasium.envs.registration import EnvSpec

from canter.envs.wrappers import layers

OLDER_ID = re.compile(r"([A-Z][A-Za-z]+?)(NoFrameskip|Deterministic)?-v[04]")
PREPROCESSING = ("AtariPreprocessing", "FrameStackObservation(stack_size=4)")


class RawId(str):
    """The id of a game that is to be made as it is registered, with no preprocessing."""


def is_atari(env_id: str) -> bool:
    """Whether the id is one of ALE's: `ALE/Pong-v5`, `PongNoFrameskip-v4`, `Pong-v0`."""
    older = OLDER_ID.fullmatch(env_id)
    return env_id.startswith("ALE/") or bool(older and f"ALE/{older[1]}-v5" in gymnasium.registry)


def make_atari(spec: EnvSpec, /, **arguments: Any) -> gymnasium.Env:
    """Make a preprocessed game, whose observations are the last four frames as `[4, 84, 84]` grayscale bytes.

    Rewards are not clipped, and an episode is a whole game.
    """
    # AtariPreprocessing skips the frames, and reads the screen itself: the game need not colour each one.
    game: Any = gymnasium.make(spec, frameskip=1, obs_type="grayscale", **arguments)
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(game), 4)


def end_game(env: Any) -> None:
    """Make the next reset start a new game. While lives are left, `EpisodicLifeEnv` would continue the old one."""
    for layer in layers(env):
        if "was_real_done" in getattr(layer, "__dict__", ()):
            layer.was_real_done = True


def rules_of(env_id: str) -> dict[str, Any]:
    """The arguments of the game that `make_atari` makes for one of ALE's ids."""
    title = re.sub(r"^ALE/|(NoFrameskip|Deterministic)?-v\d+$", "", env_id)
    registered = getattr(gymnasium.registry.get(env_id), "kwargs", {}).get("game", "")
    return {
        "game": registered if registered.title().replace("_", "") == title else title,
        "frameskip": 1,
        "repeat_action_probability": 0.0 if env_id.endswith("-v4") else 0.25,
        "max_num_frames_per_episode": 108_000,
    }


def as_trained(env: Any, observation_space: spaces.Space) -> Any:
    """`env`, or its `RawId` if the policy was trained on raw RGB screens, as ids outside `ALE/` once gave."""
    is_screen = isinstance(observation_space, spaces.Box) and observation_space.shape[1:] == (160, 3)
    is_older = isinstance(env, str) and OLDER_ID.fullmatch(env.rpartition(":")[2])
    return RawId(env) if is_screen and is_older else env

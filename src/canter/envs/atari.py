"""Atari games with the preprocessing of the DQN papers."""

from typing import Any

import gymnasium
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec


def make_atari(spec: EnvSpec) -> gymnasium.Env:
    """Observations are the last four frames, `[4, 84, 84]` grey bytes. Rewards and episodes are the game's own."""
    # AtariPreprocessing skips the frames, and reads the screen itself: the game need not colour each one.
    game: Any = gymnasium.make(spec, frameskip=1, obs_type="grayscale")
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(game), 4)

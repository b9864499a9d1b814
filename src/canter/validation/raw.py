"""Well-known envs in awkward units, as a user's own would be."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

REWARD_FACTOR = 1000.0


class RawUnits(gymnasium.Wrapper):
    """Multiplies the observation's entries by 1,000 down to 0.01, adds five times that, and rewards by 1,000."""

    def __init__(self, env_id: str) -> None:
        super().__init__(gymnasium.make(env_id))
        plain: Any = self.env.observation_space
        self._factors = np.geomspace(1000, 0.01, plain.shape[0], dtype=np.float32)
        self.observation_space = spaces.Box(-np.inf, np.inf, plain.shape, np.float32)

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**arguments)
        return (obs + 5) * self._factors, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return (obs + 5) * self._factors, REWARD_FACTOR * float(reward), terminated, truncated, info

"""Envs given as functions, as a user's own are, so that no library swaps in a port of its own."""

import time
from typing import Any

WAIT_SECONDS = 0.005


def python_cartpole() -> Any:
    from gymnasium.envs.classic_control import CartPoleEnv
    from gymnasium.wrappers import TimeLimit

    return TimeLimit(CartPoleEnv(), 500)


def slow_pendulum() -> Any:
    """It waits without using a core, as the client of a simulator or of a robot does."""
    import gymnasium

    class Waiting(gymnasium.Wrapper):
        def step(self, action: Any) -> Any:
            time.sleep(WAIT_SECONDS)
            return self.env.step(action)

    return Waiting(gymnasium.make("Pendulum-v1"))

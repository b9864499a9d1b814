"""CartPole with its velocities hidden, which a policy needs memory to balance. Importing this registers its id.

Recorded Minari datasets name this module as their env's entry point, so it must not move.
"""

from typing import Any

import gymnasium
from gymnasium.wrappers import TransformObservation

from canter.envs.builtin.classic_control import CartPoleNoVelocity as Port

NO_VELOCITY_ID = "canter/CartPoleNoVelocity-v1"


def make_without_velocity(**options: Any) -> gymnasium.Env:
    from gymnasium.envs.classic_control import CartPoleEnv

    return TransformObservation(CartPoleEnv(**options), lambda obs: obs[Port.POSITIONS], Port.observation_space)


gymnasium.register(NO_VELOCITY_ID, f"{__name__}:make_without_velocity", max_episode_steps=Port.max_episode_steps)

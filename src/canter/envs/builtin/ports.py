"""The ids that train compiled, on a JAX port of their env."""

import gymnasium

from canter.envs.builtin.classic_control import (
    Acrobot,
    CartPole,
    CartPoleNoVelocity,
    MountainCar,
    MountainCarContinuous,
    Pendulum,
)
from canter.envs.builtin.simple_spread import SPREAD_ID, SimpleSpread
from canter.envs.jax_env import JaxEnv
from canter.envs.no_velocity import NO_VELOCITY_ID

PORTS: dict[str, type[JaxEnv]] = {
    "CartPole-v1": CartPole,
    "Acrobot-v1": Acrobot,
    "MountainCar-v0": MountainCar,
    "MountainCarContinuous-v0": MountainCarContinuous,
    "Pendulum-v1": Pendulum,
    NO_VELOCITY_ID: CartPoleNoVelocity,
    SPREAD_ID: SimpleSpread,
}


def port_named(name: str) -> JaxEnv | None:
    """The JAX port of an id, unless someone has registered another env under it."""
    if name not in PORTS:
        return None
    if name == SPREAD_ID:
        return SimpleSpread()
    spec, port = gymnasium.spec(name), PORTS[name]()
    is_original = (
        str(spec.entry_point).startswith(("gymnasium.envs.classic_control.", "canter.envs.")) and not spec.kwargs
    )
    return port if is_original and spec.max_episode_steps == port.max_episode_steps else None

"""A fingerprint of what an algorithm does, which ties its record to the code."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.algorithms import Distill
from canter.algorithms.registry import algorithm_named
from canter.envs.jax_env import JaxEnv
from canter.trainer import Trainer

_UNITS = np.array([300, 0.02], np.float32)
# Enough for a delayed step or a target's move, and too few for rounding to grow.
_UPDATES = {"dqn": 130, "mpo": 104, "dreamer": 3}
_ROLLOUTS, _REPLAYED = 3, 12


class Cart(JaxEnv):
    """A mass on a rail, in awkward units. Episodes end in both ways."""

    observation_space: spaces.Space[Any] = spaces.Box(-np.inf, np.inf, (2,))
    max_episode_steps, key_impl = 25, "philox4x32"

    def __init__(self, is_discrete: bool) -> None:
        self._is_discrete = is_discrete
        self.action_space = spaces.Discrete(3, start=-1) if is_discrete else spaces.Box(-1, 1, (2,))

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        state = jax.random.uniform(key, (2,), jnp.float32, -1, 1)
        return state, (state + 3) * _UNITS

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        force = action.astype(jnp.float32) if self._is_discrete else action[0] - 0.5 * action[1]
        state = state + 0.15 * jnp.stack([state[1], force])
        return state, (state + 3) * _UNITS, 40 - 25 * state[0] ** 2, jnp.abs(state[0]) > 2, False


class HiddenCart(Cart):
    """Its "sensors" show the position, and its "state" the speed too."""

    observation_space = spaces.Dict(sensors=spaces.Box(-np.inf, np.inf, (1,)), state=Cart.observation_space)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        state, obs = super().reset(key)
        return state, {"sensors": obs[:1], "state": obs}

    def step(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        state, obs, reward, terminated, truncated = super().step(key, state, action)
        return state, {"sensors": obs[:1], "state": obs}, reward, terminated, truncated


def behaviour_of(name: str, is_discrete: bool) -> dict[str, float]:
    """The metrics after a few updates with the defaults, from a fixed seed."""
    algorithm, env, teacher = algorithm_named(name)(), Cart(is_discrete), None
    if isinstance(algorithm, Distill):
        with warnings.catch_warnings(action="ignore"), Trainer("ppo", env, progress=False) as teacher:
            teacher.train(1)
        algorithm, env = Distill(actor_obs=("sensors",), teacher_obs="state"), HiddenCart(is_discrete)
    data: Any = algorithm.data()
    iterations = (
        max(_ROLLOUTS, 2 * Cart.max_episode_steps // data.n_steps) if data.on_policy else _UPDATES.get(name, _REPLAYED)
    )
    with warnings.catch_warnings(action="ignore"), Trainer(algorithm, env, teacher=teacher, progress=False) as trainer:
        metrics = trainer.train(data.learning_starts + iterations * data.n_steps * algorithm.n_envs)
    return {key: float(f"{value:.6g}") for key, value in sorted(metrics.items()) if "second" not in key}


def behaves_alike(recorded: dict[str, float], found: dict[str, float]) -> bool:
    """Within the rounding of another processor or compiler. A further metric changes nothing."""
    return recorded.keys() <= found.keys() and all(
        np.isclose(found[key], value, rtol=2e-3, atol=2e-4) for key, value in recorded.items()
    )

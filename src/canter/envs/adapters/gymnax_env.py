"""gymnax's envs as `JaxEnv`s."""

from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from canter.envs.adapters.base import Adapted
from canter.envs.jax_env import JaxEnv
from canter.envs.vec_env import describe_error
from canter.errors import EnvError
from canter.steps import Tree


def adapt_gymnax(given: Any) -> Adapted | None:
    """One of gymnax's envs, wrapped or not, or the `(env, params)` that `gymnax.make` returns."""
    env, params = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    if not (hasattr(env, "step_env") and hasattr(env, "default_params")):
        return None
    jax_env = GymnaxEnv(env, params)
    return Adapted(jax_env.name, jax_env=jax_env)


class GymnaxEnv(JaxEnv):
    """A gymnax env with its params, or else its default ones."""

    def __init__(self, env: Any, params: Any) -> None:
        from gymnax.environments.spaces import gymnax_space_to_gym_space

        self._env, self._params = env, env.default_params if params is None else params
        self.name = f"gymnax/{env.name}"
        try:
            self.observation_space = gymnax_space_to_gym_space(env.observation_space(self._params))
            self.action_space = gymnax_space_to_gym_space(env.action_space(self._params))
        except Exception as error:
            raise EnvError(f"The spaces of {self.name} cannot be read: {describe_error(error)}") from error
        if type(env).__module__.startswith("gymnax.environments."):
            self.key_impl = "philox4x32"  # None of them draws from a Poisson distribution.
        self._is_minatar = type(env).__module__.startswith("gymnax.environments.minatar.")
        if self._is_minatar:
            # Its floats are all 0 or 1. As bytes they take a quarter of the memory, and are treated as pixels.
            self.observation_space = spaces.Box(0, 1, self.observation_space.shape, np.uint8)

    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        obs, state = self._env.reset(key, self._params)
        return state, self._shown(obs)

    def step(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Any, ...]:
        results = self._env.step(key, state, action, self._params)
        if len(results) != 6 or "final_observation" not in results[5]:
            raise EnvError(
                f"The step of {self.name} must return six values, with info['final_observation'], as it does since "
                "gymnax 1.1. Upgrade gymnax, or leave out the wrapper that merges terminated and truncated."
            )
        _, state, reward, terminated, truncated, info = results
        return state, self._shown(info["final_observation"]), reward, terminated, truncated, info

    def _shown(self, obs: Tree) -> Tree:
        return obs.astype(np.uint8) if self._is_minatar else obs

"""MuJoCo Playground's envs as `JaxEnv`s."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.envs.adapters.base import Adapted
from canter.envs.jax_env import JaxEnv
from canter.errors import EnvError, unknown_name
from canter.steps import Tree


def make_playground(name: str, /, **overrides: Any) -> "PlaygroundEnv":
    from mujoco_playground import registry

    if name not in registry.ALL_ENVS:
        raise EnvError(str(unknown_name("Playground env", name, registry.ALL_ENVS)))
    return PlaygroundEnv(registry.load(name, config_overrides={"impl": "jax", **overrides}))


def adapt_playground(env: Any) -> Adapted | None:
    if not isinstance(env, PlaygroundEnv):
        return None
    return Adapted(type(env.env).__name__, jax_env=env, is_simulator=True)


class PlaygroundEnv(JaxEnv):
    def __init__(self, env: Any) -> None:
        self.env, self.max_episode_steps = env, env._config.episode_length
        obs = jax.eval_shape(env.reset, jax.random.PRNGKey(0)).obs
        boxes = jax.tree.map(lambda x: spaces.Box(-np.inf, np.inf, x.shape, np.float32), obs)
        self.observation_space = spaces.Dict(boxes) if isinstance(boxes, Mapping) else boxes
        self.action_space = spaces.Box(-1, 1, (env.action_size,), np.float32)

    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        state = self.env.reset(jax.random.key_data(key))
        return state, state.obs

    def step(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Any, ...]:
        state = self.env.step(jax.tree.map(lambda x: x, state), action)
        return state, state.obs, state.reward, state.done, jnp.array(False), state.metrics

"""Teachers whose actions are known, and an env with something to hide from a student."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter import Trainer
from canter.envs import JaxEnv
from tests.probe_envs import ACTIONS, NUMBER


class Hidden(JaxEnv):
    """Its "state" is three random numbers in awkward units, of which "sensors" shows the first."""

    observation_space = spaces.Dict(sensors=NUMBER, state=spaces.Box(-np.inf, np.inf, (3,)))
    max_episode_steps = 5

    def __init__(self, action_space=ACTIONS["continuous"]):
        self.action_space = action_space

    def reset(self, key):
        state = (jax.random.normal(key, (3,)) + 2) * jnp.array([100, 1, 0.01])
        return (), {"sensors": state[:1], "state": state}

    def step(self, key, state, action):
        return *self.reset(key), 1.0, False, False


def linear_teacher(env, weight, **config):
    """A PPO policy whose logits, or whose actions on the scale of -1 to 1, are `weight @ observation`."""
    trainer, weight = Trainer("ppo", env, {"hidden_sizes": [], "normalize_obs": False} | config), np.float32(weight)
    learner = trainer._run.learner
    state = learner.state
    (layer,) = state.learning.agent.policy.network.mlp.layers
    assert layer.weight.shape == weight.shape
    learner.state = jax.tree.map(lambda x: jax.device_put(weight, learner.device) if x is layer.weight else x, state)
    return trainer

"""With no preset and no config, each algorithm for one agent in an env learns a simple env."""

import jax
import jax.numpy as jnp
import pytest
from gymnasium import spaces

from canter import Trainer
from canter.algorithms.registry import ALGORITHMS
from canter.envs import JaxEnv
from tests.algorithms.profiles import ONE_AGENT

# An update for each step needs far fewer than the default 100,000.
STEPS = dict.fromkeys(["ddpg", "td3", "mpo", "sac", "crossq", "tqc", "xqc"], 6_000) | {"dreamer": 20_000}


class WalkHome(JaxEnv):
    """Starts 0.5 to 1 from home, moves at most 0.1 a step, and pays minus the distance. The best return is -2.6."""

    observation_space, max_episode_steps = spaces.Box(-4, 4, (1,)), 20

    def __init__(self, kind):
        self.action_space = spaces.Discrete(3, start=-1) if kind == "discrete" else spaces.Box(-1, 1, (1,))

    def reset(self, key):
        drawn = jax.random.uniform(key, (1,), minval=-0.5, maxval=0.5)
        position = drawn + 0.5 * jnp.sign(drawn)
        return position, position

    def step(self, key, position, action):
        position = position + 0.1 * action
        return position, position, -jnp.abs(position), False, False


@pytest.mark.convergence
@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, kind) for name in ONE_AGENT for kind in ALGORITHMS[name].action_kinds if kind != "composite"],
)
def test_defaults_learn(name, kind):
    trainer = Trainer(name, WalkHome(kind))
    trainer.train(STEPS.get(name))
    assert trainer.evaluate(100).mean_reward > -4  # Standing still gets -15.

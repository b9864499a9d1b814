import jax.numpy as jnp
import numpy as np
import pytest

from canter import Trainer
from tests.probe_envs import OneState
from tests.support import FADING, weights


def test_nothing_is_learned_before_learning_starts():
    trainer = Trainer("sac", OneState("continuous"), {"learning_starts": 50, "hidden_sizes": [8], "batch_size": 8})
    before = weights(trainer)
    assert "critic_loss" not in trainer.train(49)
    np.testing.assert_array_equal(weights(trainer), before)
    trainer.train(11)
    assert trainer.state.actor.network.optimizer[0].count == 11


class Parabola(OneState):
    def step(self, key, state, action):
        return (), jnp.ones(1), -50 * action[0] ** 2, True, False


SMALL_SAC = {"hidden_sizes": [32, 32], "batch_size": 128, "learning_rate": FADING}


def test_sac_at_temperature_one_matches_the_boltzmann_policy():
    trainer = Trainer("sac", Parabola("continuous"), SMALL_SAC | {"ent_coef": 1})
    trainer.train(4000)
    actions = trainer.predict(np.ones((4000, 1)), deterministic=False)
    assert (actions.mean(), actions.std()) == pytest.approx((0, 0.1), abs=0.015)


def test_sac_temperature_finds_the_target_entropy():
    trainer = Trainer("sac", Parabola("continuous"), SMALL_SAC | {"target_entropy": -1.5})
    trainer.train(4000)
    spread = trainer.predict(np.ones((4000, 1)), deterministic=False).std()
    assert np.log(spread * np.sqrt(2 * np.pi * np.e)) == pytest.approx(-1.5, abs=0.1)


def test_sac_value_counts_future_entropy():
    """With nothing to choose, the policy is nearly uniform: Q = (1 + gamma * ln 2) / (1 - gamma)."""
    trainer = Trainer("sac", OneState("continuous"), SMALL_SAC | {"ent_coef": 1, "gamma": 0.5, "tau": 0.05})
    assert trainer.train(3000)["mean_q"] == pytest.approx(2 + np.log(2), abs=0.05)

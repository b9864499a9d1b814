import re
import warnings
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest

from canter import LearningWarning, Trainer
from canter.algorithms import PPO
from tests.probe_envs import FollowTheCue

SMALL = {"hidden_sizes": [8], "n_steps": 32, "n_epochs": 2, "learning_rate": 0.01}


class Paying(FollowTheCue):
    def __init__(self, pay):
        super().__init__("discrete")
        self.pay = pay

    def step(self, key, cue, action):
        return cue, cue[None], self.pay(key), True, False


@dataclass(frozen=True, kw_only=True)
class Reporting(PPO):
    value: float = 0.0
    entropy: float = 1.0

    def update(self, state, batch, key):
        return state, super().update(state, batch, key)[1], {"mean_value": self.value, "entropy": self.entropy}


def warned(trainer, *calls):
    with warnings.catch_warnings(record=True, action="always") as said:
        for steps in calls:
            trainer.train(steps)
    return [str(x.message) for x in said if x.category is LearningWarning]


def test_a_run_that_learns_and_a_short_trial_are_left_alone():
    assert warned(Trainer("ppo", FollowTheCue("discrete"), SMALL), 12_000) == []
    assert warned(Trainer("ppo", Paying(lambda key: 0.0), SMALL), 5_000) == []


@pytest.mark.parametrize(
    ("algorithm", "pay", "cause"),
    [
        (Reporting(), lambda key: 0.0, "never seen a reward"),
        (Reporting(), lambda key: jnp.float32(-1), "Every episode has had the same return"),
        (Reporting(), jax.random.normal, "no better than random play's.*Check that the observation"),
        (Reporting(value=1e5), jax.random.normal, "values have exploded.*Lower learning_rate"),
        (Reporting(entropy=1e-3), jax.random.normal, "entropy has collapsed.*raise ent_coef"),
    ],
)
def test_a_run_that_is_not_learning_names_the_cause_once(algorithm, pay, cause):
    (message,) = warned(Trainer(algorithm, Paying(pay), SMALL | {"total_timesteps": 24_000}), 24_000, 1)
    assert re.search(f"not learning.*{cause}", message)


def test_a_resumed_run_is_judged_against_its_first_episodes(tmp_path):
    env = Paying(jax.random.normal)
    trainer = Trainer("ppo", env, SMALL | {"total_timesteps": 12_000})
    assert warned(trainer, 6_000) == []
    trainer.save(tmp_path / "half")
    (message,) = warned(Trainer.from_checkpoint(tmp_path / "half", env), 6_000)
    assert "no better than random play's" in message


def test_a_run_that_ends_before_its_first_update_says_so():
    (message,) = warned(Trainer("dqn", FollowTheCue("discrete"), {"hidden_sizes": [8]}), 400)
    assert "no update, since learning_starts is 1,000" in message

import re
import warnings
from dataclasses import dataclass
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from canter import LearningWarning, Trainer, sweep
from canter.algorithms import PPO
from canter.training.diagnosis import Diagnosis, _no_gain
from canter.training.episodes import EpisodeLog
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


def log_of(returns):
    log = EpisodeLog(first=[])
    log.extend(returns, np.ones(len(returns), int))
    return log


def test_a_gain_that_is_small_beside_the_noise_is_seen_and_none_is_too():
    noise = np.random.default_rng(0).normal(size=(100, 4000))
    # Blackjack's best play gains about a third of its returns' spread.
    assert not any(_no_gain(log_of(x + 0.35 * (np.arange(4000) > 1000))) for x in noise)
    assert sum(bool(_no_gain(log_of(x))) for x in noise) >= 85


def test_a_rare_reward_that_dwarfs_the_rest_is_named():
    env = Paying(lambda key: jnp.where(jax.random.uniform(key) < 0.002, -1e4, 1.0))
    assert re.search(r"usual returns, of size 1, .* rare one of 1e\+04", warned(Trainer("ppo", env, SMALL), 12_000)[-1])


def test_clipped_values_are_not_compared_with_raw_returns():
    algorithm = Reporting(value=50.0, normalization="clipped")
    (message,) = warned(Trainer(algorithm, Paying(lambda key: 1e-3 * jax.random.normal(key)), SMALL), 24_000)
    assert "exploded" not in message


def test_returns_from_before_an_edit_to_the_env_are_no_baseline(tmp_path):
    trainer = Trainer("ppo", env := Paying(jax.random.normal), SMALL | {"total_timesteps": 12_000})
    trainer.train(6_000)
    trainer._run.record.env_code = "before the edit"
    trainer.save(tmp_path / "half")
    assert warned(Trainer.from_checkpoint(tmp_path / "half", env), 6_000) == []


def test_a_sweep_names_the_member():
    with pytest.warns(LearningWarning) as said:
        sweep("dqn", FollowTheCue("discrete"), seeds=[3, 4], config={"hidden_sizes": [8]}, total_timesteps=400)
    assert re.findall(r"the run with seed (\d)", "".join(sorted(str(x.message) for x in said))) == ["3", "4"]


def test_a_run_that_ends_before_its_first_update_says_so():
    (message,) = warned(Trainer("dqn", FollowTheCue("discrete"), {"hidden_sizes": [8]}), 400)
    assert "no update, since learning_starts is 1,000" in message


def test_updates_on_a_dataset_count_as_updates():
    learner = SimpleNamespace(
        num_timesteps=70, updates=20, rule=SimpleNamespace(data=SimpleNamespace(learning_starts=1000))
    )
    assert Diagnosis().findings(learner, EpisodeLog(), 70, is_last=True) == []

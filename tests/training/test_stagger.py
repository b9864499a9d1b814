import jax.numpy as jnp
import numpy as np
import pytest

from canter import Trainer
from tests.envs import simulator_mocks as mocks
from tests.probe_envs import OneState
from tests.support import Recorder, last_batch, slow
from tests.training.test_simulators import Watcher


class Clock(OneState):
    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, key, state, action):
        return state + 1, state + 1, 1.0, False, False


def test_many_envs_are_at_every_stage_at_once_and_only_whole_episodes_are_reported(tmp_path):
    trainer = Trainer(Recorder(n_envs=100, n_steps=5), Clock("discrete"))
    assert trainer.train(500)["episodes"] == 0
    steps = last_batch(trainer)
    assert not steps.terminated.any() and (steps.next_obs == steps.obs + 1).all()
    assert 45 <= steps.truncated.sum() <= 55

    trainer.save(path := tmp_path / "early.safetensors")
    trainer = Trainer.from_checkpoint(path, Clock("discrete"), Recorder)
    metrics = trainer.train(1500)
    assert (metrics["episodes"], metrics["mean_reward"], metrics["mean_length"]) == (100, 10, 10)
    counts = np.bincount(last_batch(trainer).obs[-1, :, 0].astype(int))
    assert len(counts) == 10 and 8 <= counts.min() <= counts.max() <= 12
    assert trainer.evaluate(3).lengths.tolist() == [10] * 3


@pytest.mark.parametrize(("n_envs", "n_steps"), [(63, 5), (64, 10)])
def test_few_envs_or_long_rollouts_stay_together(n_envs, n_steps):
    trainer = Trainer(Recorder(n_envs=n_envs, n_steps=n_steps), Clock("discrete"))
    assert trainer.train(10 * n_envs)["episodes"] == n_envs
    assert (last_batch(trainer).obs[-1] == 9).all()


@pytest.mark.parametrize("make", [mocks.isaac_managers, slow(mocks.mjlab)])
@pytest.mark.parametrize("is_finite_horizon", [False, slow(True)])
def test_a_simulators_clocks_are_staggered_unless_a_cut_would_be_a_true_end(make, is_finite_horizon):
    mocks.IsaacEnv.running = lambda: None
    trainer = Trainer(Watcher(n_steps=2), env := make(num_envs=100, is_finite_horizon=is_finite_horizon))
    metrics = trainer.train(1000)
    assert (metrics["episodes"], metrics["mean_length"], metrics["mean_reward"]) == (
        100 + 100 * is_finite_horizon,
        5,
        7,
    )
    assert len(env.unwrapped.physics.age.unique()) == (1 if is_finite_horizon else 5)


def test_a_simulator_is_as_staggered_after_an_evaluation_and_its_curriculum_judges_no_more_cut_episodes():
    mocks.IsaacEnv.running = lambda: None
    trainer = Trainer(Watcher(n_steps=1), env := mocks.isaac_managers(num_envs=100))
    episodes = trainer.train(500)["episodes"]
    trainer.evaluate(1)
    judged = env.unwrapped.curriculum_manager.n_judged
    metrics = trainer.train(100)
    assert env.unwrapped.physics.age.bincount().tolist() == pytest.approx([20] * 5, abs=2)
    assert metrics["episodes"] - episodes == env.unwrapped.curriculum_manager.n_judged - judged > 0


@pytest.mark.extended
def test_a_time_limit_that_is_out_of_reach_is_none():
    env = mocks.mjlab(num_envs=100)
    env.unwrapped.max_episode_length = 50 * 10**9
    assert Trainer(Watcher(n_steps=2), env).train(200)["episodes"] == 0


def test_a_direct_task_is_reset_all_at_once_since_it_may_depend_on_that():
    mocks.IsaacEnv.running = lambda: None
    trainer = Trainer(Watcher(n_steps=2), env := mocks.isaac_direct(num_envs=100))
    assert trainer.train(600)["episodes"] == 100 and (env.unwrapped.physics.age == 1).all()

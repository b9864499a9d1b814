import jax.numpy as jnp
import numpy as np
import pytest

from canter import Schedule, Trainer
from tests.probe_envs import Counter, OneState
from tests.support import TINY_PPO, Recorder, last_batch, saved


@pytest.mark.parametrize("window", [None, 1])
def test_observations_are_standardised_by_all_seen_so_far(window):
    trainer = Trainer(Recorder(n_steps=3, window=window, normalize_obs=True), Counter(3))
    trainer.train(9)
    steps = last_batch(trainer)
    assert np.unique(steps.obs) == pytest.approx([-1.2247, 0, 1.2247], abs=1e-4)
    assert np.unique(steps.next_obs) == pytest.approx([0, 1.2247, 2.4495], abs=1e-4)


def test_a_constant_feature_maps_to_zero():
    class Large(OneState):
        def reset(self, key):
            return (), jnp.full(1, 10000.7)

        def step(self, key, state, action):
            return *self.reset(key), 1.0, False, False

    trainer = Trainer(Recorder(n_envs=7, n_steps=3, normalize_obs=True), Large("discrete"))
    trainer.train(210)
    assert (last_batch(trainer).obs == 0).all()


@pytest.mark.parametrize(("normalization", "scale"), [("unit-free", 175 / 5), ("clipped", np.std([100, 150, 175]))])
def test_rewards_are_scaled_by_their_discounted_sums_and_reported_raw(normalization, scale):
    algorithm = Recorder(n_steps=4, gamma=0.5, normalize_reward=True, normalization=normalization)
    trainer = Trainer(algorithm, Counter(3, reward=100.0))
    metrics = trainer.train(12)
    assert last_batch(trainer).reward == pytest.approx(100 / scale, rel=1e-5)
    assert metrics["mean_reward"] == trainer.evaluate(1).mean_reward == 300


@pytest.mark.parametrize(("shape", "middle"), [("linear", 0.875), ("cosine", 0.5 + (1 + np.sqrt(0.5)) / 4)])
def test_schedules_span_schedule_steps_and_then_hold(shape, middle):
    config = TINY_PPO | {"learning_rate": Schedule(1e-3, 5e-4, shape=shape)}
    trainer = Trainer("ppo", "CartPole-v1", config | {"schedule_steps": 64})
    assert [trainer.train(n)["learning_rate"] * 1e3 for n in (16, 16, 160)] == pytest.approx([1, middle, 0.5])


@pytest.mark.parametrize("start", [2**24, 2**31 - 1, 2**32 - 1])
def test_step_counters_keep_rising(start, tmp_path):
    config = TINY_PPO | {"learning_rate": Schedule(1e-3, 0), "schedule_steps": 32 * start}
    trainer = Trainer("ppo", "CartPole-v1", config)
    learner = trainer._run.learner
    learner.iterations, learner.state = start, learner.state._replace(iterations=np.array([0, start], np.uint32))
    metrics = trainer.train(48)
    high, low = saved(trainer, tmp_path)[1]["iterations"].tolist()
    assert (metrics["step"], high * 2**32 + low) == (16 * (start + 3), start + 3)
    assert metrics["learning_rate"] == pytest.approx(5e-4)

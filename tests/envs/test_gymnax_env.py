import importlib.util
import sys

import jax
import numpy as np
import pytest
from gymnasium import spaces

from canter import EnvError, Trainer
from canter.envs.jax_batch import JaxEnvBatch
from canter.envs.jax_env import key_from, seed_words
from canter.envs.source import EnvSource
from tests.envs.collecting import collect
from tests.support import Recorder

if not importlib.util.find_spec("gymnax"):
    pytest.skip("gymnax is not in the dev extra; `make test` installs it", allow_module_level=True)

import gymnax
from gymnax import wrappers


def test_a_time_limit_truncates_and_keeps_the_final_observation():
    env, params = gymnax.make("CartPole-v1")
    steps, episodes = collect((wrappers.LogWrapper(env), params.replace(max_steps_in_episode=2)), 6)
    assert set(episodes) == {(2, 2)}
    assert steps.truncated.T.tolist() == [[False, True] * 3] * 2 and not steps.terminated.any()
    # A cart starts within 0.05 of rest, and each push to the left takes 0.195 from its speed.
    np.testing.assert_allclose(steps.obs[::2, :, 1], 0, atol=0.05)
    np.testing.assert_allclose(steps.next_obs[..., 1] - steps.obs[..., 1], -0.195, atol=0.01)


def test_a_fall_terminates():
    steps, _ = collect(gymnax.make("CartPole-v1")[0], 30)
    assert steps.terminated.any() and not steps.truncated.any()
    np.testing.assert_array_equal(steps.terminated, np.abs(steps.next_obs[..., 2]) > np.radians(12))


@pytest.mark.parametrize("name", ["Pendulum-v1", "FrozenLake-misc"])
def test_each_kind_of_space_fits_its_env(name):
    source = EnvSource(f"gymnax/{name}")
    batch, action = JaxEnvBatch(source.jax_env, 1), np.asarray(source.spec.action_space.sample())[None]
    _, outcome, _ = jax.eval_shape(lambda: batch.step(batch.reset(key_from(seed_words(0)))[0], action))
    assert outcome.final_obs.shape == (1, *source.spec.observation_space.shape)


def test_minatar_is_an_image_of_bytes_however_it_is_given():
    pair = gymnax.make("Breakout-MinAtar")
    for env in (pair, pair[0], lambda: pair, type(pair[0]), "gymnax/Breakout-MinAtar"):
        source = EnvSource(env)
        assert source.name == "gymnax/Breakout-MinAtar"
        assert source.spec.observation_space == spaces.Box(0, 1, (10, 10, 4), np.uint8)
    obs = source.open(1).reset_all(0)[0]
    assert obs.sum(axis=(0, 1)).tolist() == [1, 1, 1, 30]  # The paddle, the ball, its trail, and three rows of bricks.


def test_an_id_trains_compiled_and_comes_back_from_a_checkpoint(tmp_path):
    trainer = Trainer(Recorder(), "gymnax/MountainCar-v0", loop="compiled")
    assert trainer.train(400)["mean_length"] == 200
    trainer.save(tmp_path / "run.safetensors")
    assert Trainer.from_checkpoint(tmp_path / "run.safetensors", algorithm=Recorder).evaluate(2).mean_reward == -200


def test_mistakes_are_named(monkeypatch):
    with pytest.raises(EnvError, match="Did you mean 'Breakout-MinAtar'"):
        EnvSource("gymnax/Breakout-minatar")
    with pytest.raises(EnvError, match="must return six values"):
        collect(wrappers.LegacyStepAPIWrapper(gymnax.make("CartPole-v1")[0]), 1)
    monkeypatch.setitem(sys.modules, "gymnax", None)
    with pytest.raises(EnvError, match=r'pip install "\.\[gymnax\]"$'):
        EnvSource("gymnax/Breakout-MinAtar")

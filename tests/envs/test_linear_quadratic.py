import jax
import numpy as np
import pytest
import scipy.linalg
from gymnasium.utils.env_checker import check_env

from canter import DimensionMismatch, EnvError, InvalidHyperparameter, LinearQuadraticEnv, Schedule, Trainer
from canter.envs.jax_batch import HostedJaxEnvs
from canter.envs.source import EnvSource
from canter.envs.vec_env import VecEnv


@pytest.mark.filterwarnings("ignore:.*Box observation space")
def test_passes_gymnasiums_checker():
    check_env(LinearQuadraticEnv(3, 50), skip_render_check=True)


def test_a_step_pays_on_the_state_before_the_move_and_does_not_clip():
    env = LinearQuadraticEnv(3, 2)
    obs, _ = env.reset()
    assert obs.tolist() == [0.5, -0.5, 0.5]
    obs[:] = 99
    obs, reward, *flags, _ = env.step([1, 0, -3])
    assert (*obs, reward) == pytest.approx((0.55, -0.45, 0.15, -1.75), abs=1e-6) and flags == [False, False]
    assert env.step([0, 0, 0])[2:4] == (False, True)


@pytest.mark.parametrize(("push", "terminated"), [(95, False), (96, True)])
def test_terminates_beyond_a_radius_of_ten(push, terminated):
    env = LinearQuadraticEnv(1, 9)
    env.reset()
    assert env.step([push])[2:4] == (terminated, False)


def test_misuse_is_refused():
    for dim, max_steps, max_action in ((0, 1, 1), (1, 0.5, 1), (1, 1, 0)):
        with pytest.raises(InvalidHyperparameter):
            LinearQuadraticEnv(dim, max_steps, max_action=max_action)
    env = LinearQuadraticEnv(2, 5)
    with pytest.raises(EnvError, match="reset"):
        env.step([0, 0])
    env.reset()
    with pytest.raises(DimensionMismatch):
        env.step([0])


def test_the_jax_port_agrees_step_for_step():
    envs = VecEnv([LinearQuadraticEnv(3, 6, max_action=60) for _ in range(4)])
    ports, ends = HostedJaxEnvs(envs.envs[0].jax_twin(), 4), np.zeros(2)
    assert (ports.observation_space, ports.action_space) == (envs.observation_space, envs.action_space)
    np.testing.assert_array_equal(ports.reset_all(0), envs.reset_all(0))
    for actions in np.float32(np.random.default_rng(0).uniform(-60, 60, (100, 4, 3))):
        expected, found = envs.step(actions), jax.device_get(ports.step(actions))
        for name in ("obs", "final_obs", "rewards", "terminated", "truncated"):
            np.testing.assert_allclose(getattr(found, name), getattr(expected, name), rtol=1e-5, atol=1e-5)
        ends += expected.terminated.sum(), expected.truncated.sum()
    assert ends.all()


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_the_trainer_finds_the_riccati_optimum():
    # Each coordinate is its own scalar problem, with the cost-to-go `cost * x**2` under the action `-gain * x`.
    # A discount is the same as dynamics shrunk by its square root.
    gamma, env = 0.9, LinearQuadraticEnv(2, 20, max_action=2)
    cost = scipy.linalg.solve_discrete_are([[0.9 * gamma**0.5]], [[0.1 * gamma**0.5]], [[1]], [[0.1]]).item()
    gain, best = 0.09 * gamma * cost / (0.1 + 0.01 * gamma * cost), -0.5 * cost

    def play(policy):
        obs, total = env.reset()[0], 0.0
        for t in range(20):
            obs, reward, *_ = env.step(policy(obs))
            total += gamma**t * reward
        return total

    assert play(lambda x: -gain * x) == pytest.approx(best, rel=1e-4)
    assert play(np.zeros_like) == pytest.approx(-0.5 / (1 - 0.81 * gamma), rel=2e-3)  # Half as costly again.
    config = {"n_envs": 64, "n_steps": 20, "batch_size": 320, "n_epochs": 4, "hidden_sizes": [32, 32]}
    # Entropy keeps the states near 0 explored, and leaves the best mean action as it is.
    config |= {"gamma": gamma, "gae_lambda": 0.5, "ent_coef": 0.05, "learning_rate": Schedule(1e-2, 0)}
    trainer = Trainer("ppo", env.jax_twin(), config | {"held_noise_share": None})
    trainer.train(300_000)
    assert 1.02 * best < play(trainer.predict) < 0.9999 * best


@pytest.mark.parametrize("name", ["step", "reset"])
@pytest.mark.parametrize("on_class", [False, True])
def test_a_patched_env_trains_as_it_is_and_not_on_the_port(name, on_class, monkeypatch):
    env = LinearQuadraticEnv(2, 7)
    owner = LinearQuadraticEnv if on_class else env
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: method(*args, **options))
    assert EnvSource(env).jax_env is None
    with pytest.raises(EnvError, match="has been replaced"):
        env.jax_twin()

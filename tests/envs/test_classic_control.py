import gymnasium
import jax
import numpy as np
import pytest

from canter.envs.builtin.ports import PORTS, port_named

# The port of simple_spread is compared with mpe2 in test_parallel.py.
CLASSIC = [name for name in PORTS if not name.startswith("mpe2/")]


def pumping(obs, space):
    """Pushes along the last speed in the observation, which reaches the goals and walls that random play misses."""
    if isinstance(space, gymnasium.spaces.Discrete):
        return np.int64((obs[-1] > 0) * (space.n - 1))
    return space.high if obs[-1] > 0 else space.low


@pytest.mark.parametrize("name", CLASSIC)
def test_port_steps_as_gymnasium_does(name):
    real, port = gymnasium.make(name), port_named(name)
    assert (port.observation_space, port.action_space) == (real.observation_space, real.action_space)
    assert port.max_episode_steps == real.spec.max_episode_steps
    step, endings = jax.jit(port.step), 0
    real.action_space.seed(0)
    for episode in range(6):
        obs, _ = real.reset(seed=episode)
        ended = False
        while not ended:
            action = pumping(obs, real.action_space) if episode % 2 else real.action_space.sample()
            state = np.array(real.unwrapped.state, np.float32)
            obs, reward, terminated, truncated, _ = real.step(action)
            port_state, port_obs, port_reward, port_terminated, port_truncated = step(jax.random.key(0), state, action)
            np.testing.assert_allclose(port_obs, obs, rtol=1e-4, atol=2e-5)
            np.testing.assert_allclose(port_state, real.unwrapped.state, rtol=1e-4, atol=2e-5)
            assert port_reward == pytest.approx(reward, rel=1e-4, abs=1e-4)
            assert (port_terminated, port_truncated) == (terminated, False)
            ended, endings = terminated or truncated, endings + terminated
    assert (endings > 0) == (name != "Pendulum-v1")


@pytest.mark.parametrize("name", CLASSIC)
def test_port_starts_where_gymnasium_does(name):
    real = gymnasium.make(name)
    real.reset(seed=0)
    expected = np.array([real.reset()[0] for _ in range(4000)])
    _, found = jax.vmap(port_named(name).reset)(jax.random.split(jax.random.key(0), 4000))
    quantiles = [0, 0.25, 0.5, 0.75, 1]
    gaps = np.abs(np.quantile(found, quantiles, axis=0) - np.quantile(expected, quantiles, axis=0))
    assert (gaps <= 0.06 * np.ptp(expected, axis=0)).all()


def test_an_id_registered_anew_loses_its_port(monkeypatch):
    changed = gymnasium.envs.registration.EnvSpec("CartPole-v1", "tests.probe_envs:Counter", max_episode_steps=500)
    monkeypatch.setitem(gymnasium.registry, "CartPole-v1", changed)
    assert port_named("CartPole-v1") is None

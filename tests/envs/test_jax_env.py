import jax
import jax.numpy as jnp
import pytest

from canter import EnvError, Trainer
from canter.envs import JaxEnv
from tests.probe_envs import Corridor, OneState
from tests.support import Recorder


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("reset", (0, jnp.zeros(1)), r"reset gave int32\[\] and step float32\[\]"),
        ("reset", (0.0, jnp.zeros(2)), "observation has shape"),
        ("step", ((0.0, 0.0), jnp.zeros(1), 0, False, False), "must keep its form"),
        ("step", (0.0, jnp.zeros(1), jnp.zeros(2), False, False), "single values"),
        ("step", (0.0, jnp.zeros(1), 0, False), "must return 5 values"),
    ],
)
def test_a_malformed_jax_env_is_refused(method, result, message):
    env = Corridor("discrete")
    env.step = lambda key, state, action: (state + 0.5, jnp.zeros(1), 0, False, False)
    setattr(env, method, lambda *arguments: result)
    with pytest.raises(EnvError, match=message):
        Trainer(Recorder(), env).train(8)


def test_a_jax_env_needs_its_spaces():
    with pytest.raises(EnvError, match="Bare needs Gymnasium spaces"):
        Trainer("ppo", type("Bare", (JaxEnv,), {"reset": None, "step": None}))


def test_a_jax_env_may_use_every_sampler_and_close_over_arrays():
    rate = jnp.array([3.0])

    class Arrivals(OneState):
        def step(self, key, state, action):
            return (), rate, jax.random.poisson(key, rate[0]), False, False

    assert Trainer(Recorder(n_envs=10), Arrivals("discrete")).train(1000)["mean_reward"] == pytest.approx(30, abs=2)

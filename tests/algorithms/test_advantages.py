import jax
import numpy as np
import pytest
from gymnasium import spaces

from canter.algorithms import estimate_advantages
from canter.networks import ActorCritic, Architecture
from canter.steps import Spec, Steps
from canter.training.backend import fastest_for, jit_for


@pytest.mark.parametrize(("shape", "cut_share"), [((200, 4), 0), ((200, 4), 0.1), ((200, 4), 1), ((1, 800), 0)])
def test_one_step_targets_read_every_true_successor(shape, cut_share):
    rng, spec = (
        np.random.default_rng(0),
        Spec(spaces.Tuple([spaces.Box(-9, 9, (3,)), spaces.Discrete(4)]), spaces.Discrete(2)),
    )
    critic = ActorCritic.create(jax.random.key(0), spec, Architecture((8,), "tanh"), 0.0).critic
    reals, choices = (
        np.float32(rng.normal(size=(shape[0] + 1, shape[1], 3))),
        np.int32(rng.integers(4, size=(shape[0] + 1, shape[1]))),
    )
    cut, no, zeros = rng.random(shape) < cut_share, np.zeros(shape, bool), np.zeros(shape, np.float32)
    next_obs = reals[1:], np.int32((choices[1:] + cut) % 4)  # A final observation differs in one part alone.
    steps = Steps((reals[:-1], choices[:-1]), zeros, zeros, no, cut, next_obs, no, zeros)
    one_core = fastest_for(jax.devices("cpu")[0], 0)
    found = jit_for(one_core, lambda *given: estimate_advantages(*given, 0.5, 0.0))(jax.device_get(critic), steps)
    np.testing.assert_allclose(found.target, 0.5 * np.ravel(critic(next_obs)), atol=1e-6)

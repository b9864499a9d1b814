import jax.numpy as jnp
import numpy as np
import pytest

from canter.algorithms import PQN
from tests.algorithms.batches import MASKED, constant, masked_step, started, steps_of


def test_targets_equal_a_hand_recursion():
    rng = np.random.default_rng(0)
    rewards, next_obs = rng.normal(size=(2, 12, 3))
    terminated, truncated = rng.random((2, 12, 3)) < 0.2
    algorithm = PQN(gamma=0.9, q_lambda=0.6, hidden_sizes=[4])
    q = started(algorithm).q.model
    steps = steps_of(rewards, next_obs=next_obs, terminated=terminated, truncated=truncated)
    best, expected = np.float64(q(steps.next_obs)).max(axis=-1), np.zeros((12, 3))
    for env in range(3):
        for t in reversed(range(12)):
            later = best[t, env]
            if t < 11 and not truncated[t, env]:
                later = 0.4 * later + 0.6 * expected[t + 1, env]
            expected[t, env] = rewards[t, env] + (0 if terminated[t, env] else 0.9 * later)
    np.testing.assert_allclose(algorithm.targets(q, steps), expected, atol=1e-5)


@pytest.mark.parametrize(("next_mask", "target"), [([1, 0], 0.9), ([0, 0], 90)])
def test_the_target_ignores_masked_actions_unless_a_time_limit_has_masked_them_all(next_mask, target):
    algorithm = PQN(gamma=0.9, hidden_sizes=())
    q = constant(started(algorithm, MASKED).q.model, [1, 100])
    assert algorithm.targets(q, masked_step(next_mask)).item() == pytest.approx(target)


def test_layer_normalisation_bounds_the_values_of_far_observations():
    q = started(PQN(hidden_sizes=[16])).q.model
    np.testing.assert_allclose(q(jnp.array([[1e4]])), q(jnp.array([[1e8]])), atol=1e-3)

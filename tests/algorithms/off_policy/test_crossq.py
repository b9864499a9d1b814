import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from canter.algorithms import CrossQ
from tests.algorithms.batches import CONTINUOUS, constant, started, steps_of, updated


def test_one_joint_pass_moves_the_statistics_and_the_actor_leaves_them_alone():
    algorithm = CrossQ(hidden_sizes=[4], batch_norm_momentum=0.9, policy_delay=1)
    before = started(algorithm, CONTINUOUS)
    steps = steps_of(np.zeros((1, 8)), next_obs=np.full((1, 8), 10), action=jnp.zeros((1, 8, 1)))
    after, _, _ = updated(algorithm, before, steps)
    for of_inputs, *_ in after.statistics:
        assert (of_inputs.mean[0, 0], of_inputs.variance[0, 0]) == pytest.approx((0.1 * 5, 0.9 + 0.1 * 25))
    assert after.actor_statistics[0].variance[0, 0] == pytest.approx(0.9)  # The actor's own saw only `obs`.
    assert (ravel_pytree(after.policy.actor)[0] != ravel_pytree(before.policy.actor)[0]).any()
    assert not any("target" in field for field in after._fields)


def test_renormalisation_takes_over_after_its_warm_up():
    """Plain batch normalisation hides a shift of the whole batch, and renormalisation does not."""
    algorithm = CrossQ(
        hidden_sizes=(), renorm_warmup_steps=2, learning_rate=0, batch_norm_momentum=1, renormalize_actor=False
    )
    state, shifted = started(algorithm, CONTINUOUS), []
    state = state._replace(actor=constant(state.actor, [0, 0]))
    for _ in range(3):
        batches = [
            steps_of([[0, 0]], obs=[obs], next_obs=[obs], action=jnp.zeros((1, 2, 1))) for obs in ([0, 1], [2, 3])
        ]
        (state, _, near), (_, _, far) = (updated(algorithm, state, steps) for steps in batches)
        shifted.append(bool(abs(near["mean_q"] - far["mean_q"]) > 1e-4))
    assert shifted == [False, False, True]

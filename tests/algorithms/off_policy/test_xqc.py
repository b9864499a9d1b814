import jax
import jax.numpy as jnp
import numpy as np
import pytest

from canter import InvalidHyperparameter
from canter.algorithms import XQC
from canter.algorithms.off_policy.xqc import project
from tests.algorithms.batches import CONTINUOUS, constant, started, steps_of, updated


def test_mass_goes_to_the_two_nearest_atoms_and_stops_at_the_edge():
    found = project(jnp.float32([[-7], [0.5], [2]]), jnp.float32([[0.1], [0.4], [0.5]]), 2.0)
    np.testing.assert_allclose(found[:, 0], [0.1, 0.3, 0.6], atol=1e-6)


def test_the_projection_keeps_the_mean():
    rng = np.random.default_rng(0)
    values, probs = rng.uniform(-5, 5, (101, 32)), rng.dirichlet(np.full(101, 0.1), 32).T
    found = np.float64(project(jnp.float32(values), jnp.float32(probs), 5.0))
    np.testing.assert_allclose(np.linspace(-5, 5, 101) @ found, (values * probs).sum(axis=0), atol=1e-5)
    np.testing.assert_allclose(found.sum(axis=0), 1, atol=1e-5)


def test_after_a_step_each_units_weights_have_norm_1_and_one_joint_pass_has_moved_the_statistics():
    algorithm = XQC(hidden_sizes=[4, 4], n_atoms=5, learning_rate=0.1, policy_delay=1, batch_norm_momentum=0.9)
    before, obs = started(algorithm, CONTINUOUS), np.linspace(-1, 1, 8)[None]
    after, _, _ = updated(algorithm, before, steps_of(obs, obs, obs + 10, action=jnp.float32(obs[..., None] ** 2)))
    old, new = ([x.policy.actor.network, *x.critic.model] for x in (before, after))
    for was, network in zip(old, new, strict=True):
        assert np.abs(network.mlp.layers[-1].weight - was.mlp.layers[-1].weight).max() > 0.01
        for layer in network.mlp.layers:
            np.testing.assert_allclose(np.linalg.norm(layer.weight, axis=1), 1, rtol=1e-5)
    assert [running[0].mean[0, 0] for running in after.statistics] == pytest.approx([0.1 * 5] * 2)


@pytest.mark.parametrize("order", [1, -1])
def test_the_target_is_the_whole_distribution_of_the_lower_critic(order):
    algorithm = XQC(hidden_sizes=(), n_atoms=3, max_value=2, gamma=0.5, ent_coef=0, learning_rate=0)
    state = started(algorithm, CONTINUOUS)
    low, high = (constant(state.target[0], np.log(probs)) for probs in ([0.5, 0.25, 0.25], [0.1, 0.1, 0.8]))
    state = state._replace(target=(low, high)[::order], critic=constant(state.critic, np.log([0.2, 0.3, 0.5])))
    _, _, metrics = updated(algorithm, state, steps_of([[1, 1]], action=jnp.zeros((1, 2, 1))))
    # The atoms move to 0, 1 and 2.
    assert metrics["critic_loss"] == pytest.approx(-2 * (0.625 * np.log(0.3) + 0.375 * np.log(0.5)), rel=1e-5)
    assert jax.device_get(metrics["clipped_share"]) == 0


def test_one_atom_is_refused():
    with pytest.raises(InvalidHyperparameter, match="n_atoms must be at least 2"):
        XQC(n_atoms=1)

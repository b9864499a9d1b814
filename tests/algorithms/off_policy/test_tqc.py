import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from canter import InvalidHyperparameter
from canter.algorithms import TQC
from canter.algorithms.off_policy.tqc import QuantileCritics, kept_atoms, quantile_huber_loss
from tests.algorithms.batches import CONTINUOUS, constant, started, steps_of, updated


def test_atoms_are_pooled_and_then_cut_and_the_actor_sees_them_all():
    algorithm = TQC(
        hidden_sizes=(), n_quantiles=3, top_quantiles_to_drop_per_net=1, gamma=1, ent_coef=0, learning_rate=0
    )
    state = started(algorithm, CONTINUOUS)
    critics = QuantileCritics(tuple(constant(state.target.networks[0], atoms) for atoms in ([1, 2, 3], [10, 20, 30])))
    state = state._replace(target=critics, critic=dataclasses.replace(state.critic, model=critics))
    _, feedback, metrics = updated(algorithm, state, steps_of([[0]], action=jnp.zeros((1, 1, 1))))
    assert feedback.td_errors.item() == abs(np.mean([1, 2, 3, 10]) - 11)
    assert metrics["actor_loss"] == -11


@pytest.mark.parametrize("n_dropped", [0, 1, 4])
def test_kept_atoms_are_the_smallest_also_among_ties(n_dropped):
    atoms = np.random.default_rng(0).integers(0, 4, (7, 50)).astype(np.float32)
    kept = np.asarray(kept_atoms(jnp.asarray(atoms), n_dropped))
    for column, keeps in zip(atoms.T, kept.T, strict=True):
        assert sorted(column[keeps]) == sorted(column)[: 7 - n_dropped]


def test_the_quantile_loss_and_its_gradient_equal_a_plain_loop():
    rng = np.random.default_rng(0)
    atoms, targets, shares, levels = (
        2 * rng.normal(size=(3, 4)),
        rng.normal(size=(13, 4)),
        rng.random((13, 4)),
        [0.1, 0.5, 0.8],
    )

    def plain(atoms):
        losses = np.zeros_like(atoms)
        for i, j, b in np.ndindex(3, 13, 4):
            error = targets[j, b] - atoms[i, b]
            huber = error**2 / 2 if abs(error) <= 1 else abs(error) - 0.5
            losses[i, b] += shares[j, b] * abs(levels[i] - (error < 0)) * huber
        return losses

    given = [jnp.asarray(x, jnp.float32) for x in (atoms, levels, targets, shares)]
    np.testing.assert_allclose(quantile_huber_loss(*given), plain(atoms), rtol=1e-5)
    gradient = jax.grad(lambda *x: quantile_huber_loss(*x).sum())(*given)
    np.testing.assert_allclose(gradient, (plain(atoms + 1e-6) - plain(atoms - 1e-6)) / 2e-6, atol=1e-4)


def test_dropping_every_atom_is_refused():
    with pytest.raises(InvalidHyperparameter, match=r"less than n_quantiles \(2\), got 2"):
        TQC(n_quantiles=2)

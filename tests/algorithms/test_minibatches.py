import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import chisquare

from canter.algorithms.parts.minibatches import minibatch_epochs, permutations


@pytest.mark.parametrize("n", [1, 2, 7, 1000, 1024, 70_001])
def test_permutations_hold_each_index_once(n):
    assert (np.sort(permutations(jax.random.key(n), 3, n)) == np.arange(n)).all()


def test_every_order_of_five_is_as_likely():
    _, counts = np.unique(permutations(jax.random.key(0), 60_000, 5), axis=0, return_counts=True)
    assert len(counts) == 120 and chisquare(counts).pvalue > 1e-4


def test_places_and_neighbours_of_a_long_order_are_uniform():
    orders = np.asarray(permutations(jax.random.key(0), 2000, 1000))
    assert chisquare(np.bincount(orders[:, :50].ravel())).pvalue > 1e-4
    assert chisquare(np.bincount((np.diff(orders) % 1000).ravel())[1:]).pvalue > 1e-4


@pytest.mark.parametrize(("n_samples", "batch_size", "shape"), [(12, 4, (3, 4)), (10, 4, (3, 3)), (5, 64, (1, 5))])
def test_each_epoch_is_a_fresh_shuffle(n_samples, batch_size, shape):
    def record(state, rows):
        seen, count = state
        return (seen.at[count].set(rows), count + 1), {}

    start = (jnp.zeros((6 * shape[0], shape[1]), jnp.int32), 0)
    (seen, count), _ = minibatch_epochs(record, start, jnp.arange(n_samples), jax.random.key(0), 6, batch_size)
    epochs = np.asarray(seen).reshape(6, -1)
    assert count == 6 * shape[0]
    assert all(len(set(epoch)) == len(epoch) for epoch in epochs.tolist())
    assert set(epochs.ravel()) == set(range(n_samples))
    assert len({tuple(epoch) for epoch in epochs.tolist()}) >= 5

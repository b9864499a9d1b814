import numpy as np
import pytest

from canter.primitives.buffers.sum_tree import NumpySumTree


@pytest.mark.parametrize("n", [1, 2, 16, 17, 256, 257, 5000])
def test_search_equals_a_search_of_the_cumulative_sum(n):
    rng, tree = np.random.default_rng(n), NumpySumTree(n)
    masses = np.float32(rng.integers(4, size=n) * (rng.random(n) < 0.3))
    masses[rng.integers(n)] = 1
    for leaves in np.array_split(rng.permutation(n), 3):
        tree.set(leaves, masses[leaves])
    assert tree.total == masses.sum()
    fractions = np.append(rng.random(500), 0)
    np.testing.assert_array_equal(tree.find(fractions), masses.cumsum().searchsorted(fractions * tree.total, "right"))
    assert tree.find(np.array([1, 1 + 1e-9])).tolist() == [masses.nonzero()[0][-1]] * 2


def test_of_repeated_leaves_the_last_counts():
    tree = NumpySumTree(40)
    tree.set(np.array([3, 39, 3]), np.float32([100, 1, 2]))
    assert tree.total == 3

import itertools

import numpy as np
import pytest

from canter.kernels.cpu.rows import gather, scatter

# Both sides of every size at which the copy changes its method.
SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 1000]
STARTS = [0, *itertools.accumulate(SIZES)]
FIELDS = np.column_stack([STARTS[:-1], SIZES, STARTS[:-1]])
GUARD = 7


def by_field(rows):
    return np.concatenate([part.ravel() for part in np.split(rows, STARTS[1:-1], axis=1)])


@pytest.mark.parametrize("n", [0, 1, 15, 17, 200])
def test_gather_equals_indexing_and_writes_nothing_else(n):
    rng = np.random.default_rng(n)
    rows, indices = rng.integers(256, size=(9, STARTS[-1]), dtype=np.uint8), rng.integers(9, size=n)
    padded = np.full(n * STARTS[-1] + 200, GUARD, np.uint8)
    gather(rows, indices, FIELDS, padded[100:-100])
    np.testing.assert_array_equal(padded, np.pad(by_field(rows[indices]), 100, constant_values=GUARD))


@pytest.mark.parametrize(("first", "n"), [(0, 1), (149, 1), (149, 2), (3, 65), (100, 150)])
def test_scatter_wraps_and_writes_nothing_else(first, n):
    new = np.random.default_rng(n).integers(256, size=(n, STARTS[-1]), dtype=np.uint8)
    padded, expected = np.full((2, 152, STARTS[-1]), GUARD, np.uint8)
    expected[1 + (first + np.arange(n)) % 150] = new
    scatter(padded[1:-1], first, n, FIELDS, by_field(new))
    np.testing.assert_array_equal(padded, expected)

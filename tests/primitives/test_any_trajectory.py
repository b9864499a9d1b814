"""Apart from the estimators' other tests, which run on a GPU's machine that may have no Hypothesis."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.primitives.reference import ESTIMATORS, assert_close


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    shape=st.tuples(st.integers(1, 70), st.integers(1, 40)),
    gamma=st.floats(0, 1),
    end_rate=st.sampled_from([0, 0.05, 0.5, 1]),
    seed=st.integers(0, 2**32),
)
def test_kernel_and_formula_agree_on_any_trajectory(estimator, shape, gamma, end_rate, seed):
    inputs = estimator.inputs(shape, np.float64, end_rate, seed)
    expected = estimator.expected(*inputs, gamma=gamma)
    assert_close(estimator(*inputs, gamma=gamma), expected, np.float64)
    # A tensor for gamma rules the kernel out.
    by_formula = estimator(*map(torch.from_numpy, inputs), gamma=torch.tensor(gamma, dtype=torch.float64))
    assert_close([x.numpy() for x in by_formula], expected, np.float64)

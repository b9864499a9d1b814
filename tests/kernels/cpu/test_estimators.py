import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from canter.primitives import estimators
from tests.primitives.reference import ESTIMATORS, assert_close

GAE_IN_A_NEW_PROCESS = """
import canter
assert canter.compute_gae([1.0], [2.0], [10.0], [0], gamma=0.9).advantages[0] == 8
from canter.kernels.cpu.estimators import _gae
print(sum(_gae.stats.cache_hits.values()))
"""


def cache_hits(prelude="", **environment):
    command = [sys.executable, "-c", prelude + GAE_IN_A_NEW_PROCESS]
    return int(subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.PIPE).stdout)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
@pytest.mark.parametrize("convert", [np.copy, torch.tensor, np.ndarray.tolist])
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (2, 1), (2050, 1), (2051, 1), (19, 8), (70, 31), (19, 77)], ids=str)
def test_host_arrays_reach_the_kernel_and_are_left_alone(monkeypatch, estimator, convert, shape):
    monkeypatch.delattr(estimators, "backward_scan")
    inputs = estimator.inputs(shape)
    given = [convert(x) for x in inputs]
    assert_close([np.asarray(x) for x in estimator(*given)], estimator.expected(*inputs))
    assert all(np.array_equal(after, before) for after, before in zip(given, inputs, strict=True))


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
@pytest.mark.parametrize("shape", [(6, 64), (300, 8), (1500, 1)], ids=str)
def test_nan_stays_in_its_lane_and_episode_when_vectorised(estimator, shape):
    inputs = estimator.inputs(shape, end_rate=0)
    inputs[-1][2] = True
    expected = np.array(estimator.expected(*inputs))
    for x in inputs[:-2]:
        x[3:, ::2] = np.nan
    found = np.array(estimator(*inputs))
    assert_close(found[:, :3], expected[:, :3])
    assert_close(found[..., 1::2], expected[..., 1::2])


def test_a_second_process_loads_the_kernel_from_disk(tmp_path):
    assert [cache_hits(NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)] == [0, 1]


def test_it_works_where_no_cache_can_be_written():
    read_only = """
import tempfile
def refuse(*args, **kwargs):
    raise PermissionError
tempfile.TemporaryFile = refuse  # How Numba probes a folder; file modes would not stop root.
"""
    assert cache_hits(read_only) == 0

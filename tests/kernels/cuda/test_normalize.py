import numpy as np
import pytest

from canter import normalize_advantages
from tests.primitives.reference import assert_close

normalize = pytest.importorskip("canter.kernels.cuda.normalize")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("size", "block"), [(2125, 1024), (9301, 1024), (601, 16)], ids=["one", "two", "looping"])
def test_a_large_offset_costs_no_precision(device, monkeypatch, dtype, masked, size, block):
    monkeypatch.setattr(normalize, "BLOCK", block)
    rng = np.random.default_rng(0)
    x, used = (1e4 + rng.normal(size=size)).astype(dtype), rng.random(size) < (0.5 if masked else 1)
    used[:block] = not masked
    x[~used] = np.nan
    found = normalize_advantages(device.tensor(x), mask=device.tensor(used) if masked else None)
    exact = x.astype(np.float64) - 1e4
    assert_close(found.cpu(), np.where(used, (exact - exact[used].mean()) / (exact[used].std() + 1e-8), 0), dtype)
    assert device.launches == ["advantage_moments"] * (size != 2125) + ["normalize_advantages"]


def test_equal_advantages_give_exactly_zero_across_programs(device):
    assert not normalize_advantages(device.tensor(np.full(9301, 0.7, np.float32))).any()


def test_an_unmasked_nan_is_not_hidden(device):
    assert normalize_advantages(device.tensor([1, np.nan, 2])).isnan().all()

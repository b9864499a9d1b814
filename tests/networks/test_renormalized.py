import jax
import jax.numpy as jnp
import numpy as np
import pytest

from canter.networks.renormalized import BatchRenorm, Learning, Statistics

X = jnp.array([[1.0, 2.0, 6.0]])
BATCH = (X - 3) / np.sqrt(14 / 3 + 1e-3)


def renormalized(x, mean, variance, corrects):
    running = Statistics(jnp.full((1, 1), mean), jnp.full((1, 1), variance - 1e-3))
    return BatchRenorm(1)(x, running, None if corrects is None else Learning(0.9, jnp.asarray(corrects)))[0]


@pytest.mark.parametrize(
    ("mean", "variance", "corrects", "expected"),
    [
        (1.0, 4.0, None, (X - 1) / 2),
        (1.0, 4.0, False, BATCH),
        (1.0, 4.0, True, (X - 1) / 2),
        (-100.0, 0.01, True, 3 * BATCH + 5),
        (1e4, 1e4, True, BATCH / 3 - 5),
    ],
)
def test_the_result_is_the_running_statistics_within_limits(mean, variance, corrects, expected):
    np.testing.assert_allclose(renormalized(X, mean, variance, corrects), expected, atol=1e-5)


def test_the_gradient_is_the_batchs_scaled_by_the_correction():
    def slope(corrects):
        return jax.grad(lambda x: renormalized(x, 1.0, 4.0, corrects)[0, 0])(X)

    np.testing.assert_allclose(slope(True), slope(False) * np.sqrt(14 / 3 + 1e-3) / 2, rtol=1e-5)
    assert slope(True).sum() == pytest.approx(0, abs=1e-6)

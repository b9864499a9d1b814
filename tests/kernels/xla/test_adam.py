"""`descend` with its kernel, against Adam as its paper gives it, in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from canter.algorithms import Optimizer, descend
from canter.kernels.xla.loading import vector_lanes
from canter.kernels.xla.one_core import on_one_core

pytestmark = pytest.mark.skipif(not vector_lanes(), reason="this CPU gets the plain version")
SHAPES = [(), (0,), (7,), (8,), (3, 11), (64, 5)]
RULE = Optimizer(eps=1e-3, momentum=0.5)


def drawn(seed):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.normal(size=shape), np.float32) for shape in SHAPES]


def descent(model, rate, limit):
    """Five steps on the sum of `x**4 / 4`."""

    def step(trained, _):
        return descend(trained, lambda model: (sum(jnp.sum(x**4) for x in model) / 4, ()), rate, limit)[:2]

    with on_one_core(True):
        trained, norms = jax.lax.scan(step, RULE.start(model), length=5)
    return trained.model, norms


def reference(model, rate, limit):
    x, norms, first, second = np.concatenate([np.ravel(x) for x in model], dtype=np.float64), [], 0, 0
    for count in range(1, 6):
        norms.append(np.linalg.norm(x**3))
        gradient = x**3 * min(1, (limit or np.inf) / (norms[-1] + 1e-6))
        first, second = 0.5 * first + 0.5 * gradient, 0.999 * second + 0.001 * gradient**2
        x = x - rate * first / (1 - 0.5**count) / (np.sqrt(second / (1 - 0.999**count)) + 1e-3)
    return x, norms


def assert_as_reference(found, *arguments):
    x, norms = reference(*arguments)
    np.testing.assert_allclose(np.concatenate([np.ravel(x) for x in found[0]]), x, atol=2e-5)
    np.testing.assert_allclose(found[1], norms, rtol=2e-5)


@pytest.mark.parametrize("limit", [None, 0.5, 1e4])
def test_steps(limit):
    run = jax.jit(descent)
    assert "canter_adam" in run.lower(drawn(0), 0.1, limit).as_text()
    assert_as_reference(run(drawn(0), 0.1, limit), drawn(0), 0.1, limit)


def test_each_model_of_a_stack_has_its_own_rate_and_norm():
    models, rates = [drawn(0), drawn(1)], np.float32([0.1, 0.01])
    found = jax.jit(jax.vmap(descent, (0, 0, None)))([np.stack(x) for x in zip(*models, strict=True)], rates, 2.0)
    for place, model in enumerate(models):
        assert_as_reference(jax.tree.map(lambda x, place=place: x[place], found), model, rates[place], 2.0)


def test_a_step_can_be_differentiated():
    model = [np.float32([0.5, -2, 1])]
    found = jax.jit(jax.grad(lambda rate: descent(model, rate, 2.0)[0][0].sum()))(0.1)
    above, below = (reference(model, 0.1 + step, 2.0)[0].sum() for step in (1e-6, -1e-6))
    assert found == pytest.approx((above - below) / 2e-6, rel=1e-3)


def test_a_gradient_that_is_not_finite_shows_in_the_norm():
    assert np.isnan(jax.jit(descent)([np.float32([1, np.nan])], 0.1, 0.5)[1]).all()

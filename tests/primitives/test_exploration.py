import jax
import numpy as np
import pytest
import scipy.stats

from canter import (
    DeterministicPolicy,
    DimensionMismatch,
    InvalidDistribution,
    InvalidHyperparameter,
    OrnsteinUhlenbeck,
    RlHandle,
)
from tests.primitives.frameworks import assert_close, differentiable, everywhere, generator, gradients, host, put


@everywhere
def test_exploration_is_gaussian_and_stays_inside_the_bounds(place):
    action = put(place, np.tile([1.0, 3.0], (10_000, 1)))
    policy = DeterministicPolicy(action, low=[-9, 0], high=[9, 2.9])
    noisy = policy.explore(generator(place), 0.5)
    assert type(noisy) is type(action) and noisy.dtype == action.dtype
    assert scipy.stats.kstest(host(noisy)[:, 0], scipy.stats.norm(1, 0.5).cdf).pvalue > 1e-4
    assert host(noisy)[:, 1].max() == np.float32(2.9)
    assert_close(policy.mode()[0], [1, 2.9])


@everywhere
def test_target_noise_is_clipped_before_the_action_is(place):
    target = host(DeterministicPolicy(put(place, [[0, 0.9]] * 10_000)).smooth_target(generator(place), 0.5, 0.5))
    assert_close([*target.min(0), *target.max(0)], [-0.5, 0.4, 0.5, 1])
    assert np.mean(target[:, 0] == 0.5) == pytest.approx(scipy.stats.norm.sf(1), abs=0.02)


@differentiable
def test_gradients_pass_up_to_the_bounds(place):
    assert gradients(place, lambda x: DeterministicPolicy(x).mode(), [0, 1, 2])[0].tolist() == [1, 1, 0]


@everywhere
def test_ornstein_uhlenbeck_has_its_variance_and_correlation(place):
    process, rng = OrnsteinUhlenbeck((100, 100), theta=0.25, sigma=0.3), generator(place)
    samples = [process.sample(generator(place, t) if place == "jax" else rng) for t in range(30)]
    assert type(samples[0]) is type(put(place, [0])) and host(samples[0]).dtype == np.float32
    first, before, last = (host(samples[t]).ravel() for t in (0, -2, -1))
    assert (first.std(), last.std()) == pytest.approx((0.3, 0.3 / np.sqrt(1 - 0.75**2)), rel=0.03)
    assert np.corrcoef(before, last)[0, 1] == pytest.approx(0.75, abs=0.02)
    process.reset()
    assert_close(process.sample(generator(place)), samples[0])


def test_editing_a_sample_leaves_the_process_alone():
    process, handle = OrnsteinUhlenbeck(3), RlHandle()
    process.sample(handle)[:] = 1e6
    assert abs(process.sample(handle)).max() < 10


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: DeterministicPolicy([0.0], low=1, high=0), InvalidHyperparameter),
        (lambda: DeterministicPolicy([0.0, 0.0], low=[0, 0, 0]), DimensionMismatch),
        (lambda: DeterministicPolicy([np.nan]), InvalidDistribution),
        (lambda: DeterministicPolicy([0.0]).explore(RlHandle(), -1), InvalidHyperparameter),
        (lambda: DeterministicPolicy([0.0]).smooth_target(RlHandle(), 1, -1), InvalidHyperparameter),
        (lambda: OrnsteinUhlenbeck(2, theta=3), InvalidHyperparameter),
        (lambda: OrnsteinUhlenbeck(-1), InvalidHyperparameter),
        (lambda: OrnsteinUhlenbeck(2).sample(None), InvalidHyperparameter),
        (lambda: jax.jit(OrnsteinUhlenbeck(2).sample)(jax.random.key(0)), InvalidHyperparameter),
    ],
)
def test_misuse_is_refused(call, error):
    with pytest.raises(error):
        call()

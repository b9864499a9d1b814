import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import torch
from torch import distributions

from canter import (
    CategoricalPolicy,
    DimensionMismatch,
    GaussianPolicy,
    InvalidDistribution,
    InvalidHyperparameter,
    RlHandle,
)
from tests.primitives.frameworks import assert_close, differentiable, everywhere, generator, gradients, host, put

seeds = pytest.mark.parametrize("seed", range(3))


def assert_matches_torch(place, ours, theirs, *values):
    """In value and in gradient, `theirs` being worked in float64."""
    leaves = [torch.tensor(x, requires_grad=True) for x in values]
    expected = theirs(*leaves)
    assert_close((jax.jit(ours) if place == "jax" else ours)(*(put(place, x) for x in values)), expected, 1e-4)
    if place != "numpy":
        slopes = torch.autograd.grad(expected.sum(), leaves)
        for found, slope in zip(gradients(place, ours, *values), slopes, strict=True):
            assert_close(found, slope, 1e-4)


@everywhere
@seeds
def test_categorical_matches_torch_distributions(place, seed):
    rng = np.random.default_rng(seed)
    shape = [(5,), (4, 3), (2, 3, 7)][seed]
    actions, mask = rng.integers(shape[-1], size=shape[:-1]), rng.random(shape) < 0.7
    np.put_along_axis(mask, np.asarray(actions)[..., None], True, -1)

    def ours(a, b):
        policy = CategoricalPolicy(a, mask=mask, temperature=0.7)
        return policy.log_prob(actions) + 2 * policy.entropy() + 3 * policy.kl(CategoricalPolicy(b))

    def theirs(a, b):
        policy = distributions.Categorical(logits=(a / 0.7).masked_fill(torch.tensor(~mask), -1e4))
        kl = distributions.kl_divergence(policy, distributions.Categorical(logits=b))
        return policy.log_prob(torch.tensor(actions)) + 2 * policy.entropy() + 3 * kl

    assert_matches_torch(place, ours, theirs, *rng.normal(size=(2, *shape)) * 2)


@everywhere
@seeds
@pytest.mark.parametrize("squash", [False, True])
def test_gaussian_matches_torch_distributions(place, seed, squash):
    rng = np.random.default_rng(seed)
    shape, std_shape = [((3,), ()), ((4, 2), (2,)), ((2, 4, 3), (2, 4, 3))][seed]

    def ours(mean, log_std, other_mean, action):
        policy, other = GaussianPolicy(mean, log_std, squash=squash), GaussianPolicy(other_mean, 0.5, squash=squash)
        return policy.log_prob(action) + 2 * policy.kl(other) + 3 * GaussianPolicy(mean, log_std).entropy()

    def theirs(mean, log_std, other_mean, action):
        normal = distributions.Normal(mean, log_std.exp())
        policy = distributions.TransformedDistribution(normal, [distributions.TanhTransform()] * squash)
        kl = distributions.kl_divergence(normal, distributions.Normal(other_mean, math.exp(0.5)))
        return (policy.log_prob(action) + 2 * kl + 3 * normal.entropy()).sum(-1)

    values = (
        rng.normal(size=shape),
        rng.uniform(-1, 1, std_shape),
        rng.normal(size=shape),
        rng.uniform(-0.9, 0.9, shape),
    )
    assert_matches_torch(place, ours, theirs, *values)


@everywhere
@pytest.mark.parametrize("hidden", [1e9, np.nan, np.inf, -np.inf])
def test_a_masked_logit_counts_for_nothing(place, hidden):
    policy = CategoricalPolicy(put(place, [0, 0, hidden]), mask=[1, 1, 0])
    assert_close(policy.probs, [0.5, 0.5, 0])
    assert_close(policy.entropy(), 0.6931, 1e-4)
    assert policy.log_prob(2) == -np.inf and policy.mode() == 0
    assert CategoricalPolicy(put(place, [0, 0, 0])).kl(policy) == np.inf
    if place != "numpy":

        def loss(logits):
            policy = CategoricalPolicy(logits, mask=[1, 1, 0])
            return policy.entropy() + policy.log_prob(0) + policy.kl(policy)

        assert_close(gradients(place, loss, [0, 0, hidden])[0], [0.5, -0.5, 0])


@everywhere
def test_categorical_samples_have_the_right_frequencies(place):
    logits, mask = np.tile(np.log([1, 2, 50, 3]), (20_000, 1)), np.tile([1, 1, 0, 1], (20_000, 1))
    policy = CategoricalPolicy(put(place, logits), mask=mask, temperature=0.5)
    actions, log_probs = policy.sample_and_log_prob(generator(place))
    counts, probs = np.bincount(host(actions)), np.array([1, 4, 0, 9]) / 14
    assert counts[2] == 0 and scipy.stats.chisquare(counts[probs > 0], 20_000 * probs[probs > 0]).pvalue > 1e-4
    assert_close(log_probs, np.log(probs[host(actions)]))


@everywhere
@pytest.mark.parametrize("squash", [False, True])
def test_gaussian_samples_follow_their_density(place, squash):
    policy = GaussianPolicy(put(place, np.full((20_000, 1), 0.3)), math.log(0.5), squash=squash)
    actions, log_probs = policy.sample_and_log_prob(generator(place))
    actions, normal = host(actions)[:, 0].astype(np.float64), scipy.stats.norm(0.3, 0.5)
    unsquashed = np.arctanh(actions) if squash else actions
    assert scipy.stats.kstest(unsquashed, normal.cdf).pvalue > 1e-4
    assert_close(log_probs, normal.logpdf(unsquashed) - (np.log1p(-(actions**2)) if squash else 0), 1e-3)
    entropy = normal.entropy() + squash * normal.expect(lambda x: -2 * np.log(np.cosh(x)), lb=-6, ub=6)
    assert host(policy.entropy(generator(place, 1))).mean() == pytest.approx(entropy, abs=0.02)
    assert_close(policy.mode()[0], [math.tanh(0.3) if squash else 0.3])


@differentiable
def test_samples_are_reparameterised(place):
    noise = np.random.default_rng(0).standard_normal(3, np.float32)
    rng = generator("jax") if place == "jax" else RlHandle()
    noise = host(jax.random.normal(rng, (3,))) if place == "jax" else noise
    by_mean, by_log_std = gradients(place, lambda *x: GaussianPolicy(*x).sample(rng), [0, 1, 2], [0, 1, 9])
    assert_close(by_mean, np.ones(3))
    assert_close(by_log_std, noise * [1, math.e, 0])


@everywhere
def test_a_saturated_tanh_keeps_its_density(place):
    policy = GaussianPolicy(put(place, [0]), put(place, [0]), squash=True)
    assert float(policy.log_prob([1], pre_tanh=[10])) == pytest.approx(-32.3052, abs=1e-4)
    assert np.isfinite(float(policy.log_prob([1]))) and float(policy.log_prob([1])) == pytest.approx(
        float(policy.log_prob([-1]))
    )
    if place != "numpy":
        slopes = gradients(
            place, lambda m, s, a: GaussianPolicy(m, s, squash=True).log_prob(a), [0, 0], [0, 0], [1, -1]
        )
        assert np.isfinite(slopes).all() and slopes[0][0] > 0 > slopes[0][1]


@everywhere
def test_log_std_is_clamped(place):
    assert_close(GaussianPolicy(put(place, [0, 0]), [-99, 99]).entropy(), math.log(2 * math.pi * math.e) - 18)


@pytest.mark.parametrize(
    ("array", "tolerance"),
    [
        (lambda x: x, 1e-12),
        (lambda x: x[::-1].copy()[::-1], 1e-12),
        (np.float16, 2e-3),
        (lambda x: torch.tensor(x.T.copy()).T, 1e-12),
        (lambda x: torch.tensor(x).half(), 2e-3),
        (lambda x: torch.tensor(x).bfloat16(), 1e-2),
        (lambda x: jnp.asarray(x, jnp.bfloat16), 1e-2),
    ],
)
def test_results_keep_the_dtype_and_half_precision_is_summed_wider(array, tolerance):
    zeros = array(np.zeros((2, 70_000)))
    entropies = CategoricalPolicy(zeros).entropy(), GaussianPolicy(zeros[:, :5000], 0).entropy()
    for found, expected in zip(entropies, (math.log(70_000), 2500 * math.log(2 * math.pi * math.e)), strict=True):
        assert found.dtype == zeros.dtype and float(found[0]) == pytest.approx(expected, rel=tolerance)
    assert GaussianPolicy(zeros[:, :3], 0, squash=True).sample(RlHandle()).dtype == zeros.dtype


@everywhere
def test_wrong_shapes_are_never_broadcast(place):
    x = put(place, np.zeros((4, 4)))
    for call in (
        lambda: CategoricalPolicy(x).log_prob(x[:, :1]),
        lambda: CategoricalPolicy(x, mask=[1, 1, 1, 1]),
        lambda: CategoricalPolicy(x).kl(CategoricalPolicy(x[:1])),
        lambda: CategoricalPolicy(x[:, :0]),
        lambda: GaussianPolicy(x, x[:, :1]),
        lambda: GaussianPolicy(x[:, :1], 0).log_prob(x[:, 0]),
        lambda: GaussianPolicy(x, x, squash=True).log_prob(x, pre_tanh=x[0]),
        lambda: GaussianPolicy(x, x).kl(GaussianPolicy(x[0], 0)),
    ):
        with pytest.raises(DimensionMismatch):
            call()


@pytest.mark.parametrize("place", ["numpy", "cpu"])
def test_what_is_no_distribution_is_refused(place):
    zeros, nan = put(place, [0, 0]), put(place, [0, np.nan])
    for call in (
        lambda: CategoricalPolicy(nan),
        lambda: CategoricalPolicy(zeros, mask=[0, 0]),
        lambda: CategoricalPolicy(zeros).log_prob(2),
        lambda: GaussianPolicy(nan, zeros),
        lambda: GaussianPolicy(zeros, nan),
        lambda: GaussianPolicy(zeros, zeros, squash=True).log_prob([0, 1.5]),
        lambda: GaussianPolicy(zeros, zeros, squash=True).kl(GaussianPolicy(zeros, zeros)),
    ):
        with pytest.raises(InvalidDistribution):
            call()
    for call in (
        lambda: CategoricalPolicy(zeros, temperature=0),
        lambda: CategoricalPolicy(zeros).sample(0),
        lambda: GaussianPolicy(zeros, zeros, squash=True).entropy(),
    ):
        with pytest.raises(InvalidHyperparameter):
            call()


def test_a_host_generator_is_refused_under_jit():
    with pytest.raises(InvalidHyperparameter, match="JAX key"):
        jax.jit(lambda x: GaussianPolicy(x, x).sample(RlHandle()))(jnp.zeros(2))


@pytest.mark.parametrize("actions", [[3, -1, 2], [0.5, math.nan, 2.0]])
def test_a_traced_action_out_of_range_is_impossible(actions):
    with jax.numpy_rank_promotion("raise"):
        found = jax.jit(lambda a: CategoricalPolicy(jnp.zeros((3, 3))).log_prob(a))(jnp.array(actions))
    assert_close(found, [-math.inf, -math.inf, -math.log(3)])

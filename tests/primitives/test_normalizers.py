import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter import (
    DimensionMismatch,
    InvalidHyperparameter,
    NonFiniteError,
    ObservationNormalizer,
    RewardNormalizer,
    RunningStats,
)
from canter.primitives.moments import COUNT_BASE, no_moments, update_moments
from tests.primitives.frameworks import CUDA, assert_close, everywhere, gradients, host, put


@everywhere
def test_batches_and_merges_give_the_statistics_of_all_the_data(place):
    data = np.random.default_rng(0).normal(3, 2, (21, 2, 3))
    stats, other = RunningStats((2, 3)), RunningStats((2, 3))
    for batch in (data[0], data[1:1], data[1:13].reshape(3, 4, 2, 3)):
        stats.update(put(place, batch))
    other.update(data[13:])
    stats.merge(other)
    stats.merge(RunningStats((2, 3)))
    assert (stats.count, other.count) == (21, 8) and type(stats.mean) is type(put(place, [0]))
    for found, expected in ((stats.mean, data.mean(0)), (stats.var, data.var(0)), (stats.std, data.std(0))):
        assert_close(found, expected)


@everywhere
@pytest.mark.parametrize("batches", [[[10_000, 10_001, 10_002]], [10_000, 10_001, 10_002]])
def test_a_large_mean_does_not_swamp_the_variance(place, batches):
    stats = RunningStats()
    for batch in batches:
        stats.update(put(place, batch))
    assert float(stats.std) == pytest.approx(0.8165, abs=1e-4)


@everywhere
def test_a_constant_feature_maps_to_zero(place):
    normalizer = ObservationNormalizer(2)
    for _ in range(3):
        assert (host(normalizer(put(place, [[0.7, 12345.678]] * 7))) == 0).all()


@everywhere
@pytest.mark.parametrize("power", [24, 31, 40])
def test_the_count_keeps_rising(place, power):
    stats = RunningStats()
    stats.update(put(place, 1))
    for _ in range(power):
        stats.merge(stats)
    for _ in range(3):
        stats.update(put(place, 1))
    assert stats.count == 2**power + 3


def test_the_pure_count_carries_over_under_jit():
    start = no_moments(jnp, (), jnp.float32)._replace(
        count_high=jnp.float32(2047), count_low=jnp.float32(COUNT_BASE - 1)
    )
    moments = jax.jit(update_moments)(start, jnp.ones(3))
    assert int(moments.count_high) * COUNT_BASE + int(moments.count_low) == 2**31 + 2


@everywhere
def test_observations_are_standardised_and_clipped(place):
    normalizer = ObservationNormalizer(spaces.Box(-9, 9, (2,)), clip=3)
    assert_close(normalizer(put(place, [1, 7]), update=False), [1, 3])
    assert_close(normalizer(put(place, [[0, 10], [2, 30]])), [[-1, -1], [1, 1]])
    assert_close(normalizer(put(place, [3, -99]), update=False), [2, -3])
    assert normalizer.stats.count == 2


@pytest.mark.parametrize(
    ("obs", "dtype"),
    [
        (np.uint8([0, 200]), np.float32),
        (np.float16([0, 60_000]), np.float16),
        (np.float64([2, 9, 0])[::-2], np.float64),
        ([0, 2], np.float64),
        (torch.tensor([0, 200], dtype=torch.uint8), torch.float32),
        (torch.tensor([0, 200], dtype=torch.bfloat16), torch.bfloat16),
        (torch.tensor([0.0, 200], requires_grad=True), torch.float32),
        (jnp.array([0, 60_000], jnp.float16), jnp.float16),
    ],
)
def test_results_keep_the_dtype(obs, dtype):
    normalizer = ObservationNormalizer(())
    found = normalizer(obs)
    assert found.dtype == dtype and found.tolist() == pytest.approx([-1, 1])
    assert not getattr(normalizer.stats.mean, "requires_grad", False)


@pytest.mark.parametrize("place", ["cpu", CUDA])
def test_frozen_statistics_pass_gradients(place):
    normalizer = ObservationNormalizer(1)
    normalizer([[0], [4]])
    assert_close(gradients(place, lambda x: normalizer(x, update=False), [1])[0], [0.5])


@everywhere
def test_rewards_are_scaled_as_a_plain_loop_does_across_a_save(place):
    rng = np.random.default_rng(0)
    normalizer, sums, seen = RewardNormalizer(3, gamma=0.9, clip=2), np.zeros(3), []
    for t in range(20):
        rewards, dones = rng.normal(size=3) ** 3, rng.random(3) < 0.3
        sums = 0.9 * sums + rewards
        seen += sums.tolist()
        sums[dones] = 0
        expected = np.clip(rewards / np.std(seen), -2, 2)
        assert_close(normalizer(put(place, rewards), put(place, dones, bool)), expected, 1e-4)
        assert_close(normalizer(put(place, rewards), dones, update=False), expected, 1e-4)
        if t == 10:
            state, normalizer = normalizer.state_dict(), RewardNormalizer(3, gamma=0.9, clip=2)
            normalizer.load_state_dict(state)


@everywhere
def test_clip_mode_only_clips(place):
    assert RewardNormalizer(3, clip=1, mode="clip")(put(place, [-5, 0.5, 5]), [0, 0, 1]).tolist() == [-1, 0.5, 1]


def test_statistics_follow_the_data_between_frameworks():
    saved, loaded = ObservationNormalizer(()), ObservationNormalizer(())
    for value, place in enumerate(["cpu", "jax", "numpy", "cpu"]):
        saved(put(place, value))
    loaded.load_state_dict(saved.state_dict())
    assert (loaded.stats.count, loaded.stats.mean, loaded.stats.var) == pytest.approx((4, 1.5, 1.25))


def test_nothing_is_read_back_from_a_device():
    x = torch.empty(3, device="meta")
    assert ObservationNormalizer(3)(x).is_meta and RewardNormalizer(3)(x, x > 0).is_meta


def test_a_refused_call_changes_nothing():
    obs, rewards = ObservationNormalizer(2), RewardNormalizer(2)
    obs([1, 2]), rewards([1, 2], [0, 0])
    before = str((obs.state_dict(), rewards.state_dict()))
    for call, error in (
        (lambda: obs([[1], [2]]), DimensionMismatch),
        (lambda: obs(1), DimensionMismatch),
        (lambda: obs([1, np.nan]), NonFiniteError),
        (lambda: jax.jit(lambda x: obs(x))(jnp.ones(2)), InvalidHyperparameter),
        (lambda: obs.stats.merge(RunningStats()), DimensionMismatch),
        (lambda: obs.load_state_dict(RunningStats(3).state_dict()), DimensionMismatch),
        (lambda: rewards([[1], [2]], [[0], [0]]), DimensionMismatch),
        (lambda: rewards([1, 2], [[0], [0]]), DimensionMismatch),
        (lambda: rewards([1, np.inf], [0, 0]), NonFiniteError),
        (lambda: rewards.load_state_dict(RewardNormalizer(3).state_dict()), DimensionMismatch),
        (lambda: rewards.load_state_dict({}), DimensionMismatch),
        (lambda: RewardNormalizer(2, mode="returns"), InvalidHyperparameter),
        (lambda: ObservationNormalizer(2, clip=0), InvalidHyperparameter),
    ):
        with pytest.raises(error):
            call()
        assert str((obs.state_dict(), rewards.state_dict())) == before


@pytest.mark.parametrize("update", [False, True])
def test_traced_input_is_refused_since_jit_would_freeze_the_statistics(update):
    for call in (lambda x: ObservationNormalizer(1)(x, update), lambda x: RewardNormalizer(1)(x, [False], update)):
        with pytest.raises(InvalidHyperparameter, match="later updates"):
            jax.jit(call)(jnp.ones(1))


@pytest.mark.parametrize("shape", [np.prod((3,)), (np.int32(3),), spaces.Box(0, 1, (3,))])
def test_a_numpy_integer_is_a_size(shape):
    assert RunningStats(shape).mean.shape == (3,)


@pytest.mark.parametrize("place", ["numpy", "cpu"])
def test_mean_and_var_are_copies(place):
    stats = RunningStats(1)
    stats.update(put(place, [[0], [2]]))
    stats.mean[0] = stats.var[0] = 9
    assert stats.mean[0] == stats.var[0] == 1

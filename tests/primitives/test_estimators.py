import gymnasium
import jax
import numpy as np
import pytest
import torch

from canter import (
    DimensionMismatch,
    InvalidHyperparameter,
    compute_gae,
    compute_retrace,
    compute_returns,
    compute_td_lambda,
    compute_vtrace,
    normalize_advantages,
    td_error,
)
from canter.primitives.estimators import n_step_return
from tests.primitives.reference import ESTIMATORS, assert_close

NAN = float("nan")
each_estimator = pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)


def test_truncation_bootstraps_and_termination_does_not(scan_path):
    rewards, values, finals, log_ratios = ([[x] * 3] for x in (1.0, 2.0, 10.0, 0.0))
    flags, expected = ([[0, 1, 1]], [[1, 0, 1]]), np.array([[8, -1, -1]])
    assert_close(scan_path(compute_gae, rewards, values, finals, *flags, gamma=0.9)[0], expected)
    assert_close(scan_path(compute_td_lambda, rewards, finals, *flags, gamma=0.9), expected + 2)
    for function in (compute_vtrace, compute_retrace):
        assert_close(
            scan_path(function, rewards, values, finals, log_ratios, *flags, gamma=0.9), (expected + 2, expected)
        )


def test_gae_stops_its_trace_at_a_time_limit(scan_path):
    arrays = [1.0, 1, 1], [2.0, 2, 100], [2.0, 10, 100], [0, 0, 0], [0, 1, 0]
    assert_close(scan_path(compute_gae, *arrays, gamma=0.9, lam=0.5), ([4.4, 8, -9], [6.4, 10, 91]))


def test_vtrace_takes_nothing_from_the_next_episode(scan_path):
    arrays = [1.0] * 4, [2.0, 2, 50, 50], [2.0, 10, 50, 50], [0.0] * 4, [0] * 4, [0, 1, 0, 0]
    assert_close(scan_path(compute_vtrace, *arrays, gamma=0.9), ([10, 10, 42.4, 46], [8, 8, -7.6, -4]))


def test_retrace_is_cut_by_the_ratio_of_the_next_step(scan_path):
    arrays = [0.0, 8.0], [0.0, 0.0], [0.0, 0.0], np.log(np.float32([0.1, 0.5])), [0, 1]
    assert_close(scan_path(compute_retrace, *arrays, gamma=1)[0], [4, 8])


def test_return_to_go_adds_a_tail_only_when_given_values(scan_path):
    rewards, none, limit = [1.0, 2, 4], [0, 0, 0], [0, 1, 0]
    assert_close(scan_path(compute_returns, rewards, none, gamma=1), [7, 6, 4])
    assert_close(scan_path(compute_returns, rewards, none, limit, gamma=1), [3, 2, 4])
    assert_close(scan_path(compute_returns, rewards, none, limit, gamma=1, next_values=[NAN, 10, 20]), [13, 12, 24])


@each_estimator
@pytest.mark.parametrize("shape", [(1,), (37,), (11, 3, 2)], ids=str)
def test_every_path_agrees_with_a_plain_loop(scan_path, estimator, shape):
    inputs = estimator.inputs(shape)
    found = scan_path(estimator, *inputs)
    assert {x.dtype for x in found} == {np.dtype(np.float32)}
    assert_close(found, estimator.expected(*inputs))


@each_estimator
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_results_keep_the_dtype_and_its_precision(scan_path, estimator, dtype):
    inputs = estimator.inputs((13, 2), dtype)
    with jax.enable_x64(dtype == np.float64):
        found = scan_path(estimator, *inputs)
    assert {x.dtype for x in found} == {np.dtype(dtype)}
    assert_close(found, estimator.expected(*inputs), dtype)


@pytest.mark.parametrize("ones", [torch.ones(4096, dtype=torch.bfloat16), jax.numpy.ones(4096, "bfloat16")], ids=type)
def test_half_precision_is_accumulated_in_float32(ones):
    returns = compute_returns(ones, ones * 0, gamma=1)
    assert returns.dtype == ones.dtype
    assert float(returns[0]) == 4096  # A bfloat16 sum of ones stalls at 256.


@each_estimator
@pytest.mark.parametrize("flag", [-2, -1], ids=["terminated", "truncated"])
def test_joined_episodes_equal_episodes_apart_even_beside_nan(scan_path, estimator, flag):
    inputs = estimator.inputs((12, 2), end_rate=0)
    inputs[flag][3] = inputs[flag][7] = True
    apart = [estimator.expected(*(x[part] for x in inputs)) for part in (slice(4), slice(8, None))]
    for x in inputs[:-2]:
        x[4:8] = NAN
    if flag == -2:
        inputs[min(2, estimator.n_reals - 1)][3] = NAN  # The next value of a terminal step.
    joined = np.array(scan_path(estimator, *inputs))
    assert_close(joined[:, :4], apart[0])
    assert_close(joined[:, 8:], apart[1])
    assert np.isnan(joined[:, 4:8]).all()


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("estimator", ESTIMATORS[2:], ids=repr)
def test_ratios_that_overflow_or_vanish_are_capped(scan_path, estimator):
    inputs = estimator.inputs((4,), end_rate=0)
    inputs[3][:] = [200, -np.inf, 200, -200]
    assert_close(scan_path(estimator, *inputs), estimator.expected(*inputs))


@each_estimator
def test_strided_read_only_and_mixed_arrays_are_taken(estimator):
    inputs = [x.T[::-2] for x in estimator.inputs((5, 18))]
    expected = estimator.expected(*inputs)
    for x in inputs:
        x.flags.writeable = False
    assert_close(estimator(*inputs), expected)
    assert_close(estimator(*(x.tolist() for x in inputs)), expected)
    assert_close(estimator(*inputs[:-2], *(x.astype(np.float32) for x in inputs[-2:])), expected)
    strided = [torch.tensor(x.T.copy()).T for x in inputs]
    for arrays in (strided, [strided[0], *inputs[1:]], [inputs[0], *strided[1:]]):
        assert_close([x.numpy() for x in estimator(*arrays)], expected)


@each_estimator
def test_jax_runs_eagerly_and_maps_over_envs_and_gamma(estimator):
    inputs, gammas = estimator.inputs((9, 3)), np.float32([0.5, 0.9, 1.0])
    assert_close(estimator(*map(jax.numpy.asarray, inputs)), estimator.expected(*inputs))
    mapped = jax.vmap(lambda gamma, arrays: estimator(*arrays, gamma=gamma), (0, 1), 1)(gammas, inputs)
    assert_close(mapped, estimator.expected(*inputs, gamma=gammas.astype(np.float64)))


@each_estimator
def test_torch_can_map_and_compile_whole(estimator):
    inputs = estimator.inputs((5, 3))
    for transformed in (torch.vmap(estimator, 1, 1), torch.compile(estimator, backend="eager", fullgraph=True)):
        assert_close([x.numpy() for x in transformed(*map(torch.from_numpy, inputs))], estimator.expected(*inputs))


@each_estimator
def test_results_carry_no_gradient(gradient_path, estimator):
    *reals, terminated, _ = estimator.inputs((5,))

    def total(*reals, terminated):
        return reals[0].sum() + sum(x.sum() for x in estimator(*reals, terminated))

    first, *others = gradient_path.gradients(total, *reals, terminated=terminated)
    assert (first == 1).all()
    assert not np.any(others)


@each_estimator
def test_a_column_is_never_broadcast(path, estimator):
    inputs = estimator.inputs((4,))
    for i, x in enumerate(inputs):
        for wrong in (x[:, None], x[:3]):
            with pytest.raises(DimensionMismatch, match="needs the shape of rewards"):
                path(estimator, *inputs[:i], wrong, *inputs[i + 1 :])


@each_estimator
def test_no_steps_are_refused_and_no_envs_give_nothing(path, estimator):
    with pytest.raises(DimensionMismatch, match="at least one step"):
        path(estimator, *estimator.inputs((0, 2)))
    assert path(estimator, *estimator.inputs((2, 0)))[0].shape == (2, 0)


@each_estimator
@pytest.mark.parametrize("bad", [-0.1, NAN, "0.9", None])
def test_bad_hyperparameters_are_refused_by_name(estimator, bad):
    for name in estimator.options:
        with pytest.raises(InvalidHyperparameter, match=name):
            estimator(*estimator.inputs((3,)), **{name: bad})


def test_gae_normalizes_the_advantages_alone(path):
    inputs = ESTIMATORS[0].inputs((9, 2))
    advantages, returns = ESTIMATORS[0].expected(*inputs)
    expected = (advantages - advantages.mean()) / advantages.std(), returns
    assert_close(path(ESTIMATORS[0], *inputs, normalize=True), expected)


def test_gae_matches_stable_baselines3():
    buffers = pytest.importorskip("stable_baselines3.common.buffers")
    rewards, values, next_values, terminated, truncated = ESTIMATORS[0].inputs((64, 4))
    ended, space = terminated | truncated, gymnasium.spaces.Discrete(2)
    next_values[:-1] = np.where(ended[:-1], next_values[:-1], values[1:])
    theirs = buffers.RolloutBuffer(64, space, space, "cpu", gae_lambda=0.8, gamma=0.9, n_envs=4)
    # Their collector folds a time limit's bootstrap into the reward.
    theirs.rewards[:] = rewards + 0.9 * next_values * (truncated & ~terminated)
    theirs.values[:], theirs.episode_starts[1:] = values, ended[:-1]
    theirs.compute_returns_and_advantage(torch.from_numpy(next_values[-1]), ended[-1])
    assert_close(
        ESTIMATORS[0](rewards, values, next_values, terminated, truncated), (theirs.advantages, theirs.returns)
    )


def test_td_error_is_target_minus_estimate(path):
    arrays = [1.0, 1.0], [2.0, 2.0], [10.0, NAN], [0, 1]
    assert_close(path(td_error, *arrays, gamma=0.9), [8, -1])
    assert_close(path(td_error, *arrays, gamma=[0.25, 0.5]), [1.5, -1])
    for i, x in enumerate(arrays):
        with pytest.raises(DimensionMismatch):
            path(td_error, *arrays[:i], np.array(x)[:, None], *arrays[i + 1 :])
    with pytest.raises(DimensionMismatch, match="gamma"):
        path(td_error, *arrays, gamma=[[0.5], [0.5]])


@pytest.mark.parametrize("advantages", [[3.0], [0.7] * 7])
def test_equal_advantages_normalize_to_exactly_zero(path, advantages):
    assert not path(normalize_advantages, advantages).any()


def test_normalizing_survives_a_large_offset_and_masked_nans(path):
    assert_close(path(normalize_advantages, [10000.0, 10001, 10002]), [-(1.5**0.5), 0, 1.5**0.5])
    assert_close(path(normalize_advantages, [NAN, 2, 4, 1e9], mask=[0, 1, 1, 0]), [0, -1, 1, 0])
    assert_close(path(normalize_advantages, [NAN, 2], mask=[0, 0]), [0, 0])
    with pytest.raises(DimensionMismatch, match="mask"):
        path(normalize_advantages, [1.0, 2], mask=[[1], [1]])
    with pytest.raises(DimensionMismatch, match="at least one entry"):
        path(normalize_advantages, [])


def test_n_step_return_stops_at_the_first_end(path):
    rewards, ended = [[1.0, 1], [2, 2], [4, NAN]], [[False, False], [False, True], [False, False]]
    assert_close(path(n_step_return, rewards, ended, gamma=0.5), ([3, 2], [0.125, 0.25], [2, 1]))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_list_of_tensors_is_told_to_stack(requires_grad):
    with pytest.raises(InvalidHyperparameter, match=r"torch\.stack"):
        compute_gae([1.0, 1.0], [torch.ones((), requires_grad=requires_grad)] * 2, [1.0, 1.0], [0, 0])


def test_an_array_of_discounts_is_checked():
    with pytest.raises(InvalidHyperparameter, match="gamma"):
        td_error([1.0], [0.0], [1.0], [0], gamma=[5.0])

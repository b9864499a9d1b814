import dataclasses

import numpy as np
import pytest

from canter import DimensionMismatch, InvalidHyperparameter, dpo_loss, group_advantages, grpo_loss
from tests.primitives.reference import assert_close

NAN = float("nan")


@pytest.mark.parametrize("rewards", [[1.0] * 4, [0.7] * 7, [5.0]])
def test_equal_rewards_give_exactly_zero(path, rewards):
    assert not path(group_advantages, [rewards, [3 * x for x in rewards]]).any()


def test_an_unscored_completion_is_left_out_of_its_group(path):
    found = path(group_advantages, [[1, NAN, 3], [NAN, NAN, NAN], [NAN, 7, NAN], [0, 30, 60]])
    assert_close(found, [[-1, 0, 1], [0, 0, 0], [0, 0, 0], [-(1.5**0.5), 0, 1.5**0.5]])


def test_rewards_must_come_in_groups(path):
    with pytest.raises(DimensionMismatch, match=r"\[prompts, group\]"):
        path(group_advantages, [1.0, 2.0])


def test_a_masked_token_cannot_overflow_the_kl(path):
    found = path(grpo_loss, [[0.0, 0]], [[0.0, 0]], [0.0], [[1, 0]], ref_log_probs=[[-1.0, 200]], beta=0.5)
    assert_close([found.kl, found.total], [np.exp(-1), np.exp(-1) / 2])


def test_grpo_trains_only_the_policy_on_unmasked_tokens(gradient_path):
    def total(log_probs, old, advantages, reference, *, mask):
        return grpo_loss(log_probs, old, advantages, mask, ref_log_probs=reference, beta=1.0).total

    arrays = [[0.0, NAN]], [[0.0, 0]], [2.0], [[-1.0, 200]]
    for_policy, *others = gradient_path.gradients(total, *arrays, mask=[[1, 0]])
    assert_close(for_policy, [[-2 + 1 - np.exp(-1), 0]])
    assert not any(x.any() for x in others)


def test_grpo_averages_the_clipped_objective_over_tokens(path):
    log_ratios = np.log(np.float32([[2, 1], [2, 1], [1, 1]]))
    found = path(grpo_loss, log_ratios, 0 * log_ratios, [1, -1, NAN], [[1, 1], [1, 0], [0, 0]])
    expected = -(1.2 + 1 - 2) / 3
    assert_close(dataclasses.astuple(found), [expected, expected, 0, 2 / 3])


@pytest.mark.parametrize(
    ("name", "shape"),
    [("advantages", (2, 1)), ("advantages", (3,)), ("mask", (2, 1)), ("old_log_probs", (3,)), ("ref_log_probs", (2,))],
)
def test_grpo_never_broadcasts(path, name, shape):
    arrays = dict.fromkeys(["log_probs", "old_log_probs", "mask"], np.ones((2, 3))) | {"advantages": np.ones(2)}
    with pytest.raises(DimensionMismatch, match=name):
        path(grpo_loss, **arrays | {name: np.ones(shape)})


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_dpo_is_the_cross_entropy_of_the_preference(path, smoothing):
    arrays = [-1.0, -9, -2, NAN], [-5.0, -3, -2, 0], [-2.0, -7, -2, 0], [-3.0, -3, -2, 0]
    found = path(dpo_loss, *arrays, beta=0.5, label_smoothing=smoothing, mask=[1, 1, 1, 0])
    preferred = 1 / (1 + np.exp(-np.array([1.5, -1, 0])))
    loss = -np.mean((1 - smoothing) * np.log(preferred) + smoothing * np.log(1 - preferred))
    assert_close(dataclasses.astuple(found), [loss, 1 / 3, 0.5 / 3])


def test_dpo_has_the_right_gradient_at_a_tie_and_far_from_it(gradient_path):
    arrays = [0.0, -1e4, 1e4], *[[0.0] * 3] * 3
    found = gradient_path.gradients(lambda *arrays: 3 * dpo_loss(*arrays, beta=1.0).total, *arrays)
    assert_close(found, [[-0.5, -1, 0], [0.5, 1, 0], [0] * 3, [0] * 3])


def test_dpo_refuses_columns_tokens_and_bad_hyperparameters(path):
    x = np.zeros(3, np.float32)
    with pytest.raises(DimensionMismatch, match="ref_chosen"):
        path(dpo_loss, x, x, x[:, None], x)
    with pytest.raises(DimensionMismatch, match="sum over the tokens"):
        path(dpo_loss, *[x[:, None]] * 4)
    for name, bad in (("beta", 0), ("label_smoothing", 0.6)):
        with pytest.raises(InvalidHyperparameter, match=name):
            path(dpo_loss, x, x, x, x, **{name: bad})

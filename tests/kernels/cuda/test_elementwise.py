import numpy as np
import pytest
import torch

import canter
from canter.primitives.losses import clipped_objective
from tests.primitives.reference import assert_close

elementwise = pytest.importorskip("canter.kernels.cuda.elementwise")
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])
SIZE = 2 * 1024 + 77


def draw(count, dtype):
    rng = np.random.default_rng(0)
    return *rng.normal(size=(count, SIZE)).astype(dtype).astype(np.float64), rng.random(SIZE) < 0.3


def strided(device, x, dtype):
    return device.tensor(np.repeat(x.astype(dtype), 2))[::2]


@each_dtype
@pytest.mark.parametrize("gamma", [0.9, np.array(0.9), np.linspace(0, 1, SIZE)], ids=["number", "tensor", "each"])
def test_td_error(device, dtype, gamma):
    rewards, values, next_values, terminated = draw(3, dtype)
    tensors = [strided(device, x, dtype) for x in (rewards, values, next_values, terminated)]
    found = canter.td_error(*tensors, gamma=gamma if isinstance(gamma, float) else device.tensor(gamma))
    assert_close(found.cpu(), rewards + gamma * next_values * ~terminated - values, dtype)
    assert device.launches == ["td_error"]


@each_dtype
@pytest.mark.parametrize("learned", [False, True])
def test_sac_target(device, dtype, learned):
    q, rewards, next_q, log_probs, terminated = arrays = draw(4, dtype)
    alpha = device.tensor(0.3).requires_grad_() if learned else 0.3
    found = canter.sac_critic_loss(*(strided(device, x, dtype) for x in arrays), gamma=0.9, alpha=alpha)
    assert_close(found.td_errors.cpu(), rewards + 0.9 * (next_q - 0.3 * log_probs) * ~terminated - q, dtype)
    assert not found.loss.requires_grad
    assert device.launches == ["sac_target"]


@each_dtype
def test_ppo_ratio_and_its_backward_pass(device, dtype):
    log_ratios, advantages, _ = draw(2, dtype)
    leaf, zeros = strided(device, log_ratios, dtype).requires_grad_(), device.tensor(np.zeros(SIZE, dtype))
    found = canter.ppo_loss(leaf, zeros, strided(device, advantages, dtype), zeros, zeros, zeros)
    found.total.backward()
    ratios = np.exp(log_ratios)
    plain, bounded = ratios * advantages, ratios.clip(0.8, 1.2) * advantages
    assert_close(found.policy_loss.item(), -np.minimum(plain, bounded).mean(), dtype)
    assert_close(found.clip_fraction.item(), (abs(ratios - 1) > 0.2).mean(), dtype)
    assert_close(leaf.grad.cpu() * SIZE, -plain * (plain <= bounded), dtype)
    assert device.launches == ["ppo_ratio", "ppo_ratio_backward"]


def test_ppo_ratio_has_a_second_derivative(device):
    log_ratios, advantages = device.tensor([0.5, -0.5, 0.5, 0.1]).requires_grad_(), device.tensor([1.0, 1, -1, 2])
    assert torch.autograd.gradgradcheck(lambda x: clipped_objective(x, advantages, 0.2)[0], log_ratios)
    assert "ppo_ratio" in device.launches


def test_function_transforms_fall_back_to_the_formula(device):
    advantages = device.tensor([1.0, -1])
    gradient = torch.func.grad(lambda x: clipped_objective(x, advantages, 0.2)[0].sum())(device.tensor([0.5, 0.5]))
    assert_close(gradient.cpu(), [0, -np.exp(0.5)])
    assert not device.launches


@each_dtype
@pytest.mark.parametrize("beta", [0, 0.4, 1])
def test_importance_weights(device, dtype, beta):
    masses = np.exp(3 * draw(1, dtype)[0]).astype(dtype)
    masses[-1] = masses.min() / 2
    found = elementwise.per_is_weight(strided(device, masses, dtype), beta).cpu()
    assert_close(found, (masses.min() / masses.astype(np.float64)) ** beta, dtype)
    assert found.max() == 1
    assert device.launches == ["per_is_weight"]


def test_an_empty_batch_launches_nothing(device):
    empty = device.tensor(np.zeros(0))
    assert canter.td_error(empty, empty, empty, empty).shape == elementwise.per_is_weight(empty, 0.4).shape == (0,)
    assert not device.launches

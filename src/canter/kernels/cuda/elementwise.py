"""TD errors, SAC's target, PPO's clipped objective and importance weights, each in one launch.

The real tensors of a call have one shape, device and dtype, float32 or float64. Flags are bool.
"""

# Triton reads a kernel's annotations as device types, so pointers have none.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl

from canter.arrays import Array, Scalar
from canter.kernels.cuda.launching import BLOCK, block_offsets, ceil_div, dense, launch, number, one_step_target


def _each_entry(kernel: Any, out: Array, *arguments: Any) -> Array:
    """Launch `kernel(*arguments, out, size)` over the entries of `out`."""
    if size := out.numel():
        launch(kernel, (ceil_div(size, BLOCK),), out.device, *arguments, out, size, BLOCK=BLOCK)
    return out


def _number_or_tensor(x: Scalar, shape: tuple[int, ...]) -> tuple[float, Array | None]:
    """A hyperparameter as two kernel arguments, so that one on the device is not read back."""
    return (x, None) if isinstance(x, float) else (0.0, x.expand(shape).contiguous())


@triton.jit
def _discount(gamma, gammas, at, inside, like):
    return number(gamma, like) if gammas is None else tl.load(gammas + at, inside)


@triton.jit
def td_error_kernel(
    rewards, values, next_values, terminated, gamma: tl.float64, gammas, out, size, BLOCK: tl.constexpr
):
    at = block_offsets(tl.program_id(0), BLOCK)
    inside = at < size
    target = one_step_target(
        tl.load(rewards + at, inside),
        tl.load(next_values + at, inside),
        tl.load(terminated + at, inside) != 0,
        _discount(gamma, gammas, at, inside, out),
    )
    tl.store(out + at, target - tl.load(values + at, inside), inside)


def td_error(rewards: Array, values: Array, next_values: Array, terminated: Array, gamma: Scalar) -> Array:
    """`r + gamma * V(s') - V(s)`. `gamma` is a float, or a tensor of shape `()` or that of the rest."""
    arrays = map(dense, (rewards, values, next_values, terminated))
    out = rewards.new_empty(rewards.shape)
    return _each_entry(td_error_kernel, out, *arrays, *_number_or_tensor(gamma, rewards.shape))


@triton.jit
def sac_target_kernel(
    rewards,
    next_q,
    next_log_probs,
    terminated,
    gamma: tl.float64,
    gammas,
    alpha: tl.float64,
    alpha_on_device,
    out,
    size,
    BLOCK: tl.constexpr,
):
    at = block_offsets(tl.program_id(0), BLOCK)
    inside = at < size
    temperature = number(alpha, out) if alpha_on_device is None else tl.load(alpha_on_device)
    target = one_step_target(
        tl.load(rewards + at, inside),
        tl.load(next_q + at, inside) - temperature * tl.load(next_log_probs + at, inside),
        tl.load(terminated + at, inside) != 0,
        _discount(gamma, gammas, at, inside, out),
    )
    tl.store(out + at, target, inside)


def sac_target(
    rewards: Array, next_q: Array, next_log_probs: Array, terminated: Array, gamma: Scalar, alpha: Scalar
) -> Array:
    """`r + gamma * (Q' - alpha * log pi')`. `gamma` is as in `td_error`; `alpha` is a float or of shape `()`."""
    arrays = map(dense, (rewards, next_q, next_log_probs, terminated))
    coefficients = (*_number_or_tensor(gamma, rewards.shape), *_number_or_tensor(alpha, ()))
    return _each_entry(sac_target_kernel, rewards.new_empty(rewards.shape), *arrays, *coefficients)


@triton.jit
def ppo_ratio_kernel(
    log_ratios, advantages, low: tl.float64, high: tl.float64, clipped, held, out, size, BLOCK: tl.constexpr
):
    at = block_offsets(tl.program_id(0), BLOCK)
    inside = at < size
    ratio = tl.exp(tl.load(log_ratios + at, inside))
    advantage = tl.load(advantages + at, inside)
    below, above = ratio < number(low, out), ratio > number(high, out)
    bounded = tl.where(below, number(low, out), tl.where(above, number(high, out), ratio))
    is_held = (above & (advantage > 0)) | (below & (advantage < 0)) | (advantage == 0)
    tl.store(out + at, advantage * tl.where(is_held, bounded, ratio), inside)
    tl.store(clipped + at, below | above, inside)
    tl.store(held + at, is_held, inside)


@triton.jit
def ppo_ratio_backward_kernel(upstream, objective, held, out, size, BLOCK: tl.constexpr):
    at = block_offsets(tl.program_id(0), BLOCK)
    inside = at < size
    # advantage * exp(log_ratio) is its own derivative.
    slope = tl.where(tl.load(held + at, inside) != 0, 0.0, tl.load(objective + at, inside))
    tl.store(out + at, tl.load(upstream + at, inside) * slope, inside)


class _ClippedObjective(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, log_ratios: Array, advantages: Array, clip_range: float) -> tuple[Array, Array]:
        clipped, held = (log_ratios.new_empty(log_ratios.shape, dtype=torch.bool) for _ in range(2))
        arguments = (dense(log_ratios), dense(advantages), 1 - clip_range, 1 + clip_range, clipped, held)
        objective = _each_entry(ppo_ratio_kernel, log_ratios.new_empty(log_ratios.shape), *arguments)
        context.mark_non_differentiable(clipped)
        context.save_for_backward(objective, held)
        return objective, clipped

    @staticmethod
    def backward(context: Any, upstream: Array, _: Array) -> tuple[Array, None, None]:
        objective, held = context.saved_tensors
        if torch.is_grad_enabled():  # A second derivative is wanted, and autograd cannot see into a kernel.
            return upstream * torch.where(held, 0, objective), None, None
        return ppo_ratio_backward(upstream, objective, held), None, None


def ppo_ratio(log_ratios: Array, advantages: Array, clip_range: float) -> tuple[Array, Array]:
    """PPO's objective for each entry, differentiable in `log_ratios`, and whether its ratio is out of range."""
    return _ClippedObjective.apply(log_ratios, advantages, clip_range)


def ppo_ratio_backward(upstream: Array, objective: Array, held: Array) -> Array:
    """The gradient for `log_ratios`, given that for the objective. `held` marks where the clip is in force."""
    return _each_entry(ppo_ratio_backward_kernel, torch.empty_like(objective), dense(upstream), objective, held)


@triton.jit
def per_is_weight_kernel(masses, beta: tl.float64, out, size, BLOCK: tl.constexpr):
    smallest = tl.full((BLOCK,), float("inf"), out.dtype.element_ty)
    for block in range(tl.cdiv(size, BLOCK)):
        at = block_offsets(block, BLOCK)
        smallest = tl.minimum(smallest, tl.load(masses + at, at < size, other=float("inf")))
    least = tl.min(smallest, 0)
    power = number(beta, out)
    for block in range(tl.cdiv(size, BLOCK)):
        at = block_offsets(block, BLOCK)
        mass = tl.load(masses + at, at < size, other=1.0)
        log_ratio = tl.where(mass == least, 0.0, tl.log(least) - tl.log(mass))
        tl.store(out + at, tl.exp(tl.where(power == 0, 0.0, power * log_ratio)), at < size)


def per_is_weight(masses: Array, beta: float) -> Array:
    """Importance weights over the batch's largest, `(min(masses) / masses) ** beta`, for `[batch]`."""
    out = masses.new_empty(masses.shape)
    # One program, since a batch is small: a second launch for the minimum would cost more than it saves.
    if size := out.numel():
        launch(per_is_weight_kernel, (1,), out.device, dense(masses), float(beta), out, size, BLOCK=BLOCK)
    return out

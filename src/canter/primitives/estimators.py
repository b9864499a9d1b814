"""Advantages and value targets.

Time is axis 0, with any batch axes after it. `next_values[t]` is the value of the true successor of step t, which at an
episode's end is its final observation. Termination removes the bootstrap; termination or truncation ends the trace.
Results carry no gradient.
"""

from collections.abc import Callable
from typing import NamedTuple

from canter.arrays import Array, Operands, Scalar, namespace
from canter.errors import DimensionMismatch
from canter.primitives import checks, fused
from canter.primitives.reductions import standardize
from canter.primitives.scan import backward_scan

_REAL_ARGUMENTS = {
    "gae": ("rewards", "values", "next_values"),
    "td_lambda": ("rewards", "next_values"),
    "vtrace": ("rewards", "values", "next_values", "log_ratios"),
    "retrace": ("rewards", "q_values", "next_values", "log_ratios"),
}


class Gae(NamedTuple):
    advantages: Array
    returns: Array


class VTrace(NamedTuple):
    vs: Array
    advantages: Array


class Retrace(NamedTuple):
    q_targets: Array
    td_errors: Array


def one_step_target(rewards: Array, next_values: Array, terminated: Array, gamma: Scalar) -> Array:
    """r + gamma * V(s'), on checked arrays. What `next_values` holds at a termination is never used."""
    return rewards + gamma * namespace(rewards).where(terminated, 0, next_values)


def _estimate(
    name: str,
    formula: Callable[..., tuple[Array, ...]],
    reals: tuple[Array, ...],
    terminated: Array,
    truncated: Array | None,
    coefficients: tuple[Scalar, ...],
) -> tuple[Array, ...]:
    """Check an estimator's inputs, then run the kernel `name` or else `formula`.

    The first of `coefficients` is gamma, and the caller has checked the rest.
    """
    checks.in_range("gamma", coefficients[0], 0, 1)
    if results := fused.estimate(name, reals, terminated, truncated, coefficients):
        return results
    operands = Operands(*reals)
    reals = tuple(map(operands.constant, reals))
    terminated = operands.flag(terminated)
    truncated = None if truncated is None else operands.flag(truncated)
    checks.same_shape(
        **dict(zip(_REAL_ARGUMENTS[name], reals, strict=True)), terminated=terminated, truncated=truncated
    )
    if terminated.ndim == 0 or terminated.shape[0] == 0:
        raise DimensionMismatch(f"rewards needs at least one step on axis 0, got shape {tuple(terminated.shape)}.")
    coefficients = tuple(map(operands.coefficient, coefficients))
    results = fused.estimate(name, reals, terminated, truncated, coefficients)
    if results is None:
        ended = terminated if truncated is None else terminated | truncated
        results = formula(*reals, terminated, ended, *coefficients)
    return tuple(map(operands.result, results))


def _trace(increment: Array, decay: Scalar | Array, ended: Array) -> Array:
    xp = namespace(increment)
    return backward_scan(xp.where(ended, xp.zeros_like(increment), decay), increment)


def _successor(x: Array, last: Array) -> Array:
    """`x[t + 1]`, with the final row taken from `last`."""
    return namespace(x).concat([x[1:], last[-1:]])


def compute_gae(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array | None = None,
    *,
    gamma: Scalar = 0.99,
    lam: Scalar = 0.95,
    normalize: bool = False,
) -> Gae:
    """Generalised advantage estimation (arXiv:1506.02438). Arrays are `[time, ...]`.

    Returns `(advantages, returns)`. `normalize` standardises the advantages and leaves the returns alone.
    """
    checks.in_range("lam", lam, 0, 1)
    reals = (rewards, values, next_values)
    advantages, returns = _estimate("gae", _gae, reals, terminated, truncated, (gamma, lam))
    return Gae(normalize_advantages(advantages) if normalize else advantages, returns)


def _gae(
    rewards: Array, values: Array, next_values: Array, terminated: Array, ended: Array, gamma: Scalar, lam: Scalar
) -> tuple[Array, ...]:
    advantages = _trace(one_step_target(rewards, next_values, terminated, gamma) - values, gamma * lam, ended)
    return advantages, advantages + values


def compute_td_lambda(
    rewards: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array | None = None,
    *,
    gamma: Scalar = 0.99,
    lam: Scalar = 0.95,
) -> Array:
    """Lambda-returns, `G[t] = r[t] + gamma * ((1 - lam) * V'[t] + lam * G[t + 1])`. Arrays are `[time, ...]`."""
    checks.in_range("lam", lam, 0, 1)
    reals = (rewards, next_values)
    return _estimate("td_lambda", _td_lambda, reals, terminated, truncated, (gamma, lam))[0]


def _td_lambda(
    rewards: Array, next_values: Array, terminated: Array, ended: Array, gamma: Scalar, lam: Scalar
) -> tuple[Array, ...]:
    xp = namespace(rewards)
    ended = xp.concat([ended[:-1], xp.ones_like(ended[-1:])])
    # At lam = 1 a value inside an episode has no weight, and so must not count even if it is NaN.
    inside = xp.where(xp.zeros_like(ended) | (lam == 1), 0, next_values) * (1 - lam)
    bootstrap = xp.where(ended, next_values, inside)
    return (_trace(one_step_target(rewards, bootstrap, terminated, gamma), gamma * lam, ended),)


def compute_returns(
    rewards: Array,
    terminated: Array,
    truncated: Array | None = None,
    *,
    gamma: Scalar = 0.99,
    next_values: Array | None = None,
) -> Array:
    """Return-to-go, `[time, ...]`. With `next_values`, a truncation and the last row add the value of what follows."""
    if next_values is None:
        operands = Operands(rewards)
        next_values = operands.xp.zeros_like(operands.array(rewards))
    return compute_td_lambda(rewards, next_values, terminated, truncated, gamma=gamma, lam=1.0)


def compute_vtrace(
    rewards: Array,
    values: Array,
    next_values: Array,
    log_ratios: Array,
    terminated: Array,
    truncated: Array | None = None,
    *,
    gamma: Scalar = 0.99,
    rho_bar: Scalar = 1.0,
    c_bar: Scalar = 1.0,
) -> VTrace:
    """V-trace (arXiv:1802.01561). Arrays are `[time, ...]`; `log_ratios[t]` is log pi(a|s) - log mu(a|s).

    Returns `(vs, advantages)`: the value targets, and the policy-gradient advantages with their capped ratio applied.
    """
    checks.in_range("rho_bar", rho_bar, 0, above=True)
    checks.in_range("c_bar", c_bar, 0)
    reals = (rewards, values, next_values, log_ratios)
    return VTrace(*_estimate("vtrace", _vtrace, reals, terminated, truncated, (gamma, rho_bar, c_bar)))


def _vtrace(
    rewards: Array,
    values: Array,
    next_values: Array,
    log_ratios: Array,
    terminated: Array,
    ended: Array,
    gamma: Scalar,
    rho_bar: Scalar,
    c_bar: Scalar,
) -> tuple[Array, ...]:
    xp = namespace(rewards)
    ratios = xp.exp(log_ratios)
    rho, c = (xp.where(ratios > cap, cap, ratios) for cap in (rho_bar, c_bar))
    deltas = one_step_target(rewards, next_values, terminated, gamma) - values
    vs = values + _trace(rho * deltas, gamma * c, ended)
    next_vs = xp.where(ended, next_values, _successor(vs, next_values))
    advantages = rho * (one_step_target(rewards, next_vs, terminated, gamma) - values)
    return vs, advantages


def compute_retrace(
    rewards: Array,
    q_values: Array,
    next_values: Array,
    log_ratios: Array,
    terminated: Array,
    truncated: Array | None = None,
    *,
    gamma: Scalar = 0.99,
    lam: Scalar = 1.0,
) -> Retrace:
    """Retrace (arXiv:1606.02647). Arrays are `[time, ...]`; `next_values` is the expectation of Q under pi.

    The trace from step t + 1 back to t is cut by the ratio of step t + 1. Returns `(q_targets, td_errors)`, the errors
    being `q_targets - q_values`.
    """
    checks.in_range("lam", lam, 0, 1)
    reals = (rewards, q_values, next_values, log_ratios)
    return Retrace(*_estimate("retrace", _retrace, reals, terminated, truncated, (gamma, lam)))


def _retrace(
    rewards: Array,
    q_values: Array,
    next_values: Array,
    log_ratios: Array,
    terminated: Array,
    ended: Array,
    gamma: Scalar,
    lam: Scalar,
) -> tuple[Array, ...]:
    xp = namespace(rewards)
    c = lam * xp.exp(xp.where(log_ratios > 0, 0, log_ratios))
    deltas = one_step_target(rewards, next_values, terminated, gamma) - q_values
    errors = _trace(deltas, gamma * _successor(c, xp.zeros_like(c)), ended)
    return q_values + errors, errors


def td_error(rewards: Array, values: Array, next_values: Array, terminated: Array, *, gamma: Scalar = 0.99) -> Array:
    """`r + gamma * V(s') - V(s)`, for arrays of any one shape. `gamma` may have that shape too."""
    operands = Operands(rewards, values, next_values)
    rewards, values, next_values = map(operands.constant, (rewards, values, next_values))
    terminated = operands.flag(terminated)
    checks.same_shape(rewards=rewards, values=values, next_values=next_values, terminated=terminated)
    checks.discount(gamma, rewards.shape)
    arguments = (rewards, values, next_values, terminated, gamma := operands.coefficient(gamma))
    if fused.on_gpu(*arguments):
        return operands.result(fused.kernels("cuda.elementwise").td_error(*arguments))
    return operands.result(one_step_target(rewards, next_values, terminated, gamma) - values)


def normalize_advantages(advantages: Array, *, mask: Array | None = None, eps: Scalar = 1e-8) -> Array:
    """Zero mean and unit population std over all unmasked entries, of any shape. Masked entries become 0."""
    checks.in_range("eps", eps, 0, above=True)
    operands = Operands(advantages)
    advantages, eps = operands.constant(advantages), operands.coefficient(eps)
    mask = None if mask is None else operands.flag(mask)
    checks.same_shape(advantages=advantages, mask=mask)
    if 0 in advantages.shape:
        raise DimensionMismatch(f"advantages needs at least one entry, got shape {tuple(advantages.shape)}.")
    if isinstance(eps, float) and fused.on_gpu(advantages, mask):
        return operands.result(fused.kernels("cuda.normalize").normalize_advantages(advantages, mask, eps))
    return operands.result(standardize(advantages, mask, eps))


def n_step_return(rewards: Array, ended: Array, gamma: Scalar) -> tuple[Array, Array, Array]:
    """Fold windows `[n, ...]` up to their first episode end.

    Returns the discounted sum of rewards, gamma to the number of steps summed, and the index of the last of them.
    """
    xp = namespace(rewards)
    total, discount = rewards[0], xp.ones_like(rewards[0]) * gamma
    last, running = xp.zeros_like(rewards[0], dtype=xp.int32), ~ended[0]
    for t in range(1, rewards.shape[0]):
        total = xp.where(running, total + discount * rewards[t], total)
        discount = xp.where(running, discount * gamma, discount)
        last = xp.where(running, t, last)
        running = running & ~ended[t]
    return total, discount, last

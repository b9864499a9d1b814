"""Estimators of advantages and value targets, for NumPy, PyTorch and JAX.

Time is axis 0, and any batch axes follow it. All arrays of a call must have the same shape: nothing is broadcast.
Results have the framework, dtype and device of the inputs, and carry no gradient.

A termination removes the bootstrap from `next_values`. A truncation keeps it. Both stop the sum over later steps, so
nothing, not even a NaN, crosses from one episode into another.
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
    """The result of `compute_gae`, which unpacks as `(advantages, returns)`.

    Attributes:
        advantages: The advantage of each step, `[time, ...]`.
        returns: The target for the value function at each step, `[time, ...]`.
    """

    advantages: Array
    returns: Array


class VTrace(NamedTuple):
    """The result of `compute_vtrace`, which unpacks as `(vs, advantages)`.

    Attributes:
        vs: The target for the value function at each step, `[time, ...]`.
        advantages: The policy-gradient advantages, `[time, ...]`, already multiplied by the capped importance ratio.
    """

    vs: Array
    advantages: Array


class Retrace(NamedTuple):
    """The result of `compute_retrace`, which unpacks as `(q_targets, td_errors)`.

    Attributes:
        q_targets: The target for the Q-value of each step's action, `[time, ...]`.
        td_errors: `q_targets - q_values`, `[time, ...]`.
    """

    q_targets: Array
    td_errors: Array


def one_step_target(rewards: Array, next_values: Array, terminated: Array, gamma: Scalar) -> Array:
    """The TD target `r + gamma * V(s')`, for arrays already checked. `next_values` is ignored at a termination."""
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
    """Computes advantages and value targets by generalized advantage estimation (GAE).

        delta[t] = rewards[t] + gamma * (1 - terminated[t]) * next_values[t] - values[t]
        advantages[t] = delta[t] + gamma * lam * (1 - done[t]) * advantages[t+1]
        returns[t] = advantages[t] + values[t]

    `done[t]` is true where step t is terminated or truncated, and in the last row. See Schulman et al.,
    "High-Dimensional Continuous Control Using Generalized Advantage Estimation" (arXiv:1506.02438).

    Args:
        rewards: The reward of step t, `[time, ...]`.
        values: The value of the observation that step t acted on, `V(s[t])`, `[time, ...]`.
        next_values: The value of the observation that step t led to, `V(s[t+1])`, `[time, ...]`. At the end of an
            episode that is the final observation, not the first one after the reset. It is ignored where `terminated`.
        terminated: Whether step t reached a terminal state, `[time, ...]`, as bools or 0 and 1.
        truncated: Whether a time limit cut the episode off at step t, `[time, ...]`. None means never.
        gamma: The discount factor, from 0 to 1.
        lam: GAE's lambda, from 0 (the one-step TD error) to 1 (the Monte Carlo return minus the value).
        normalize: Whether to pass the advantages through `normalize_advantages`. The returns are not affected.

    Returns:
        A `Gae` of `(advantages, returns)`, both `[time, ...]`, with no gradient.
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
    """Computes lambda-returns, the value targets of TD(lambda).

        tail[t] = next_values[t] if done[t] else (1 - lam) * next_values[t] + lam * G[t+1]
        G[t] = rewards[t] + gamma * (1 - terminated[t]) * tail[t]

    `done[t]` is true where step t is terminated or truncated, and in the last row. See Sutton and Barto, "Reinforcement
    Learning: An Introduction", chapter 12.

    Args:
        rewards: The reward of step t, `[time, ...]`.
        next_values: The value of the observation that step t led to, `V(s[t+1])`, `[time, ...]`. At the end of an
            episode that is the final observation, not the first one after the reset. It is ignored where `terminated`.
        terminated: Whether step t reached a terminal state, `[time, ...]`, as bools or 0 and 1.
        truncated: Whether a time limit cut the episode off at step t, `[time, ...]`. None means never.
        gamma: The discount factor, from 0 to 1.
        lam: The weight of longer returns, from 0 (the one-step target) to 1 (the Monte Carlo return).

    Returns:
        The lambda-returns `G`, `[time, ...]`, with no gradient.
    """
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
    """Computes discounted returns, the Monte Carlo sum of rewards from each step to the end of its episode.

        tail[t] = next_values[t] if done[t] else G[t+1]
        G[t] = rewards[t] + gamma * (1 - terminated[t]) * tail[t]

    `done[t]` is true where step t is terminated or truncated, and in the last row.

    Args:
        rewards: The reward of step t, `[time, ...]`.
        terminated: Whether step t reached a terminal state, `[time, ...]`, as bools or 0 and 1.
        truncated: Whether a time limit cut the episode off at step t, `[time, ...]`. None means never.
        gamma: The discount factor, from 0 to 1.
        next_values: The value of the observation that step t led to, `[time, ...]`. It is read only at a truncation and
            in the last row, to bootstrap the rewards that were cut off. None counts those rewards as 0.

    Returns:
        The returns `G`, `[time, ...]`, with no gradient.
    """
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
    """Computes V-trace value targets and advantages, which correct for data from an older policy.

        rho[t] = min(exp(log_ratios[t]), rho_bar)
        c[t] = min(exp(log_ratios[t]), c_bar)
        delta[t] = rewards[t] + gamma * (1 - terminated[t]) * next_values[t] - values[t]
        vs[t] = values[t] + rho[t] * delta[t] + gamma * c[t] * (1 - done[t]) * (vs[t+1] - values[t+1])
        tail[t] = next_values[t] if done[t] else vs[t+1]
        advantages[t] = rho[t] * (rewards[t] + gamma * (1 - terminated[t]) * tail[t] - values[t])

    `done[t]` is true where step t is terminated or truncated, and in the last row. See Espeholt et al., "IMPALA"
    (arXiv:1802.01561).

    Args:
        rewards: The reward of step t, `[time, ...]`.
        values: The value of the observation that step t acted on, `V(s[t])`, `[time, ...]`.
        next_values: The value of the observation that step t led to, `V(s[t+1])`, `[time, ...]`. At the end of an
            episode that is the final observation, not the first one after the reset. It is ignored where `terminated`.
        log_ratios: `log pi(a[t]|s[t]) - log mu(a[t]|s[t])`, `[time, ...]`, where pi is the policy being learned and mu
            is the policy that acted.
        terminated: Whether step t reached a terminal state, `[time, ...]`, as bools or 0 and 1.
        truncated: Whether a time limit cut the episode off at step t, `[time, ...]`. None means never.
        gamma: The discount factor, from 0 to 1.
        rho_bar: The cap on the importance ratio that weights each TD error and each advantage. It must be above 0.
        c_bar: The cap on the importance ratio that carries later TD errors back in time.

    Returns:
        A `VTrace` of `(vs, advantages)`, both `[time, ...]`, with no gradient. The advantages already include `rho`, so
        the policy loss is `-mean(advantages * log_probs)`.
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
    """Computes Retrace targets, which are multi-step targets for a Q-function from off-policy data.

        c[t] = lam * min(exp(log_ratios[t]), 1)
        delta[t] = rewards[t] + gamma * (1 - terminated[t]) * next_values[t] - q_values[t]
        td_errors[t] = delta[t] + gamma * (1 - done[t]) * c[t+1] * td_errors[t+1]
        q_targets[t] = q_values[t] + td_errors[t]

    `done[t]` is true where step t is terminated or truncated, and in the last row. The target of step t uses the ratios
    of later steps only. See Munos et al., "Safe and Efficient Off-Policy Reinforcement Learning" (arXiv:1606.02647).

    Args:
        rewards: The reward of step t, `[time, ...]`.
        q_values: The Q-value of the action taken at step t, `Q(s[t], a[t])`, `[time, ...]`.
        next_values: The expectation of `Q(s[t+1], a)` over the actions of pi, `[time, ...]`. At the end of an episode,
            `s[t+1]` is the final observation. It is ignored where `terminated`.
        log_ratios: `log pi(a[t]|s[t]) - log mu(a[t]|s[t])`, `[time, ...]`, where pi is the policy being learned and mu
            is the policy that acted.
        terminated: Whether step t reached a terminal state, `[time, ...]`, as bools or 0 and 1.
        truncated: Whether a time limit cut the episode off at step t, `[time, ...]`. None means never.
        gamma: The discount factor, from 0 to 1.
        lam: The decay of the trace, from 0 (the one-step target) to 1.

    Returns:
        A `Retrace` of `(q_targets, td_errors)`, both `[time, ...]`, with no gradient.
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
    """Computes one-step temporal-difference (TD) errors, as target minus estimate.

        td_error = rewards + gamma * (1 - terminated) * next_values - values

    Args:
        rewards: The reward of each transition, of any shape `[...]`.
        values: The value of the observation that was acted on, `[...]`.
        next_values: The value of the observation that followed, `[...]`. It is ignored where `terminated`.
        terminated: Whether the transition reached a terminal state, `[...]`. A truncation is not a termination.
        gamma: The discount factor: one number, or `[...]` for n-step transitions.

    Returns:
        The TD errors, `[...]`, with no gradient.
    """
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
    """Normalizes advantages to a mean of 0 and a standard deviation of 1.

        normalized = (advantages - mean) / (std + eps)

    The mean and the population standard deviation are taken over all unmasked entries, on every axis. If those entries
    are all equal, the result is exactly 0.

    Args:
        advantages: The advantages, of any shape `[...]`.
        mask: True for the entries that count, `[...]`. The others become 0. None counts all.
        eps: A small positive number that prevents a division by 0.

    Returns:
        The normalized advantages, `[...]`, with no gradient.
    """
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
    """Sums the discounted rewards of windows `[n, ...]`, up to the first episode end in each.

    Returns the sum, gamma to the power of the number of steps summed, and the index of the last step summed.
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

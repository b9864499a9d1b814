"""GAE, TD(lambda), V-trace and Retrace in one pass back through time, vectorised across envs.

Arrays are flat here. A step function gets `place`, which is the entry's offset, that of the env's next step, whether it
is terminal and whether its trace ends; and `later`, which is what the next step returned. A cut trace is selected away
rather than multiplied by zero, so that a NaN stays in its own episode.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from canter.arrays import Array
from canter.kernels.cpu.compiling import kernel

_inline = numba.njit(inline="always")
# "contract" allows fused multiply-adds and nothing else, so NaN and infinity keep their meaning.
_kernel = functools.partial(kernel, fastmath={"contract"})


@_inline
def _sweep(step: Any, arrays: Any, coefficients: Any, terminated: Array, truncated: Array, n_envs: int) -> None:
    # Unsigned offsets spare the test for a negative index, which would keep the inner loop from being vectorised.
    width, last = np.uint64(n_envs), terminated.size - n_envs
    later = np.zeros(n_envs, arrays[0].dtype)
    zero = later[0]
    for env in range(width):
        at = np.uint64(last) + env
        later[env] = step(arrays, coefficients, (at, at, terminated[at], True), zero, zero)
    if n_envs == 1:
        carry = later[0]
        for row in range(last - 1, -1, -1):
            at = np.uint64(row)
            place = (at, at + width, terminated[at], terminated[at] | truncated[at])
            carry = step(arrays, coefficients, place, carry, zero)
        return
    for row in range(last - n_envs, -1, -n_envs):
        # The remainder changes nothing, but hides that rows run backwards: LLVM would then never take its vector loop.
        start = np.uint64(row) % np.uint64(terminated.size)
        for env in range(width):
            at = start + env
            place = (at, at + width, terminated[at], terminated[at] | truncated[at])
            later[env] = step(arrays, coefficients, place, later[env], zero)


@_inline
def _target(reward: Any, next_value: Any, terminated: bool, gamma: Any, zero: Any) -> Any:
    return reward + gamma * (zero if terminated else next_value)


@_inline
def _traced(increment: Any, decay: Any, later: Any, ended: bool) -> Any:
    return increment if ended | (decay == 0) else increment + decay * later


@_inline
def _capped(x: Any, cap: Any) -> Any:
    return cap if x > cap else x


@_inline
def _gae_step(arrays: Any, coefficients: Any, place: Any, later: Any, zero: Any) -> Any:
    rewards, values, next_values, advantages, returns = arrays
    gamma, decay = coefficients
    at, _, terminated, ended = place
    value = values[at]
    advantage = _traced(_target(rewards[at], next_values[at], terminated, gamma, zero) - value, decay, later, ended)
    advantages[at] = advantage
    returns[at] = advantage + value
    return advantage


@_inline
def _td_lambda_step(arrays: Any, coefficients: Any, place: Any, later: Any, zero: Any) -> Any:
    rewards, next_values, returns = arrays
    gamma, decay, rest = coefficients
    at, _, terminated, ended = place
    next_value = next_values[at]
    bootstrap = next_value if ended else rest * (zero if rest == 0 else next_value)
    result = _traced(_target(rewards[at], bootstrap, terminated, gamma, zero), decay, later, ended)
    returns[at] = result
    return result


@_inline
def _vtrace_step(arrays: Any, coefficients: Any, place: Any, later: Any, zero: Any) -> Any:
    rewards, values, next_values, ratios, vs, advantages = arrays
    gamma, rho_bar, c_bar = coefficients
    at, successor, terminated, ended = place
    reward, value, next_value, ratio = rewards[at], values[at], next_values[at], ratios[at]
    rho, later_vs = _capped(ratio, rho_bar), values[successor] + later
    delta = _target(reward, next_value, terminated, gamma, zero) - value
    correction = _traced(rho * delta, gamma * _capped(ratio, c_bar), later, ended)
    vs[at] = value + correction
    advantages[at] = rho * (_target(reward, next_value if ended else later_vs, terminated, gamma, zero) - value)
    return correction


@_inline
def _retrace_step(arrays: Any, coefficients: Any, place: Any, later: Any, zero: Any) -> Any:
    rewards, q_values, next_values, ratios, q_targets, errors = arrays
    gamma, decay, one = coefficients
    at, successor, terminated, ended = place
    q = q_values[at]
    delta = _target(rewards[at], next_values[at], terminated, gamma, zero) - q
    error = _traced(delta, decay * _capped(ratios[successor], one), later, ended)
    q_targets[at] = q + error
    errors[at] = error
    return error


@_kernel
def _gae(arrays: Any, terminated: Array, truncated: Array, n_envs: int, gamma: float, lam: float) -> None:
    real = arrays[0].dtype.type
    _sweep(_gae_step, arrays, (real(gamma), real(gamma * lam)), terminated, truncated, n_envs)


@_kernel
def _td_lambda(arrays: Any, terminated: Array, truncated: Array, n_envs: int, gamma: float, lam: float) -> None:
    real = arrays[0].dtype.type
    _sweep(_td_lambda_step, arrays, (real(gamma), real(gamma * lam), real(1 - lam)), terminated, truncated, n_envs)


@_kernel
def _vtrace(
    arrays: Any, terminated: Array, truncated: Array, n_envs: int, gamma: float, rho_bar: float, c_bar: float
) -> None:
    real = arrays[0].dtype.type
    _sweep(_vtrace_step, arrays, (real(gamma), real(rho_bar), real(c_bar)), terminated, truncated, n_envs)


@_kernel
def _retrace(arrays: Any, terminated: Array, truncated: Array, n_envs: int, gamma: float, lam: float) -> None:
    real = arrays[0].dtype.type
    _sweep(_retrace_step, arrays, (real(gamma), real(gamma * lam), real(1)), terminated, truncated, n_envs)


_KERNELS = {"gae": (_gae, 2), "td_lambda": (_td_lambda, 1), "vtrace": (_vtrace, 2), "retrace": (_retrace, 2)}


def estimate(
    name: str,
    reals: Sequence[np.ndarray],
    terminated: np.ndarray,
    truncated: np.ndarray | None,
    coefficients: Sequence[float],
    out: tuple[np.ndarray, ...] | None = None,
) -> tuple[np.ndarray, ...]:
    """The results of the estimator `name`, with arguments and results in the order of its public function.

    All arrays have one non-empty shape `[time, ...]`. `reals` share float32 or float64 with `out`, which is contiguous.
    Flags are bool.
    """
    sweep, n_results = _KERNELS[name]
    if out is None:
        # One block: two large ones, freed together, go back to the system and are paged in again on every call.
        block = np.empty((n_results, *terminated.shape), reals[0].dtype)
        out = (block[0], block[1]) if n_results == 2 else (block[0],)
    if name in ("vtrace", "retrace"):
        with np.errstate(over="ignore"):
            reals = (*reals[:3], np.exp(reals[3]))  # NumPy's exp is vectorised, and Numba's is not.
    arrays, flat = tuple(map(np.ndarray.ravel, (*reals, *out))), terminated.ravel()
    sweep(arrays, flat, flat if truncated is None else truncated.ravel(), flat.size // len(terminated), *coefficients)
    return out

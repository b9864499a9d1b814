"""GAE, TD(lambda), V-trace and Retrace in one pass back through time.

Each solves `x = increment + decay * later`, where `later` is the x of the env's next step, and is a pair of functions:
one gives an entry's `(decay, increment)`, and one stores its results from `x` and `later`. Arrays are flat here. A
`place` is the entry's offset, that of the env's next step, whether it is terminal and whether its trace ends. A cut
trace is selected away rather than multiplied by zero, so that a NaN stays in its own episode.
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
_NARROW = 32
_BLOCK = 1024


@_inline
def _sweep(terms: Any, store: Any, arrays: Any, coefficients: Any, terminated: Array, truncated: Array, n: int) -> None:
    # Unsigned offsets spare the test for a negative index, which would keep the inner loops from being vectorized.
    width, last = np.uint64(n), terminated.size - n
    later = np.empty(n if n >= _NARROW else 3 * _BLOCK + n, arrays[0].dtype)
    zero = arrays[0].dtype.type(0)
    for env in range(width):
        at = np.uint64(last) + env
        place = (at, at, terminated[at], True)
        later[env] = x = terms(arrays, coefficients, place, zero)[1]
        store(arrays, coefficients, place, x, zero, zero)
    if n >= _NARROW:
        for row in range(last - n, -1, -n):
            # The remainder changes nothing, but hides that rows run backwards: LLVM would never take its vector loop.
            start = np.uint64(row) % np.uint64(terminated.size)
            for env in range(width):
                place, following = _place(start + env, width, terminated, truncated), later[env]
                decay, increment = terms(arrays, coefficients, place, zero)
                later[env] = x = _traced(zero if place[3] else decay, increment, following)
                store(arrays, coefficients, place, x, following, zero)
        return
    # Too few envs to fill a vector. In blocks of time, all but the recurrence itself is vectorized along time instead.
    xs, decays, increments = later[: _BLOCK + n], later[-2 * _BLOCK : -_BLOCK], later[-_BLOCK:]
    for end in range(last, 0, -_BLOCK):
        size = np.uint64(min(end, _BLOCK))
        start = (np.uint64(end) - size) % np.uint64(terminated.size)
        for env in range(n - 1, -1, -1):
            xs[size + np.uint64(env)] = xs[np.uint64(env)]
        for i in range(size):
            place = _place(start + i, width, terminated, truncated)
            decay, increments[i] = terms(arrays, coefficients, place, zero)
            decays[i] = zero if place[3] else decay
        _recur(decays, increments, xs, size, width)
        for i in range(size):
            store(arrays, coefficients, _place(start + i, width, terminated, truncated), xs[i], xs[i + width], zero)


@_inline
def _recur(decays: Array, increments: Array, xs: Array, size: Any, width: Any) -> None:
    """Fills `xs[:size]`, given the row after them."""
    one, left, x = np.uint64(1), size, xs[size]
    if width == 1:
        # Each step would wait for the one before, so four are folded into one, and no cut is looked for.
        while left > 3:
            decay, increment = decays[left - one], increments[left - one]
            xs[left - one] = increment + decay * x
            for back in (np.uint64(2), np.uint64(3), np.uint64(4)):
                near = decays[left - back]
                decay, increment = near * decay, increments[left - back] + near * increment
                xs[left - back] = increment + decay * x
            left -= np.uint64(4)
            x = increment + decay * x
        if not np.isfinite(x):  # It may have crossed a cut.
            left = size
    while left > 0:
        left -= one
        xs[left] = _traced(decays[left], increments[left], xs[left + width])


@_inline
def _place(at: Any, width: Any, terminated: Array, truncated: Array) -> Any:
    return at, at + width, terminated[at], terminated[at] | truncated[at]


@_inline
def _target(reward: Any, next_value: Any, terminated: bool, gamma: Any, zero: Any) -> Any:
    return reward + gamma * (zero if terminated else next_value)


@_inline
def _traced(decay: Any, increment: Any, later: Any) -> Any:
    return increment if decay == 0 else increment + decay * later


@_inline
def _capped(x: Any, cap: Any) -> Any:
    return cap if x > cap else x


@_inline
def _delta(arrays: Any, gamma: Any, place: Any, zero: Any) -> Any:
    """For `arrays` that begin with rewards, values and next values."""
    at, _, terminated, _ = place
    return _target(arrays[0][at], arrays[2][at], terminated, gamma, zero) - arrays[1][at]


@_inline
def _gae_terms(arrays: Any, coefficients: Any, place: Any, zero: Any) -> Any:
    gamma, decay = coefficients
    return decay, _delta(arrays, gamma, place, zero)


@_inline
def _gae_store(arrays: Any, coefficients: Any, place: Any, x: Any, later: Any, zero: Any) -> None:
    _, values, _, advantages, returns = arrays
    advantages[place[0]], returns[place[0]] = x, x + values[place[0]]


@_inline
def _td_lambda_terms(arrays: Any, coefficients: Any, place: Any, zero: Any) -> Any:
    rewards, next_values, _ = arrays
    gamma, decay, rest = coefficients
    at, _, terminated, ended = place
    next_value = next_values[at]
    bootstrap = next_value if ended else rest * (zero if rest == 0 else next_value)
    return decay, _target(rewards[at], bootstrap, terminated, gamma, zero)


@_inline
def _td_lambda_store(arrays: Any, coefficients: Any, place: Any, x: Any, later: Any, zero: Any) -> None:
    arrays[2][place[0]] = x


@_inline
def _vtrace_terms(arrays: Any, coefficients: Any, place: Any, zero: Any) -> Any:
    gamma, rho_bar, c_bar = coefficients
    ratio = arrays[3][place[0]]
    return gamma * _capped(ratio, c_bar), _capped(ratio, rho_bar) * _delta(arrays, gamma, place, zero)


@_inline
def _vtrace_store(arrays: Any, coefficients: Any, place: Any, x: Any, later: Any, zero: Any) -> None:
    rewards, values, next_values, ratios, vs, advantages = arrays
    gamma, rho_bar, _ = coefficients
    at, successor, terminated, ended = place
    value, next_value, later_vs = values[at], next_values[at], values[successor] + later
    target = _target(rewards[at], next_value if ended else later_vs, terminated, gamma, zero)
    vs[at], advantages[at] = value + x, _capped(ratios[at], rho_bar) * (target - value)


@_inline
def _retrace_terms(arrays: Any, coefficients: Any, place: Any, zero: Any) -> Any:
    gamma, decay, one = coefficients
    return decay * _capped(arrays[3][place[1]], one), _delta(arrays, gamma, place, zero)


@_inline
def _retrace_store(arrays: Any, coefficients: Any, place: Any, x: Any, later: Any, zero: Any) -> None:
    _, q_values, _, _, q_targets, errors = arrays
    q_targets[place[0]], errors[place[0]] = q_values[place[0]] + x, x


@_kernel
def _gae(arrays: Any, terminated: Array, truncated: Array, n_envs: int, gamma: float, lam: float) -> None:
    real = arrays[0].dtype.type
    _sweep(_gae_terms, _gae_store, arrays, (real(gamma), real(gamma * lam)), terminated, truncated, n_envs)


@_kernel
def _td_lambda(arrays: Any, terminated: Array, truncated: Array, n_envs: int, gamma: float, lam: float) -> None:
    real = arrays[0].dtype.type
    _sweep(
        _td_lambda_terms,
        _td_lambda_store,
        arrays,
        (real(gamma), real(gamma * lam), real(1 - lam)),
        terminated,
        truncated,
        n_envs,
    )


@_kernel
def _vtrace(
    arrays: Any, terminated: Array, truncated: Array, n_envs: int, gamma: float, rho_bar: float, c_bar: float
) -> None:
    real = arrays[0].dtype.type
    _sweep(
        _vtrace_terms, _vtrace_store, arrays, (real(gamma), real(rho_bar), real(c_bar)), terminated, truncated, n_envs
    )


@_kernel
def _retrace(arrays: Any, terminated: Array, truncated: Array, n_envs: int, gamma: float, lam: float) -> None:
    real = arrays[0].dtype.type
    _sweep(
        _retrace_terms, _retrace_store, arrays, (real(gamma), real(gamma * lam), real(1)), terminated, truncated, n_envs
    )


_KERNELS = {
    "gae": (_gae, 2, False),
    "td_lambda": (_td_lambda, 1, False),
    "vtrace": (_vtrace, 2, True),
    "retrace": (_retrace, 2, True),
}


@functools.cache
def _entry(name: str, dtype: np.dtype, n_arrays: int, n_coefficients: int) -> Any:
    """A kernel's compiled form. Called directly, it spares Numba finding the type of each argument anew."""
    reals, flags = numba.types.UniTuple(numba.from_dtype(dtype)[::1], n_arrays), numba.boolean[::1]
    return _KERNELS[name][0].compile((reals, flags, flags, numba.intp, *[numba.float64] * n_coefficients))


def estimate(
    name: str,
    reals: tuple[np.ndarray, ...],
    terminated: np.ndarray,
    truncated: np.ndarray | None,
    coefficients: Sequence[float],
    out: tuple[np.ndarray, ...] | None = None,
) -> tuple[np.ndarray, ...]:
    """The results of the estimator `name`, with arguments and results in the order of its public function.

    All arrays have one non-empty shape `[time, ...]`. `reals` share float32 or float64 with `out`, which is contiguous.
    Flags are bool.
    """
    _, n_results, takes_ratios = _KERNELS[name]
    shape, dtype = terminated.shape, reals[0].dtype
    if out is None:
        # One block: two large ones, freed together, go back to the system and are paged in again on every call.
        block = np.empty((n_results,) + shape, dtype)  # noqa: RUF005 (quicker than unpacking)
        out = (block[0], block[1]) if n_results == 2 else (block[0],)
    if takes_ratios:
        with np.errstate(over="ignore"):
            reals = (*reals[:3], np.exp(reals[3]))  # NumPy's exp is vectorized, and Numba's is not.
    flat = terminated.ravel()
    arrays = tuple(map(np.ndarray.ravel, reals + out))
    sweep = _entry(name, dtype, len(arrays), len(coefficients))
    sweep(arrays, flat, flat if truncated is None else truncated.ravel(), len(flat) // shape[0], *coefficients)
    return out

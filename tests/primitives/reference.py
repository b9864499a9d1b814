"""The estimators as plain float64 loops, in the form that their papers give, and random input for them."""

import numpy as np

import canter


def _ends(terminated, truncated):
    ended = terminated | truncated
    ended[-1] = True
    return ended


def gae(rewards, values, next_values, terminated, truncated, gamma, lam):
    ended, advantages, later = _ends(terminated, truncated), np.zeros(rewards.shape), 0
    for t in reversed(range(len(rewards))):
        delta = rewards[t] + gamma * np.where(terminated[t], 0, next_values[t]) - values[t]
        later = advantages[t] = delta + gamma * lam * np.where(ended[t], 0, later)
    return advantages, advantages + values


def td_lambda(rewards, next_values, terminated, truncated, gamma, lam):
    ended, returns, later = _ends(terminated, truncated), np.zeros(rewards.shape), 0
    for t in reversed(range(len(rewards))):
        tail = np.where(ended[t], next_values[t], (1 - lam) * next_values[t] + lam * later)
        later = returns[t] = rewards[t] + gamma * np.where(terminated[t], 0, tail)
    return (returns,)


def vtrace(rewards, values, next_values, log_ratios, terminated, truncated, gamma, rho_bar, c_bar):
    ended, (vs, advantages) = _ends(terminated, truncated), np.zeros((2, *rewards.shape))
    rho, c = np.minimum(np.exp(log_ratios), rho_bar), np.minimum(np.exp(log_ratios), c_bar)
    for t in reversed(range(len(rewards))):
        after = min(t + 1, len(rewards) - 1)
        bootstrap = np.where(terminated[t], 0, next_values[t])
        delta = rho[t] * (rewards[t] + gamma * bootstrap - values[t])
        vs[t] = values[t] + delta + gamma * c[t] * np.where(ended[t], 0, vs[after] - values[after])
        advantages[t] = rho[t] * (rewards[t] + gamma * np.where(ended[t], bootstrap, vs[after]) - values[t])
    return vs, advantages


def retrace(rewards, q_values, next_values, log_ratios, terminated, truncated, gamma, lam):
    ended, targets = _ends(terminated, truncated), np.zeros(rewards.shape)
    c = lam * np.minimum(np.exp(log_ratios), 1)
    for t in reversed(range(len(rewards))):
        after = min(t + 1, len(rewards) - 1)
        correction = np.where(ended[t], 0, c[after] * (targets[after] - q_values[after]))
        targets[t] = rewards[t] + gamma * (np.where(terminated[t], 0, next_values[t]) + correction)
    return targets, targets - q_values


class Estimator:
    """A public estimator that always gives a tuple, beside its loop."""

    def __init__(self, loop, n_reals, **options):
        self.name, self.loop, self.n_reals, self.options = loop.__name__, loop, n_reals, {"gamma": 0.9, **options}

    def __call__(self, *arrays, **options):
        results = getattr(canter, f"compute_{self.name}")(*arrays, **self.options | options)
        return tuple(results) if isinstance(results, tuple) else (results,)

    def expected(self, *arrays, **options):
        reals = (x.astype(np.float64) for x in arrays[:-2])
        return self.loop(*reals, *arrays[-2:], **self.options | options)

    def inputs(self, shape, dtype=np.float32, end_rate=0.1, seed=0):
        rng = np.random.default_rng(seed)
        return [*rng.normal(size=(self.n_reals, *shape)).astype(dtype), *(rng.random((2, *shape)) < end_rate)]

    def __repr__(self):
        return self.name


ESTIMATORS = [
    Estimator(gae, 3, lam=0.8),
    Estimator(td_lambda, 2, lam=0.8),
    Estimator(vtrace, 4, rho_bar=1.3, c_bar=0.9),
    Estimator(retrace, 4, lam=0.8),
]


def assert_close(found, expected, dtype=np.float32):
    """Equal in shape, and in value to the precision that `dtype` allows. A NaN is never close."""
    tolerance = {"float16": 4e-3, "float32": 2e-5, "float64": 1e-12}[np.dtype(dtype).name]
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, equal_nan=False, strict=True)

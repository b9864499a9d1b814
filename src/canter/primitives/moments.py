"""Running mean and variance as pure functions, and the scaling built on them. The compiled loop uses these directly."""

import math
from typing import Any, NamedTuple

from canter.arrays import Array, Scalar, namespace
from canter.primitives.reductions import masked_mean
from canter.stored import stored_as

# float32 cannot count past 2**24, so the count is kept as whole multiples of this and a remainder.
COUNT_BASE = 2**20
_VARIANCE_FLOOR = 1e-8


@stored_as("mean", "var", "count_high", "count_low")
class Moments(NamedTuple):
    mean: Array
    var: Array
    count_high: Array
    count_low: Array

    @property
    def total(self) -> Array:
        return self.count_high * COUNT_BASE + self.count_low


def no_moments(xp: Any, shape: tuple[int, ...], dtype: Any, device: Any = None) -> Moments:
    """The moments of no data: mean 0 and variance 1, so that scaling by them changes nothing."""
    return Moments(
        *(xp.full(size, fill, dtype=dtype, device=device) for size, fill in ((shape, 0), (shape, 1), ((), 0), ((), 0)))
    )


def merge_moments(a: Moments, b: Moments) -> Moments:
    """The moments of both sets of data together (Chan, Golub and LeVeque's form of Welford's update)."""
    xp = namespace(a.mean)
    share = b.total / xp.clip(a.total + b.total, 1, None)
    gap = b.mean - a.mean
    var = (1 - share) * a.var + share * b.var + (share * gap) * ((1 - share) * gap)
    low = a.count_low + b.count_low
    carried = xp.floor(low / COUNT_BASE)
    return Moments(a.mean + share * gap, var, a.count_high + b.count_high + carried, low - carried * COUNT_BASE)


def update_moments(moments: Moments, batch: Array) -> Moments:
    """Add `batch`, of shape `[..., *moments.mean.shape]`."""
    xp = namespace(batch)
    n = math.prod(batch.shape[: batch.ndim - moments.mean.ndim])
    if n == 0:
        return moments
    rows = xp.reshape(batch, (n, *moments.mean.shape))
    # Measured from the first row, a constant feature has exactly its own value as mean, and variance 0.
    shifted = rows - rows[0]
    offset = xp.mean(shifted, axis=0)
    var = xp.mean((shifted - offset) ** 2, axis=0)
    high, low = (xp.full_like(moments.count_low, part) for part in divmod(n, COUNT_BASE))
    return merge_moments(moments, Moments(rows[0] + offset, var, high, low))


def masked_moments(x: Array, mask: Array) -> Moments:
    """Of all the unmasked numbers in `x`."""
    xp = namespace(x)
    mean, count = masked_mean(x, mask), xp.sum(xp.astype(mask, x.dtype))
    return Moments(mean, masked_mean((x - mean) ** 2, mask), xp.zeros_like(count), count)


def rescale(moments: Moments, x: Array, clip: Scalar) -> Array:
    """`x` in units of the standard deviation, limited to `[-clip, clip]`."""
    xp = namespace(x)
    return xp.clip(x / xp.sqrt(moments.var + _VARIANCE_FLOOR), -clip, clip)


def standardize(moments: Moments, x: Array, clip: Scalar) -> Array:
    """`x` as standard deviations from the mean, limited to `[-clip, clip]`."""
    return rescale(moments, x - moments.mean, clip)


def advance_returns(returns: Array, rewards: Array, ended: Array, gamma: Scalar) -> tuple[Array, Array]:
    """One step of each env's discounted reward sum. Gives what to carry on with, and the sums to take moments of."""
    returns = gamma * returns + rewards
    return namespace(returns).where(ended, 0, returns), returns

"""Running mean and variance as pure functions, which work under `jax.jit`. The normalizers are built on them."""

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
    """A running mean and variance as an immutable value. `no_moments` makes the first one.

    The number of items seen is kept in two parts, because float32 cannot count past 2**24.

    Attributes:
        mean: The mean, with the shape of one item.
        var: The population variance, with the shape of one item.
        count_high: The count divided by 2**20, rounded down.
        count_low: The remainder of that division.
    """

    mean: Array
    var: Array
    count_high: Array
    count_low: Array

    @property
    def total(self) -> Array:
        """The number of items seen, as a float scalar."""
        return self.count_high * COUNT_BASE + self.count_low


def no_moments(xp: Any, shape: tuple[int, ...], dtype: Any, device: Any = None) -> Moments:
    """Makes the `Moments` of no data: a mean of 0 and a variance of 1.

    Args:
        xp: The array namespace, such as `numpy` or `jax.numpy`.
        shape: The shape of one item.
        dtype: The float dtype of the statistics.
        device: The device to keep them on. None is the framework's default.

    Returns:
        `Moments` with a count of 0.
    """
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
    """Adds a batch of items to running moments, by the parallel form of Welford's update (Chan, Golub and LeVeque).

        w = n / (count + n),  for a batch of n items
        new_mean = mean + w * (mean(batch) - mean)
        new_var = (1 - w) * var + w * var(batch) + w * (1 - w) * (mean(batch) - mean)**2

    Args:
        moments: The moments so far.
        batch: The new items, `[..., *moments.mean.shape]`. They are not checked for NaN.

    Returns:
        New `Moments`, of the old items and the new ones together.
    """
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
    """The moments of all the unmasked numbers in `x`, as scalars."""
    xp = namespace(x)
    mean, count = masked_mean(x, mask), xp.sum(xp.astype(mask, x.dtype))
    return Moments(mean, masked_mean((x - mean) ** 2, mask), xp.zeros_like(count), count)


def rescale(moments: Moments, x: Array, clip: Scalar) -> Array:
    """`x` in units of the standard deviation, limited to `[-clip, clip]`."""
    xp = namespace(x)
    return xp.clip(x / xp.sqrt(moments.var + _VARIANCE_FLOOR), -clip, clip)


def standardize(moments: Moments, x: Array, clip: Scalar) -> Array:
    """Normalizes an array by running moments.

        normalized = min(max((x - moments.mean) / sqrt(moments.var + 1e-8), -clip), clip)

    Args:
        moments: The statistics to normalize by.
        x: The items, `[..., *moments.mean.shape]`.
        clip: The largest size of a result, in standard deviations.

    Returns:
        An array with the shape of `x`.
    """
    return rescale(moments, x - moments.mean, clip)


def advance_returns(returns: Array, rewards: Array, ended: Array, gamma: Scalar) -> tuple[Array, Array]:
    """Advances each env's discounted reward sum. Returns the sums to carry on, and the sums before any reset."""
    returns = gamma * returns + rewards
    return namespace(returns).where(ended, 0, returns), returns

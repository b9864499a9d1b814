"""Means and standard scores that leave masked entries out, whatever those hold."""

from canter.arrays import Array, Scalar, namespace


def blank(mask: Array | None, *arrays: Array) -> tuple[Array, ...]:
    """Zero the masked entries. Done before any arithmetic, it keeps their NaNs out of the gradient too."""
    if mask is None:
        return arrays
    xp = namespace(mask)
    return tuple(xp.where(mask, x, 0) for x in arrays)


def masked_mean(x: Array, mask: Array | None, axis: int | None = None) -> Array:
    """The mean of the unmasked entries, or 0 if there are none. An `axis` to average over is kept, with length 1."""
    xp = namespace(x)
    over = {"axis": axis, "keepdims": axis is not None}
    if mask is None:
        return xp.mean(x, **over)
    return xp.sum(xp.where(mask, x, 0), **over) / xp.clip(xp.sum(xp.astype(mask, x.dtype), **over), 1, None)


def standardize(x: Array, mask: Array | None, eps: Scalar, axis: int | None = None) -> Array:
    """Zero mean and unit population std over the unmasked entries, along `axis` or over all. Masked ones become 0."""
    xp = namespace(x)
    # Measured from one of the entries, equal ones give exactly 0 instead of amplified rounding error.
    if mask is None and axis is None:
        origin = xp.reshape(x, (-1,))[0]
    else:
        origin = xp.max(x if mask is None else xp.where(mask, x, -xp.inf), axis=axis, keepdims=axis is not None)
    (shifted,) = blank(mask, x - origin)
    (centred,) = blank(mask, shifted - masked_mean(shifted, mask, axis))
    return centred / (xp.sqrt(masked_mean(centred * centred, mask, axis)) + eps)

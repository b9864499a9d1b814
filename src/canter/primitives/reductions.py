"""Means that leave masked entries out, whatever those hold."""

from canter.arrays import Array, namespace


def blank(mask: Array | None, *arrays: Array) -> tuple[Array, ...]:
    """Zero the masked entries. Done before any arithmetic, it keeps their NaNs out of the gradient too."""
    if mask is None:
        return arrays
    xp = namespace(mask)
    return tuple(xp.where(mask, x, 0) for x in arrays)


def masked_mean(x: Array, mask: Array | None) -> Array:
    """The mean of the unmasked entries, or 0 if there are none."""
    xp = namespace(x)
    if mask is None:
        return xp.mean(x)
    return xp.sum(xp.where(mask, x, 0)) / xp.clip(xp.sum(xp.astype(mask, x.dtype)), 1, None)

"""The backward linear recurrence that every estimator reduces to."""

from canter.arrays import Array, framework_of, namespace, targets_cpu


def backward_scan(decay: Array, increment: Array) -> Array:
    """Solve `x[t] = increment[t] + decay[t] * x[t + 1]` along axis 0, with x past the end being 0.

    A decay of zero cuts the trace outright, so that a NaN in one episode stays out of the one before.
    """
    if framework_of(increment) == "jax":
        return _jax_scan(decay, increment)
    xp = namespace(increment)
    reach = 1
    while reach < increment.shape[0]:
        head = _compose((decay[reach:], increment[reach:]), (decay[:-reach], increment[:-reach]))
        decay, increment = (xp.concat([new, old[-reach:]]) for new, old in zip(head, (decay, increment), strict=True))
        reach *= 2
    return increment


def _apply(later: Array, decay: Array, increment: Array) -> Array:
    return increment + decay * namespace(later).where(decay != 0, later, 0)


def _compose(later: tuple[Array, Array], earlier: tuple[Array, Array]) -> tuple[Array, Array]:
    return _apply(later[0], earlier[0], 0), _apply(later[1], *earlier)


def _jax_scan(decay: Array, increment: Array) -> Array:
    import jax

    def step(later: Array, terms: tuple[Array, Array]) -> tuple[Array, Array]:
        value = _apply(later, *terms)
        return value, value

    def sequential(decay: Array, increment: Array) -> Array:
        return jax.lax.scan(step, jax.numpy.zeros_like(increment[0]), (decay, increment), reverse=True)[1]

    def log_depth(decay: Array, increment: Array) -> Array:
        return jax.lax.associative_scan(_compose, (decay, increment), reverse=True)[1]

    # Tracing only the branch in use keeps the log-depth scan's many operations out of CPU start-up time.
    return (sequential if targets_cpu() else log_depth)(decay, increment)

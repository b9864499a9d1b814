"""Importance weights for prioritized replay."""

from canter.arrays import Array, Scalar, framework_of
from canter.kernels.cuda import launches_on


def importance_weights(masses: Array, beta: Scalar) -> Array:
    """`(1 / probability) ** beta` over the batch's largest, from the sampled float32 `masses`, `[batch]`."""
    if framework_of(masses) == "torch" and launches_on(masses):
        from canter.kernels.cuda.elementwise import per_is_weight

        return per_is_weight(masses, beta)
    return (masses.min() / masses) ** beta

"""Cutting the first episodes of many envs short, each at another step.

Envs that start together also meet their time limit together. A short rollout then shows one stage of the task alone,
and the networks forget the others. A cut is a truncation, so values stay right. The length of such an episode counts up
to 0, and so is never positive, which is how the log knows to leave it out.
"""

import numpy as np

from canter.algorithms import Algorithm
from canter.algorithms.pace import MANY_ENVS

_GOLDEN_RATIO = 0.618034


def first_limits(algorithm: Algorithm, limit: int | None) -> np.ndarray | None:
    """Each env's first time limit, from 1 to `limit`. None where a rollout or replay shows every stage anyway."""
    data = algorithm.data()
    if not (limit and data.on_policy and algorithm.n_envs >= MANY_ENVS and data.n_steps < limit):
        return None
    # Neighbours, which may share a terrain, lie far apart.
    return limit - (np.arange(algorithm.n_envs) * _GOLDEN_RATIO % 1 * limit).astype(np.int32)

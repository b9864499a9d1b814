"""Calibrated Q-learning (arXiv:2303.05479)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from canter.algorithms.base import Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.offline.conservative import Conservative, ConservativeState, conservative_update


@dataclass(frozen=True, kw_only=True)
class CalQL(Conservative):
    """CQL whose penalty stops at the return of the dataset's own play, so that values keep their true scale.

    Steps played online have no such return, and no floor.
    """

    def update(
        self, state: ConservativeState, batch: Batch, key: jax.Array
    ) -> tuple[ConservativeState, Feedback, Metrics]:
        known = jnp.zeros(0, jnp.float32) if batch.hindsight is None else batch.hindsight.values[0]
        floor = jnp.pad(known, (0, batch.steps.reward.shape[1] - len(known)), constant_values=-jnp.inf)
        return conservative_update(self, state, batch, key, floor)

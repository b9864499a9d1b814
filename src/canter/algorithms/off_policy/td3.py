"""Twin delayed deep deterministic policy gradient (arXiv:1802.09477)."""

from dataclasses import dataclass

import jax

from canter.algorithms.base import Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.off_policy.twin_delayed import TwinDelayed, TwinDelayedState, twin_delayed_update


@dataclass(frozen=True, kw_only=True)
class TD3(TwinDelayed):
    """DDPG whose targets take the lesser of two critics, at a noisy action, and whose actor moves less often."""

    def update(
        self, state: TwinDelayedState, batch: Batch, key: jax.Array
    ) -> tuple[TwinDelayedState, Feedback, Metrics]:
        return twin_delayed_update(self, state, batch, key)

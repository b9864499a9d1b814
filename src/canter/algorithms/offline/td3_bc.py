"""TD3 with a behaviour-cloning term (arXiv:2106.06860)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from canter.algorithms.base import Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.off_policy.twin_delayed import TwinDelayed, TwinDelayedState, twin_delayed_update
from canter.config.kinds import NonNegative


@dataclass(frozen=True, kw_only=True)
class TD3BC(TwinDelayed):
    """The actor climbs `alpha` times Q over its mean size, less its squared distance from the dataset's action."""

    name = "td3_bc"
    needs_dataset = starts_offline = True

    learning_rate: NonNegative = 3e-4
    alpha: NonNegative = 2.5
    normalize_obs: bool = True

    def update(
        self, state: TwinDelayedState, batch: Batch, key: jax.Array
    ) -> tuple[TwinDelayedState, Feedback, Metrics]:
        def actor_loss(q: jax.Array, action: jax.Array) -> jax.Array:
            scale = self.alpha / (jax.lax.stop_gradient(jnp.abs(q).mean()) + 1e-8)
            return -scale * q.mean() + jnp.square(action - batch.steps.action[0]).mean()

        return twin_delayed_update(self, state, batch, key, actor_loss)

"""Conditioning on how far a step's return falls short of the target for its state."""

from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from msgspec import Meta

from canter.algorithms.parts.optimize import Trained, descend
from canter.arrays import Array, Scalar, namespace
from canter.networks.heads import Critic
from canter.primitives.moments import Moments, update_moments
from canter.steps import Tree
from canter.stored import stored_as

Quantile = Annotated[float, Meta(gt=0, lt=1, description="a number above 0 and under 1")]
# In mean gaps. A learned target has errors, and a policy that was told of small gaps would read the state from them.
_TOLERANCE, _REACH = 0.25, 0.15
_LEAST_WEIGHT = 0.003


def shortfalls(gaps: Array) -> tuple[Array, Array]:
    """From `target - return` of each step: its shortfall, which is 0 on target and has no unit, and its weight.

    The weights have a mean of 1, and spend a model's capacity near the shortfall of 0 that it will be asked for. Being
    nearly a function of its input, they do not change what it should answer.
    """
    xp = namespace(gaps)
    gaps = xp.clip(gaps, 0, None)
    gaps = gaps / xp.clip(xp.mean(gaps), 1e-30, None)
    weights = xp.exp(-gaps / _REACH) + _LEAST_WEIGHT
    return xp.clip(gaps - _TOLERANCE, 0, None), weights / xp.mean(weights)


@stored_as("critic", "moments")
class StateTarget(NamedTuple):
    """A network that learns a quantile of the returns from each state, standardized by their `moments`."""

    critic: Trained[Critic]
    moments: Moments

    def gaps(self, obs: Tree, returns: jax.Array) -> jax.Array:
        """How far each return lies under its state's target."""
        return self.critic.model(obs) - self._standard(returns)

    def updated(
        self, obs: Tree, returns: jax.Array, quantile: Scalar, learning_rate: Scalar
    ) -> tuple["StateTarget", jax.Array]:
        """Takes a step on the pinball loss. Returns the new target, and the `gaps` from before the step."""
        moved = self._replace(moments=update_moments(self.moments, returns))

        def loss(critic: Critic) -> tuple[jax.Array, jax.Array]:
            gaps = critic(obs) - moved._standard(returns)
            return jnp.maximum((1 - quantile) * gaps, -quantile * gaps).mean(), gaps

        critic, _, gaps = descend(self.critic, loss, learning_rate)
        return moved._replace(critic=critic), gaps

    def _standard(self, returns: jax.Array) -> jax.Array:
        return (returns - self.moments.mean) * jnp.where(self.moments.var > 0, jax.lax.rsqrt(self.moments.var), 0)

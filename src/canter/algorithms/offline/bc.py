"""Behaviour cloning."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from canter.algorithms.base import Metrics
from canter.algorithms.data import Batch, Recorded
from canter.algorithms.offline.shared import Imitation, ImitatorState
from canter.config.kinds import Sizes
from canter.networks import Actor
from canter.networks.heads import action_features, choose
from canter.steps import Seen, Spec, Tree


@dataclass(frozen=True, kw_only=True)
class BC(Imitation):
    """Maximises the likelihood of the dataset's actions: categorical for choices, and Gaussian for real numbers."""

    hidden_sizes: Sizes = (256, 256)

    def data(self) -> Recorded:
        return Recorded(batch_size=self.batch_size, validation_percent=self.validation_percent, needs_rewards=False)

    def init(self, key: jax.Array, spec: Spec) -> ImitatorState:
        return ImitatorState(self.trained(Actor(key, spec, self.architecture)))

    def act(
        self, policy: Actor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool
    ) -> tuple[Tree, Tree, Tree]:
        return choose(policy(seen.obs), key, deterministic)[0], carry, ()

    def loss(self, network: Actor, batch: Batch, key: jax.Array) -> Metrics:
        distribution, action = network(batch.steps.obs), batch.steps.action
        chosen, shown = (action_features(network.network.spec, x) for x in (distribution.mode(), action))
        return {"loss": -distribution.log_prob(action).mean(), "action_error": jnp.square(chosen - shown).mean()}

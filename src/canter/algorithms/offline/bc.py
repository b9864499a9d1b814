"""Behavior cloning."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback, Recorded
from canter.algorithms.neural import NeuralAlgorithm
from canter.algorithms.parts.optimize import Trained, descend
from canter.config.kinds import Count, NonNegative, Percent, Positive, Sizes
from canter.config.schedule import falling
from canter.networks.heads import Actor, action_features, choose
from canter.steps import Seen, Spec, Tree


class BcState(NamedTuple):
    network: Trained[Actor]

    @property
    def policy(self) -> Actor:
        return self.network.model


@dataclass(frozen=True, kw_only=True)
class BC(NeuralAlgorithm):
    """Behavior cloning: supervised learning of the dataset's actions. It needs no rewards.

    The policy is categorical for discrete actions and Gaussian for continuous ones. It minimizes

        loss = -mean(log pi(a | s))

    Args:
        hidden_sizes: The widths of the policy's hidden layers, after the encoder.
        batch_size: The number of steps that each update samples from the dataset.

    Metrics:
        loss: The negative log-likelihood of the dataset's actions.
    """

    needs_dataset = starts_offline = True
    usual_steps = 20_000

    learning_rate: NonNegative = falling(3e-3)
    hidden_sizes: Sizes = (256, 256)
    actor_obs: Entries | None = None
    normalize_obs: bool = True
    batch_size: Count = 256
    max_grad_norm: Positive | None = None
    validation_percent: Percent = 10

    def data(self) -> Recorded:
        return Recorded(batch_size=self.batch_size, validation_percent=self.validation_percent, needs_rewards=False)

    def init(self, key: jax.Array, spec: Spec) -> BcState:
        return BcState(self.trained(Actor(key, self.roles(spec).actor, self.architecture)))

    def act(self, policy: Actor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        return choose(policy(seen.obs), key, deterministic)[0], carry, ()

    def action_probabilities(self, policy: Actor, obs: Tree) -> jax.Array:
        return policy.probabilities(obs)

    def loss(self, network: Actor, batch: Batch) -> tuple[jax.Array, Metrics]:
        distribution = network(batch.steps.obs)
        loss = -distribution.log_prob(batch.steps.action).mean()
        chosen, shown = (action_features(network.network.spec, x) for x in (distribution.mode(), batch.steps.action))
        return loss, {"loss": loss, "action_error": jnp.square(chosen - shown).mean()}

    def update(self, state: BcState, batch: Batch, key: jax.Array) -> tuple[BcState, Feedback, Metrics]:
        network, grad_norm, metrics = descend(
            state.network, lambda model: self.loss(model, batch), self.learning_rate, self.max_grad_norm
        )
        return BcState(network), Feedback(), metrics | {"grad_norm": grad_norm}

    def validate(self, state: BcState, batch: Batch, key: jax.Array) -> Metrics:
        return self.loss(state.network.model, batch)[1]

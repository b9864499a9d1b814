"""Proximal policy optimization (arXiv:1707.06347)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from canter.algorithms.base import Decision, Metrics
from canter.algorithms.data import Batch, Feedback, Rollouts
from canter.algorithms.neural import NeuralAlgorithm
from canter.algorithms.parts.advantages import Samples, estimate_advantages, ppo_epochs, scaled_advantages
from canter.algorithms.parts.optimize import Trained
from canter.config.kinds import Count, Fraction, NonNegative, Positive, Sizes
from canter.networks import Actor, ActorCritic, choose
from canter.networks.layers import Activation
from canter.primitives.losses import PpoLoss, ppo_loss
from canter.steps import Seen, Spec, Tree


class PpoState(NamedTuple):
    networks: Trained[ActorCritic]

    @property
    def policy(self) -> Actor:
        return self.networks.model.actor


@dataclass(frozen=True, kw_only=True)
class PPO(NeuralAlgorithm):
    """An on-policy actor-critic, with a clipped probability ratio and several shuffled epochs over each rollout.

    With `target_kl`, an update stops at the first minibatch whose KL estimate exceeds 1.5 times it.
    """

    learning_rate: NonNegative = 3e-4
    hidden_sizes: Sizes = (64, 64)
    activation: Activation = "tanh"
    n_envs: Count = 8
    n_steps: Count = 256
    gae_lambda: Fraction = 0.95
    normalize_advantage: bool = True
    log_std_init: float = 0.0
    batch_size: Count = 64
    n_epochs: Count = 10
    clip_range: NonNegative = 0.2
    clip_range_vf: NonNegative | None = None
    ent_coef: NonNegative = 0.0
    vf_coef: NonNegative = 0.5
    max_grad_norm: Positive | None = 0.5
    target_kl: Positive | None = None

    def data(self) -> Rollouts:
        return Rollouts(self.n_steps)

    def init(self, key: jax.Array, spec: Spec) -> PpoState:
        networks = ActorCritic.create(key, spec, self.architecture._replace(orthogonal=True), self.log_std_init)
        return PpoState(self.trained(networks, eps=1e-5))

    def act(self, policy: Actor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        action, log_prob = choose(policy(seen.obs), key, deterministic)
        return action, carry, log_prob

    def loss(self, networks: ActorCritic, samples: Samples) -> PpoLoss:
        distribution, values = networks.actor(samples.obs), networks.critic(samples.obs)
        return ppo_loss(
            distribution.log_prob(samples.action),
            samples.log_prob,
            scaled_advantages(samples.advantage, self.normalize_advantage),
            values,
            samples.target,
            distribution.entropy(),
            old_values=samples.value,
            clip_range=self.clip_range,
            vf_coef=self.vf_coef,
            ent_coef=self.ent_coef,
            value_clip=self.clip_range_vf,
        )

    def update(self, state: PpoState, batch: Batch, key: jax.Array) -> tuple[PpoState, Feedback, Metrics]:
        samples = estimate_advantages(state.networks.model.critic, batch.steps, self.gamma, self.gae_lambda)
        limits = self.max_grad_norm, self.target_kl
        networks, metrics = ppo_epochs(
            state.networks, self.loss, samples, key, self.n_epochs, self.batch_size, self.learning_rate, *limits
        )
        return PpoState(networks), Feedback(), metrics | {"explained_variance": samples.explained_variance}

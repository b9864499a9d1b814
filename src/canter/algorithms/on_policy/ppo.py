"""Proximal policy optimization (arXiv:1707.06347)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from canter.algorithms.base import Batch, Feedback, Metrics, Rollouts
from canter.algorithms.minibatches import minibatch_epochs
from canter.algorithms.neural import NeuralAlgorithm
from canter.algorithms.on_policy.shared import (
    ActorCritic,
    ActorCriticState,
    Samples,
    act_on_policy,
    estimate_advantages,
)
from canter.algorithms.optimize import Trained, descend
from canter.networks import Actor, Critic
from canter.networks.layers import Activation
from canter.primitives.estimators import normalize_advantages
from canter.primitives.losses import PpoLoss, ppo_loss
from canter.runs.config import Count, Fraction, NonNegative, Positive
from canter.steps import Seen, Spec, Tree

# The networks, and whether the KL limit has stopped this update.
_Carry = tuple[Trained[ActorCritic], jax.Array]


@dataclass(frozen=True, kw_only=True)
class PPO(NeuralAlgorithm):
    """On-policy, with a clipped probability ratio and several shuffled epochs over each rollout.

    With `target_kl`, an update stops at the first minibatch whose KL estimate exceeds 1.5 times it.
    """

    n_envs: Count = 8
    n_steps: Count = 256
    batch_size: Count = 64
    n_epochs: Count = 10
    gae_lambda: Fraction = 0.95
    clip_range: NonNegative = 0.2
    clip_range_vf: NonNegative | None = None
    normalize_advantage: bool = True
    ent_coef: NonNegative = 0.0
    vf_coef: NonNegative = 0.5
    max_grad_norm: Positive | None = 0.5
    target_kl: Positive | None = None
    activation: Activation = "tanh"
    log_std_init: float = 0.0

    def data(self) -> Rollouts:
        return Rollouts(self.n_steps)

    def init(self, key: jax.Array, spec: Spec) -> ActorCriticState:
        actor_key, critic_key = jax.random.split(key)
        architecture = self.architecture._replace(orthogonal=True)
        actor = Actor(actor_key, spec, architecture, self.log_std_init)
        return ActorCriticState(self.trained(ActorCritic(actor, Critic(critic_key, spec, architecture)), eps=1e-5))

    def act(
        self, policy: Actor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool
    ) -> tuple[Tree, Tree, Tree]:
        action, log_prob = act_on_policy(policy, seen.obs, key, deterministic)
        return action, carry, log_prob

    def update(
        self, state: ActorCriticState, batch: Batch, key: jax.Array
    ) -> tuple[ActorCriticState, Feedback, Metrics]:
        samples = estimate_advantages(state.networks.model.critic, batch.steps, self.gamma, self.gae_lambda)
        start = (state.networks, jnp.asarray(False))
        (networks, _), metrics = minibatch_epochs(self._step, start, samples, key, self.n_epochs, self.batch_size)
        unexplained = jnp.var(samples.advantage) / (jnp.var(samples.target) + 1e-8)
        metrics |= {"explained_variance": 1 - unexplained, "learning_rate": jnp.asarray(self.learning_rate)}
        return ActorCriticState(networks), Feedback(), metrics

    def _step(self, carry: _Carry, samples: Samples) -> tuple[_Carry, Metrics]:
        networks, stopped = carry
        advantages = samples.advantage
        if self.normalize_advantage and len(advantages) > 1:
            advantages = normalize_advantages(advantages)

        def loss(model: ActorCritic) -> tuple[jax.Array, PpoLoss]:
            distribution = model.actor(samples.obs)
            parts = ppo_loss(
                distribution.log_prob(samples.action),
                samples.log_prob,
                advantages,
                model.critic(samples.obs),
                samples.target,
                distribution.entropy(),
                old_values=samples.value,
                clip_range=self.clip_range,
                vf_coef=self.vf_coef,
                ent_coef=self.ent_coef,
                value_clip=self.clip_range_vf,
            )
            return parts.total, parts

        stepped, grad_norm, parts = descend(networks, loss, self.learning_rate, self.max_grad_norm)
        if self.target_kl is not None:
            stopped |= parts.approx_kl > 1.5 * self.target_kl
            stepped = jax.tree.map(lambda old, new: jnp.where(stopped, old, new), networks, stepped)
        metrics = {name: value for name, value in vars(parts).items() if name != "total"}
        return (stepped, stopped), {**metrics, "grad_norm": grad_norm}

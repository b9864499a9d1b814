"""Proximal policy optimization (arXiv:1707.06347)."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import jax

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback, Rollouts
from canter.algorithms.neural import Auto, NeuralAlgorithm
from canter.algorithms.parts.adaptive_rate import with_adaptive_rate
from canter.algorithms.parts.advantages import Samples, estimate_advantages, ppo_epochs, scaled_advantages
from canter.algorithms.parts.optimize import Trained
from canter.config.kinds import Count, Fraction, NonNegative, Positive, Sizes
from canter.config.schedule import Schedule, falling
from canter.networks import Actor, ActorCritic, choose
from canter.networks.layers import Activation
from canter.primitives.losses import PpoLoss, ppo_loss
from canter.steps import Seen, Spec, Tree

_EARLY_EPISODES: Any = Schedule(0.25, 0.0, fraction=0.2)


class PpoState(NamedTuple):
    networks: Trained[ActorCritic]

    @property
    def policy(self) -> Actor:
        return self.networks.model.actor


@dataclass(frozen=True, kw_only=True)
class PPO(NeuralAlgorithm):
    """Proximal policy optimization (PPO), an on-policy actor-critic with a clipped objective (arXiv:1707.06347).

    Each update makes `n_epochs` passes over a rollout, in shuffled minibatches. With advantages A from GAE and value
    targets G:

        ratio = pi(a | s) / pi_old(a | s)
        policy_loss = -mean(min(ratio * A, clip(ratio, 1 - clip_range, 1 + clip_range) * A))
        loss = policy_loss + vf_coef * mean((V(s) - G)^2) - ent_coef * entropy

    Args:
        log_std_init: The log of a Gaussian policy's initial standard deviation, for the action scaled to [-1, 1].
            `"auto"` gives a standard deviation of 2.5 divided by the number of action dimensions, held between 0.2 and
            1. It takes no schedule.
    """

    widths = (64, 64, 256)

    normalize_obs: bool = True
    normalize_reward: bool = True
    learning_rate: NonNegative = falling(1e-3)
    hidden_sizes: Sizes | Auto = "auto"
    critic_hidden_sizes: Sizes | None = None
    actor_obs: Entries | None = None
    critic_obs: Entries | None = None
    activation: Activation | Auto = "auto"
    ortho_init: bool = True
    gamma: Fraction = 0.995
    n_envs: Count = 8
    n_steps: Count = 256
    gae_lambda: Fraction = 0.95
    normalize_advantage: bool = True
    advantage_scope: Literal["rollout", "minibatch"] = "rollout"
    log_std_init: float | Auto = "auto"
    held_noise_share: Fraction | None = _EARLY_EPISODES
    batch_size: Count = 256
    n_epochs: Count = 10
    clip_range: NonNegative = 0.2
    clip_range_vf: NonNegative | None = None
    ent_coef: NonNegative = 0.0
    vf_coef: NonNegative = 0.5
    max_grad_norm: Positive | None = 0.5
    target_kl: Positive | None = None
    adaptive_kl: Positive | None = None

    def sized_for(self, spec: Spec) -> Self:
        return replace(super().sized_for(spec), log_std_init=self._log_std(spec))

    def _log_std(self, spec: Spec) -> float:
        """With "auto", each of many action dimensions gets less noise, or their sum would drown the policy's signal."""
        is_auto = isinstance(self.log_std_init, str)
        return round(math.log(min(1, max(0.2, 2.5 / max(1, spec.action_size)))), 2) if is_auto else self.log_std_init  # type: ignore[return-value]

    def data(self) -> Rollouts:
        return Rollouts(self.n_steps, held_noise_share=self.held_noise_share)

    def init(self, key: jax.Array, spec: Spec) -> PpoState:
        roles = self.roles(spec)
        architecture = self.architecture._replace(orthogonal=self.ortho_init)
        networks = ActorCritic.create(key, roles, architecture, self._log_std(spec), self.critic_hidden_sizes)
        return PpoState(with_adaptive_rate(self.trained(networks, eps=1e-5), self.learning_rate, self.adaptive_kl))

    def act(self, policy: Actor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        action, log_prob = choose(policy(seen.obs), key, deterministic)
        return action, carry, log_prob

    def action_probabilities(self, policy: Actor, obs: Tree) -> jax.Array:
        return policy.probabilities(obs)

    def state_values(self, state: PpoState, obs: Tree) -> jax.Array:
        return state.networks.model.critic(obs)

    def loss(self, networks: ActorCritic, samples: Samples) -> PpoLoss:
        distribution, values = networks.actor(samples.obs), networks.critic(samples.obs)
        return ppo_loss(
            distribution.log_prob(samples.action),
            samples.log_prob,
            scaled_advantages(samples.advantage, self.normalize_advantage and self.advantage_scope == "minibatch"),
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
        metrics = samples.metrics
        if self.advantage_scope == "rollout":
            samples = samples._replace(advantage=scaled_advantages(samples.advantage, self.normalize_advantage))
        limits = self.max_grad_norm, self.target_kl, self.adaptive_kl
        networks, fit = ppo_epochs(
            state.networks, self.loss, samples, key, self.n_epochs, self.batch_size, self.learning_rate, *limits
        )
        return PpoState(networks), Feedback(), fit | metrics

"""What policy-gradient algorithms have in common."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.actor_critic import ActorCritic
from canter.algorithms.base import Metrics
from canter.algorithms.data import Rollouts
from canter.algorithms.minibatches import merge_leading_axes, minibatch_epochs
from canter.algorithms.neural import NeuralAlgorithm
from canter.algorithms.optimize import Trained, descend
from canter.arrays import Scalar
from canter.config.kinds import Count, Fraction
from canter.networks import Actor, Architecture, Critic
from canter.networks.heads import choose
from canter.networks.layers import Activation
from canter.primitives.estimators import compute_gae, normalize_advantages
from canter.steps import Seen, Spec, Steps, Tree


class ActorCriticState(NamedTuple):
    networks: Trained[ActorCritic]

    @property
    def policy(self) -> Actor:
        return self.networks.model.actor


@dataclass(frozen=True, kw_only=True)
class OnPolicy(NeuralAlgorithm):
    """The config keys of an actor and a critic that learn from rollouts. It holds no learning logic."""

    n_envs: Count = 8
    n_steps: Count = 256
    gae_lambda: Fraction = 0.95
    normalize_advantage: bool = True
    activation: Activation = "tanh"
    log_std_init: float = 0.0

    @property
    def architecture(self) -> Architecture:
        return super().architecture._replace(orthogonal=True)

    def data(self) -> Rollouts:
        return Rollouts(self.n_steps)

    def actor_critic(self, key: jax.Array, spec: Spec) -> ActorCritic:
        return ActorCritic.create(key, spec, self.architecture, self.log_std_init)

    def act(self, policy: Any, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> tuple[Tree, Tree, Tree]:
        action, log_prob = choose(policy(seen.obs), key, deterministic)
        return action, carry, log_prob

    def scaled(self, advantages: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        """A single advantage is left alone, since standardising would make it 0."""
        if not self.normalize_advantage or advantages.size == 1:
            return advantages
        return normalize_advantages(advantages, mask=mask)


class Samples(NamedTuple):
    """A rollout ready to learn from. `log_prob` and `value` are those from before the update."""

    obs: Tree
    action: Tree
    log_prob: jax.Array
    value: jax.Array
    advantage: jax.Array
    target: jax.Array
    mask: jax.Array | None = None

    @classmethod
    def of(
        cls, keys: OnPolicy, steps: Steps, log_probs: jax.Array, values: jax.Array, next_values: jax.Array
    ) -> "Samples":
        flags = (steps.terminated, steps.truncated)
        gae = compute_gae(steps.reward, values, next_values, *flags, gamma=keys.gamma, lam=keys.gae_lambda)
        return cls(steps.obs, steps.action, log_probs, values, *gae)

    @property
    def explained_variance(self) -> jax.Array:
        return 1 - jnp.var(self.advantage) / (jnp.var(self.target) + 1e-8)


def estimate_advantages(keys: OnPolicy, critic: Critic, steps: Steps) -> Samples:
    """With time and env merged into one axis."""
    return merge_leading_axes(Samples.of(keys, steps, steps.extras, critic(steps.obs), critic(steps.next_obs)))


def policy_gradient_loss(keys: OnPolicy, actor: Actor, samples: Samples, ent_coef: Scalar) -> tuple[jax.Array, Metrics]:
    """Its gradient is minus the policy gradient, with an entropy bonus."""
    distribution = actor(samples.obs)
    loss = -(keys.scaled(samples.advantage) * distribution.log_prob(samples.action)).mean()
    entropy = distribution.entropy().mean()
    return loss - ent_coef * entropy, {"policy_loss": loss, "entropy": entropy}


def value_loss(critic: Critic, obs: Tree, targets: jax.Array) -> jax.Array:
    return jnp.square(critic(obs) - targets).mean()


def fit_baseline(
    critic: Trained[Critic], samples: Samples, key: jax.Array, n_epochs: int, batch_size: int, learning_rate: Scalar
) -> tuple[Trained[Critic], Metrics]:
    """Regress a critic on the samples' targets, apart from the policy."""

    def step(critic: Trained[Critic], minibatch: tuple[Tree, jax.Array]) -> tuple[Trained[Critic], Metrics]:
        def loss(model: Critic) -> tuple[jax.Array, jax.Array]:
            value = value_loss(model, *minibatch)
            return value, value

        critic, _, value = descend(critic, loss, learning_rate)
        return critic, {"value_loss": value}

    critic, metrics = minibatch_epochs(step, critic, (samples.obs, samples.target), key, n_epochs, batch_size)
    return critic, metrics | {"explained_variance": samples.explained_variance}

"""Advantage actor-critic, the synchronous form of arXiv:1602.01783."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback, Rollouts
from canter.algorithms.neural import Auto, NeuralAlgorithm, OptimizerChoice
from canter.algorithms.parts.advantages import estimate_advantages, scaled_advantages
from canter.algorithms.parts.optimize import Trained, descend
from canter.config.kinds import Count, Fraction, NonNegative, Positive, Sizes
from canter.config.schedule import falling
from canter.networks import Actor, ActorCritic, choose
from canter.networks.layers import Activation
from canter.steps import Seen, Spec, Tree


class A2cState(NamedTuple):
    networks: Trained[ActorCritic]

    @property
    def policy(self) -> Actor:
        return self.networks.model.actor


@dataclass(frozen=True, kw_only=True)
class A2C(NeuralAlgorithm):
    """Advantage actor-critic (A2C), the synchronous form of A3C (arXiv:1602.01783).

    Many envs each take a few steps, and the actor and the critic then take one gradient step together. With advantages
    A and value targets G, which by default are n-step returns:

        loss = -mean(A * log pi(a | s)) + vf_coef * mean((V(s) - G)^2) - ent_coef * entropy
    """

    widths = (64, 64, 256)

    normalize_obs: bool = True
    normalize_reward: bool = True
    learning_rate: NonNegative = falling(1e-3)
    optimizer: OptimizerChoice = "rmsprop"
    hidden_sizes: Sizes | Auto = "auto"
    critic_hidden_sizes: Sizes | None = None
    actor_obs: Entries | None = None
    critic_obs: Entries | None = None
    activation: Activation | Auto = "auto"
    ortho_init: bool = True
    n_envs: Count = 16
    n_steps: Count = 5
    gae_lambda: Fraction = 1.0
    normalize_advantage: bool = False
    log_std_init: float = 0.0
    ent_coef: NonNegative = 0.01
    vf_coef: NonNegative = 0.5
    max_grad_norm: Positive | None = 0.5

    def data(self) -> Rollouts:
        return Rollouts(self.n_steps)

    def init(self, key: jax.Array, spec: Spec) -> A2cState:
        architecture = self.architecture._replace(orthogonal=self.ortho_init)
        networks = ActorCritic.create(key, self.roles(spec), architecture, self.log_std_init, self.critic_hidden_sizes)
        return A2cState(self.trained(networks, eps=1e-5))

    def act(self, policy: Actor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        action, log_prob = choose(policy(seen.obs), key, deterministic)
        return action, carry, log_prob

    def action_probabilities(self, policy: Actor, obs: Tree) -> jax.Array:
        return policy.probabilities(obs)

    def state_values(self, state: A2cState, obs: Tree) -> jax.Array:
        return state.networks.model.critic(obs)

    def update(self, state: A2cState, batch: Batch, key: jax.Array) -> tuple[A2cState, Feedback, Metrics]:
        samples = estimate_advantages(state.networks.model.critic, batch.steps, self.gamma, self.gae_lambda)
        advantages = scaled_advantages(samples.advantage, self.normalize_advantage)

        def loss(model: ActorCritic) -> tuple[jax.Array, Metrics]:
            distribution = model.actor(samples.obs)
            policy_loss = -(advantages * distribution.log_prob(samples.action)).mean()
            entropy = distribution.entropy().mean()
            value_loss = jnp.square(model.critic(samples.obs) - samples.target).mean()
            total = policy_loss - self.ent_coef * entropy + self.vf_coef * value_loss
            return total, {"policy_loss": policy_loss, "entropy": entropy, "value_loss": value_loss}

        networks, grad_norm, metrics = descend(state.networks, loss, self.learning_rate, self.max_grad_norm)
        metrics |= samples.metrics | {"grad_norm": grad_norm}
        return A2cState(networks), Feedback(), metrics

"""The vanilla policy gradient (Williams, 1992), with a learned baseline."""

from dataclasses import dataclass
from typing import NamedTuple

import jax

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback, Rollouts
from canter.algorithms.neural import Auto, NeuralAlgorithm
from canter.algorithms.parts.advantages import estimate_advantages, fit_baseline, scaled_advantages
from canter.algorithms.parts.optimize import Trained, descend
from canter.config.kinds import Count, Fraction, NonNegative, Positive, Sizes
from canter.config.schedule import falling
from canter.networks import Actor, ActorCritic, Critic, choose
from canter.networks.layers import Activation
from canter.steps import Seen, Spec, Tree


class VpgState(NamedTuple):
    actor: Trained[Actor]
    critic: Trained[Critic]

    @property
    def policy(self) -> Actor:
        return self.actor.model


@dataclass(frozen=True, kw_only=True)
class VPG(NeuralAlgorithm):
    """The vanilla policy gradient, or REINFORCE with a learned baseline (Williams, 1992).

    The policy takes one gradient step on each rollout, and the critic is then fitted to the same rollout in
    minibatches. With advantages A from GAE, the policy's loss is:

        loss = -mean(A * log pi(a | s)) - ent_coef * entropy

    Args:
        learning_rate: The policy's learning rate.
        critic_learning_rate: The critic's learning rate.
        n_epochs: The number of passes that the critic makes over each rollout.
        batch_size: The number of samples in each of the critic's minibatches.
        max_grad_norm: The global norm to which the policy's gradient is clipped. `null` does not clip.
    """

    widths = (64, 64, 256)

    normalize_obs: bool = True
    normalize_reward: bool = True
    learning_rate: NonNegative = falling(1e-2)
    critic_learning_rate: NonNegative = 1e-3
    hidden_sizes: Sizes | Auto = "auto"
    critic_hidden_sizes: Sizes | None = None
    actor_obs: Entries | None = None
    critic_obs: Entries | None = None
    activation: Activation | Auto = "auto"
    n_envs: Count = 8
    n_steps: Count = 128
    gae_lambda: Fraction = 0.97
    normalize_advantage: bool = True
    log_std_init: float = 0.0
    n_epochs: Count = 5
    batch_size: Count = 256
    ent_coef: NonNegative = 0.0
    max_grad_norm: Positive | None = None

    def data(self) -> Rollouts:
        return Rollouts(self.n_steps)

    def init(self, key: jax.Array, spec: Spec) -> VpgState:
        roles = self.roles(spec)
        architecture = self.architecture._replace(orthogonal=True)
        actor, critic = ActorCritic.create(key, roles, architecture, self.log_std_init, self.critic_hidden_sizes)
        return VpgState(self.trained(actor), self.trained(critic))

    def act(self, policy: Actor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        action, log_prob = choose(policy(seen.obs), key, deterministic)
        return action, carry, log_prob

    def action_probabilities(self, policy: Actor, obs: Tree) -> jax.Array:
        return policy.probabilities(obs)

    def state_values(self, state: VpgState, obs: Tree) -> jax.Array:
        return state.critic.model(obs)

    def update(self, state: VpgState, batch: Batch, key: jax.Array) -> tuple[VpgState, Feedback, Metrics]:
        samples = estimate_advantages(state.critic.model, batch.steps, self.gamma, self.gae_lambda)
        advantages = scaled_advantages(samples.advantage, self.normalize_advantage)

        def loss(actor: Actor) -> tuple[jax.Array, Metrics]:
            distribution = actor(samples.obs)
            policy_loss = -(advantages * distribution.log_prob(samples.action)).mean()
            entropy = distribution.entropy().mean()
            return policy_loss - self.ent_coef * entropy, {"policy_loss": policy_loss, "entropy": entropy}

        actor, grad_norm, metrics = descend(state.actor, loss, self.learning_rate, self.max_grad_norm)
        critic, fit = fit_baseline(
            state.critic, samples, key, self.n_epochs, self.batch_size, self.critic_learning_rate
        )
        return VpgState(actor, critic), Feedback(), metrics | fit | {"grad_norm": grad_norm}

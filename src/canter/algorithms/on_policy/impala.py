"""IMPALA, arXiv:1802.01561."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback, Rollouts
from canter.algorithms.neural import Auto, NeuralAlgorithm, OptimizerChoice
from canter.algorithms.parts.optimize import Trained, descend
from canter.config.kinds import Count, CountOrZero, NonNegative, Positive, Sizes
from canter.config.schedule import falling
from canter.networks import Actor, ActorCritic, choose
from canter.networks.layers import Activation
from canter.primitives.estimators import compute_vtrace
from canter.steps import Seen, Spec, Tree


class ImpalaState(NamedTuple):
    networks: Trained[ActorCritic]

    @property
    def policy(self) -> Actor:
        return self.networks.model.actor


@dataclass(frozen=True, kw_only=True)
class IMPALA(NeuralAlgorithm):
    """IMPALA, an actor-critic for rollouts that actors collect with older weights (arXiv:1802.01561).

    Both networks take one gradient step on each batch of rollouts. V-trace corrects for the lag of the policy mu that
    collected them, and gives the advantages A and the value targets G:

        rho = min(rho_bar, pi(a | s) / mu(a | s))
        loss = -mean(A * log pi(a | s)) + vf_coef * mean((V(s) - G)^2) - ent_coef * entropy

    The actors are Ray processes. Without `n_workers`, it runs in one process and has no lag. Unlike the paper's, its
    networks have no LSTM.

    Args:
        queue_size: The number of rollouts that each actor may collect ahead of the learner. At 0, the actors wait for
            each update.
        rho_bar: The cap on the importance ratio in each TD error and in the policy gradient. It decides which policy's
            value is learned.
        c_bar: The cap on the importance ratio in the trace. It changes only the variance and the speed of learning.

    Metrics:
        mean_rho: The mean of the capped importance ratios. With the default cap it is 1 if there is no lag, and falls
            as the actors' policy drifts from the learner's.
    """

    widths = (64, 64, 256)

    normalize_obs: bool = True
    normalize_reward: bool = True
    learning_rate: NonNegative = falling(3e-3)
    optimizer: OptimizerChoice = "rmsprop"
    hidden_sizes: Sizes | Auto = "auto"
    critic_hidden_sizes: Sizes | None = None
    actor_obs: Entries | None = None
    critic_obs: Entries | None = None
    activation: Activation | Auto = "auto"
    n_envs: Count = 16
    n_steps: Count = 20
    queue_size: CountOrZero = 1
    rho_bar: Positive = 1.0
    c_bar: NonNegative = 1.0
    log_std_init: float = 0.0
    ent_coef: NonNegative = 0.01
    vf_coef: NonNegative = 0.5
    max_grad_norm: Positive | None = 0.5

    def data(self) -> Rollouts:
        return Rollouts(self.n_steps, self.queue_size)

    def init(self, key: jax.Array, spec: Spec) -> ImpalaState:
        architecture = self.architecture._replace(orthogonal=True)
        networks = ActorCritic.create(key, self.roles(spec), architecture, self.log_std_init, self.critic_hidden_sizes)
        return ImpalaState(self.trained(networks, eps=1e-5))

    def act(self, policy: Actor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        action, behaviour_log_prob = choose(policy(seen.obs), key, deterministic)
        return action, carry, behaviour_log_prob

    def action_probabilities(self, policy: Actor, obs: Tree) -> jax.Array:
        return policy.probabilities(obs)

    def state_values(self, state: ImpalaState, obs: Tree) -> jax.Array:
        return state.networks.model.critic(obs)

    def update(self, state: ImpalaState, batch: Batch, key: jax.Array) -> tuple[ImpalaState, Feedback, Metrics]:
        steps = batch.steps
        next_values = state.networks.model.critic(steps.next_obs)
        options = {"gamma": self.gamma, "rho_bar": self.rho_bar, "c_bar": self.c_bar}

        def loss(model: ActorCritic) -> tuple[jax.Array, Metrics]:
            distribution, values = model.actor(steps.obs), model.critic(steps.obs)
            log_probs = distribution.log_prob(steps.action)
            log_ratios = log_probs - steps.extras
            targets, advantages = compute_vtrace(
                steps.reward, values, next_values, log_ratios, steps.terminated, steps.truncated, **options
            )
            policy_loss = -(advantages * log_probs).mean()
            value_loss = jnp.square(values - targets).mean()
            entropy = distribution.entropy().mean()
            metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
            metrics["mean_value"] = values.mean()
            metrics["mean_rho"] = jnp.minimum(jnp.exp(log_ratios), self.rho_bar).mean()
            return policy_loss + self.vf_coef * value_loss - self.ent_coef * entropy, metrics

        networks, grad_norm, metrics = descend(state.networks, loss, self.learning_rate, self.max_grad_norm)
        return ImpalaState(networks), Feedback(), metrics | {"grad_norm": grad_norm}

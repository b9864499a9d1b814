"""Trust region policy optimization (arXiv:1502.05477)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import cg

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback, Rollouts
from canter.algorithms.neural import Auto, NeuralAlgorithm
from canter.algorithms.parts.advantages import Samples, estimate_advantages, fit_baseline, scaled_advantages
from canter.algorithms.parts.optimize import Trained
from canter.config.kinds import Count, Fraction, NonNegative, Positive, PositiveFraction, Sizes
from canter.config.schedule import falling
from canter.kernels.xla.one_core import on_one_core
from canter.networks import Actor, ActorCritic, Critic, choose
from canter.networks.heads import ActionParameters
from canter.networks.layers import Activation
from canter.steps import Seen, Spec, Tree


class TrpoState(NamedTuple):
    policy: Actor
    critic: Trained[Critic]


class _Trial(NamedTuple):
    """A point of the line search, counted from 1."""

    number: jax.Array
    weights: jax.Array
    gain: jax.Array
    kl: jax.Array


def fisher_product(actor: Actor, obs: Tree) -> Callable[[jax.Array], jax.Array]:
    """Multiplies flat weights by the policy's Fisher matrix at `obs`, with one pass forward and one back."""
    weights, unravel = ravel_pytree(actor)
    with on_one_core(False):  # A kernel cannot be transposed.
        parameters, pull_back = jax.vjp(lambda flat: unravel(flat).parameters(obs), weights)
    # The transpose of the backward pass, since the layers define no forward-mode derivative.
    push_forward = jax.linear_transpose(pull_back, parameters)
    spec = actor.network.spec

    def kl(moved: ActionParameters) -> jax.Array:
        return parameters.distribution(spec, obs).kl(moved.distribution(spec, obs)).mean()

    _, curvature = jax.linearize(jax.grad(kl), parameters)
    return lambda vector: pull_back(curvature(*push_forward((vector,))))[0]


@dataclass(frozen=True, kw_only=True)
class TRPO(NeuralAlgorithm):
    """Trust region policy optimization (TRPO), a policy gradient with a hard limit on each step (arXiv:1502.05477).

    With advantages A from GAE, each update solves:

        maximize mean(A * pi(a | s) / pi_old(a | s))  subject to  mean(KL(pi_old, pi)) <= target_kl

    Conjugate gradients give the natural gradient. A line search then shrinks the step until it is within the limit and
    improves the objective. If no step does, the policy stays as it is. The critic is fitted separately.

    Args:
        learning_rate: The critic's learning rate. The policy's step is set by `target_kl`.
        optimizer: The critic's optimizer, by name. In Python it may also be an Optax optimizer, or a function from a
            learning rate to one.
        n_epochs: The number of passes that the critic makes over each rollout.
        batch_size: The number of samples in each of the critic's minibatches.
        target_kl: The limit on the mean KL divergence of a policy step.
        cg_max_steps: The most iterations of conjugate gradients.
        cg_damping: The multiple of the identity that is added to the Fisher matrix.
        line_search_max_iter: The most step sizes that the line search tries.
        line_search_shrinking_factor: The factor by which the line search shrinks a step that it rejects.
        sub_sampling_factor: The Fisher matrix is estimated from one time step in this many.

    Metrics:
        policy_gain: The improvement of the surrogate objective by the policy's step. It is 0 if the step was rejected.
        kl: The mean KL divergence of the policy's step, in nats. It is at most `target_kl`, and 0 if the step was
            rejected.
        line_search_steps: The number of step sizes that were tried. If it often reaches `line_search_max_iter`, steps
            are being rejected.
    """

    widths = (64, 64, 256)

    gamma: Fraction = 0.995
    normalize_obs: bool = True
    normalize_reward: bool = True
    learning_rate: NonNegative = falling(1e-3)
    hidden_sizes: Sizes | Auto = "auto"
    critic_hidden_sizes: Sizes | None = None
    actor_obs: Entries | None = None
    critic_obs: Entries | None = None
    activation: Activation | Auto = "auto"
    n_envs: Count = 8
    n_steps: Count = 256
    gae_lambda: Fraction = 0.95
    normalize_advantage: bool = True
    log_std_init: float = 0.0
    n_epochs: Count = 5
    batch_size: Count = 256
    target_kl: Positive = 0.01
    cg_max_steps: Count = 15
    cg_damping: Positive = 0.1
    line_search_max_iter: Count = 10
    line_search_shrinking_factor: PositiveFraction = 0.8
    sub_sampling_factor: Count = 1

    def data(self) -> Rollouts:
        return Rollouts(self.n_steps)

    def init(self, key: jax.Array, spec: Spec) -> TrpoState:
        roles = self.roles(spec)
        architecture = self.architecture._replace(orthogonal=True)
        actor, critic = ActorCritic.create(key, roles, architecture, self.log_std_init, self.critic_hidden_sizes)
        return TrpoState(actor, self.trained(critic))

    def act(self, policy: Actor, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        action, log_prob = choose(policy(seen.obs), key, deterministic)
        return action, carry, log_prob

    def action_probabilities(self, policy: Actor, obs: Tree) -> jax.Array:
        return policy.probabilities(obs)

    def state_values(self, state: TrpoState, obs: Tree) -> jax.Array:
        return state.critic.model(obs)

    def update(self, state: TrpoState, batch: Batch, key: jax.Array) -> tuple[TrpoState, Feedback, Metrics]:
        samples = estimate_advantages(state.critic.model, batch.steps, self.gamma, self.gae_lambda)
        actor, metrics = self.improve(state.policy, samples)
        critic, fit = fit_baseline(state.critic, samples, key, self.n_epochs, self.batch_size, self.learning_rate)
        return TrpoState(actor, critic), Feedback(), metrics | fit

    def improve(self, actor: Actor, samples: Samples) -> tuple[Actor, Metrics]:
        weights, unravel = ravel_pytree(actor)
        before = actor(samples.obs)
        advantages = scaled_advantages(samples.advantage, self.normalize_advantage)
        log_probs = before.log_prob(samples.action)

        def gain_and_kl(flat: jax.Array) -> tuple[jax.Array, jax.Array]:
            after = unravel(flat)(samples.obs)
            gain = (jnp.expm1(after.log_prob(samples.action) - log_probs) * advantages).mean()
            return gain, before.kl(after).mean()

        gradient, _ = jax.grad(gain_and_kl, has_aux=True)(weights)
        full_step = self._natural_step(actor, samples.obs, gradient)

        def is_accepted(trial: _Trial) -> jax.Array:
            return (trial.gain > 0) & (trial.kl <= self.target_kl)

        def try_next(trial: _Trial) -> _Trial:
            candidate = weights + self.line_search_shrinking_factor**trial.number * full_step
            return _Trial(trial.number + 1, candidate, *gain_and_kl(candidate))

        untried = _Trial(jnp.float32(0), weights, jnp.float32(0), jnp.float32(0))
        last = jax.lax.while_loop(lambda t: ~is_accepted(t) & (t.number < self.line_search_max_iter), try_next, untried)
        taken = jax.tree.map(lambda new, old: jnp.where(is_accepted(last), new, old), last, untried)
        metrics = {
            "policy_gain": taken.gain,
            "kl": taken.kl,
            "line_search_steps": last.number,
            "entropy": before.entropy().mean(),
            "grad_norm": jnp.linalg.norm(gradient),
        }
        return unravel(taken.weights), metrics

    def _natural_step(self, actor: Actor, obs: Tree, gradient: jax.Array) -> jax.Array:
        """The step whose KL divergence, to second order and with damping, is `target_kl`."""
        stride = self.sub_sampling_factor
        count = len(jax.tree.leaves(obs)[0])
        # Samples go round the envs in turn, so a plain stride could miss some envs altogether.
        rows = jnp.arange(count).reshape(-1, self.n_envs)[::stride].ravel() if stride > 1 else slice(None)
        fisher = fisher_product(actor, jax.tree.map(lambda x: x[rows], obs))
        unit = gradient / jnp.maximum(jnp.linalg.norm(gradient), 1e-30)
        direction, _ = cg(lambda v: fisher(v) + self.cg_damping * v, unit, maxiter=self.cg_max_steps)
        # For any iterate of conjugate gradients, this product equals the direction's curvature.
        curvature = direction @ unit
        return jnp.where(curvature > 0, jnp.sqrt(2 * self.target_kl / curvature), 0) * direction

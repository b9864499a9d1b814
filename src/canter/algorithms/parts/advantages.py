"""Estimating advantages, and learning from them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Metrics
from canter.algorithms.parts.adaptive_rate import adapted
from canter.algorithms.parts.minibatches import merge_leading_axes, minibatch_epochs
from canter.algorithms.parts.optimize import Model, Trained, descend
from canter.arrays import Scalar
from canter.kernels.xla.one_core import on_one_core
from canter.networks import Actor, Critic
from canter.primitives.estimators import compute_gae, normalize_advantages
from canter.primitives.losses import PpoLoss
from canter.steps import Steps, Tree

_CHUNK = 48
# At five times this, the noise in its updates made a cloned Hopper fall over now and then.
_WARM_KL = 0.001


class Samples(NamedTuple):
    """The steps of a rollout with their advantages and value targets, ready for a policy-gradient update.

    All fields have the same leading axes: `[time, env]` from `Samples.of`, and `[time * env]` from
    `estimate_advantages`.

    Attributes:
        obs: The observations.
        action: The actions taken.
        log_prob: The log-probability of each action, from before the update.
        value: The critic's value of each observation, from before the update.
        advantage: The GAE advantages.
        target: The targets for the critic, `advantage + value`.
        mask: None, or true for the entries that a loss should count.
    """

    obs: Tree
    action: Tree
    log_prob: jax.Array
    value: jax.Array
    advantage: jax.Array
    target: jax.Array
    mask: jax.Array | None = None

    @classmethod
    def of(
        cls, steps: Steps, log_probs: jax.Array, values: jax.Array, next_values: jax.Array, gamma: Scalar, lam: Scalar
    ) -> "Samples":
        """Makes samples by `compute_gae`, from values that you have already computed.

        Args:
            steps: The rollout, `[time, env, ...]`.
            log_probs: The log-probabilities of `steps.action`, `[time, env]`.
            values: The values of `steps.obs`, `[time, env]`.
            next_values: The values of `steps.next_obs`, `[time, env]`.
            gamma: The discount factor.
            lam: GAE's lambda.

        Returns:
            `Samples` of `[time, env, ...]`.
        """
        gae = compute_gae(steps.reward, values, next_values, steps.terminated, steps.truncated, gamma=gamma, lam=lam)
        return cls(steps.obs, steps.action, log_probs, values, *gae)

    @property
    def explained_variance(self) -> jax.Array:
        """The fraction of the targets' variance that the critic explains, `1 - var(advantage) / var(target)`."""
        return 1 - jnp.var(self.advantage) / (jnp.var(self.target) + 1e-8)

    @property
    def metrics(self) -> Metrics:
        """The metrics `mean_value` and `explained_variance`, as a dict."""
        return {"mean_value": self.value.mean(), "explained_variance": self.explained_variance}


def estimate_advantages(critic: Critic, steps: Steps, gamma: Scalar, lam: Scalar) -> Samples:
    """Runs a critic on a rollout, computes GAE, and flattens the result into samples.

    Args:
        critic: The value network.
        steps: The rollout, `[time, env, ...]`. Its `extras` must be the log-probabilities of its actions.
        gamma: The discount factor.
        lam: GAE's lambda.

    Returns:
        `Samples` of `[time * env, ...]`.
    """
    values = critic(steps.obs)
    spares_a_pass = on_one_core.value and type(critic) is Critic and values.size >= 16 * _CHUNK
    next_values = _next_values(critic, steps, values) if spares_a_pass else critic(steps.next_obs)
    return merge_leading_axes(Samples.of(steps, steps.extras, values, next_values, gamma, lam))


def _next_values(critic: Critic, steps: Steps, values: jax.Array) -> jax.Array:
    """`critic(steps.next_obs)`. Most of those are the next step's `obs`, and only the others are computed."""
    obs, next_obs = merge_leading_axes((steps.obs, steps.next_obs))
    n_envs, pairs = values.shape[1], zip(jax.tree.leaves(obs), jax.tree.leaves(next_obs), strict=True)
    differs = [(x[n_envs:] != y[:-n_envs]).any(axis=range(1, x.ndim)) for x, y in pairs]
    counts = jnp.cumsum(jnp.pad(functools.reduce(jnp.logical_or, differs), (0, n_envs), constant_values=True))

    def compute(chunk: jax.Array, known: jax.Array) -> jax.Array:
        rows = jnp.searchsorted(counts, chunk * _CHUNK + jnp.arange(1, _CHUNK + 1))
        return known.at[rows].set(critic(jax.tree.map(lambda x: x[rows], next_obs)), mode="drop")

    shifted = jnp.roll(values, -1, axis=0).ravel()
    return jax.lax.fori_loop(0, -(-counts[-1] // _CHUNK), compute, shifted).reshape(values.shape)


def scaled_advantages(advantages: jax.Array, normalize: bool, mask: jax.Array | None = None) -> jax.Array:
    """Normalizes advantages by `normalize_advantages` if a config key asks for it.

    An array of one entry is left as it is, because normalizing would always make it 0.

    Args:
        advantages: The advantages, of any shape `[...]`.
        normalize: Whether to normalize them.
        mask: True for the entries that count, `[...]`. None counts all.

    Returns:
        The advantages, `[...]`.
    """
    return normalize_advantages(advantages, mask=mask) if normalize and advantages.size > 1 else advantages


def fit_baseline(
    critic: Trained[Critic], samples: Samples, key: jax.Array, n_epochs: int, batch_size: int, learning_rate: Scalar
) -> tuple[Trained[Critic], Metrics]:
    """Fits a value network to a rollout's targets, by epochs of minibatch gradient steps.

        value_loss = mean((critic(obs) - target)**2)

    Args:
        critic: The value network and its optimizer state.
        samples: The samples, `[n, ...]`, from `estimate_advantages`.
        key: A JAX random key, for shuffling.
        n_epochs: The number of passes over the samples.
        batch_size: The largest size of a minibatch.
        learning_rate: The learning rate.

    Returns:
        `(critic, metrics)`. The metrics are `value_loss`, `mean_value` and `explained_variance`.
    """

    def step(critic: Trained[Critic], minibatch: tuple[Tree, jax.Array]) -> tuple[Trained[Critic], Metrics]:
        obs, target = minibatch

        def loss(model: Critic) -> tuple[jax.Array, Metrics]:
            value = jnp.square(model(obs) - target).mean()
            return value, {"value_loss": value}

        critic, _, metrics = descend(critic, loss, learning_rate)
        return critic, metrics

    critic, metrics = minibatch_epochs(step, critic, (samples.obs, samples.target), key, n_epochs, batch_size)
    return critic, metrics | samples.metrics


def ppo_epochs(
    networks: Trained[Model],
    loss: Callable[[Model, Any], PpoLoss],
    rows: Tree,
    key: jax.Array,
    n_epochs: int,
    batch_size: int,
    learning_rate: Scalar,
    max_grad_norm: Scalar | None,
    target_kl: Scalar | None,
    adaptive_kl: Scalar | None = None,
) -> tuple[Trained[Model], Metrics]:
    """Runs PPO's epochs of minibatch gradient steps, with optional early stopping on the KL divergence.

    Args:
        networks: The actor and critic, and their optimizer state.
        loss: A function from `(model, minibatch)` to a `PpoLoss`, whose `total` is minimized.
        rows: The pytree of arrays `[n, ...]` that minibatches are drawn from, such as `Samples`.
        key: A JAX random key, for shuffling.
        n_epochs: The number of passes over the rows.
        batch_size: The largest size of a minibatch.
        learning_rate: The learning rate, unless `networks.rate` is set.
        max_grad_norm: The global norm to clip the gradient to. None does not clip.
        target_kl: If given, the first minibatch whose `approx_kl` exceeds 1.5 times this changes nothing, and nor do
            the minibatches after it.
        adaptive_kl: If given, `networks.rate` is adjusted after the epochs so as to bring the mean `approx_kl` toward
            this. `networks.rate` must then be set, to the first learning rate as a float32 scalar array.

    Returns:
        `(networks, metrics)`. The metrics are `learning_rate`, and the means of `grad_norm` and of the `PpoLoss` fields
        other than `total`.
    """
    learning_rate = learning_rate if networks.rate is None else networks.rate

    def step(carry: tuple[Trained[Model], jax.Array], minibatch: Tree) -> tuple[Any, Metrics]:
        def total(model: Model) -> tuple[jax.Array, PpoLoss]:
            terms = loss(model, minibatch)
            return terms.total, terms

        networks, stopped = carry
        stepped, grad_norm, terms = descend(networks, total, learning_rate, max_grad_norm)
        if target_kl is not None:
            stopped |= terms.approx_kl > 1.5 * target_kl
            stepped = jax.tree.map(lambda old, new: jnp.where(stopped, old, new), networks, stepped)
        metrics = {name: value for name, value in vars(terms).items() if name != "total"}
        return (stepped, stopped), metrics | {"grad_norm": grad_norm}

    (networks, _), metrics = minibatch_epochs(step, (networks, jnp.asarray(False)), rows, key, n_epochs, batch_size)
    if adaptive_kl is not None:
        networks = adapted(networks, metrics["approx_kl"], adaptive_kl)
    elif networks.damping is not None:
        wanted = _WARM_KL if target_kl is None else target_kl / 2
        networks = dataclasses.replace(networks, damping=networks.damping.after(metrics["approx_kl"], wanted))
    return networks, metrics | {"learning_rate": jnp.asarray(learning_rate)}


def advantage_weights(exponents: jax.Array, max_weight: Scalar) -> jax.Array:
    """Computes the capped exponential weights of advantage-weighted regression (arXiv:1910.00177), without overflow.

        weights = min(exp(exponents), max_weight)

    Args:
        exponents: The advantages divided by a temperature, of any shape `[...]`.
        max_weight: The largest weight.

    Returns:
        The weights, `[...]`.
    """
    return jnp.exp(jnp.minimum(exponents, jnp.log(max_weight)))


def clone_weighted(
    actor: Trained[Actor],
    obs: Tree,
    action: Tree,
    weights: jax.Array,
    priority: jax.Array | None,
    learning_rate: Scalar,
) -> tuple[Trained[Actor], Metrics]:
    """Takes one gradient step of weighted behavior cloning, the actor update of AWR and IQL.

        actor_loss = -mean(priority * weights * actor(obs).log_prob(action))

    Args:
        actor: The actor and its optimizer state.
        obs: Encoded observations, with the leading axes `[..., batch]`.
        action: The actions to imitate, with the same leading axes.
        weights: The weight of each action, `[..., batch]`, such as from `advantage_weights`.
        priority: The importance weights of prioritized replay, `[batch]`, as in `Batch.weights`. None weights all by 1.
        learning_rate: The learning rate.

    Returns:
        `(actor, metrics)`. The metrics are `actor_loss`, `entropy` and `mean_weight`.
    """
    corrected = weights if priority is None else weights * jnp.broadcast_to(priority, weights.shape)

    def loss(model: Actor) -> tuple[jax.Array, Metrics]:
        distribution = model(obs)
        value = -(corrected * distribution.log_prob(action)).mean()
        return value, {"actor_loss": value, "entropy": distribution.entropy().mean()}

    actor, _, metrics = descend(actor, loss, learning_rate)
    return actor, metrics | {"mean_weight": weights.mean()}

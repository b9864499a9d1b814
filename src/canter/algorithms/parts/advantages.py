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
    """A rollout with its advantages and value targets. `log_prob` and `value` are those from before the update."""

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
        """By `compute_gae`, from the values of `steps.obs` and `steps.next_obs`. Arrays are `[time, env, ...]`."""
        gae = compute_gae(steps.reward, values, next_values, steps.terminated, steps.truncated, gamma=gamma, lam=lam)
        return cls(steps.obs, steps.action, log_probs, values, *gae)

    @property
    def explained_variance(self) -> jax.Array:
        """`1 - var(target - value) / var(target)`."""
        return 1 - jnp.var(self.advantage) / (jnp.var(self.target) + 1e-8)

    @property
    def metrics(self) -> Metrics:
        return {"mean_value": self.value.mean(), "explained_variance": self.explained_variance}


def estimate_advantages(critic: Critic, steps: Steps, gamma: Scalar, lam: Scalar) -> Samples:
    """GAE(`lam`) samples `[time * env, ...]` of a rollout `[time, env, ...]` whose `extras` are log-probabilities."""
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
    """With `normalize`, `(advantages - mean) / std` over the entries in `mask`. A lone one, which would be 0, stays."""
    return normalize_advantages(advantages, mask=mask) if normalize and advantages.size > 1 else advantages


def fit_baseline(
    critic: Trained[Critic], samples: Samples, key: jax.Array, n_epochs: int, batch_size: int, learning_rate: Scalar
) -> tuple[Trained[Critic], Metrics]:
    """Epochs of minibatch steps on `mean((critic(obs) - target) ** 2)`, over `samples`, `[n, ...]`."""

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
    """Epochs of steps on `loss(model, minibatch)`, where a minibatch is `batch_size` of `rows`, `[n, ...]`.

    With a `target_kl`, they stop at the first minibatch whose KL estimate exceeds 1.5 times it.
    With an `adaptive_kl`, `networks` come from `with_adaptive_rate`, and their own rate replaces `learning_rate`.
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
    """`min(exp(exponents), max_weight)`, of any shape, with no overflow."""
    return jnp.exp(jnp.minimum(exponents, jnp.log(max_weight)))


def clone_weighted(
    actor: Trained[Actor],
    obs: Tree,
    action: Tree,
    weights: jax.Array,
    priority: jax.Array | None,
    learning_rate: Scalar,
) -> tuple[Trained[Actor], Metrics]:
    """One step on `-mean(priority * weights * log_prob(action))`.

    `weights` is `[..., batch]`, as the leading axes of `obs` and `action` are. `priority` is `Batch.weights`.
    """
    corrected = weights if priority is None else weights * jnp.broadcast_to(priority, weights.shape)

    def loss(model: Actor) -> tuple[jax.Array, Metrics]:
        distribution = model(obs)
        value = -(corrected * distribution.log_prob(action)).mean()
        return value, {"actor_loss": value, "entropy": distribution.entropy().mean()}

    actor, _, metrics = descend(actor, loss, learning_rate)
    return actor, metrics | {"mean_weight": weights.mean()}

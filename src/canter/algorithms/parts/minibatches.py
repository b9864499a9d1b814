"""Epochs of shuffled minibatches."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from canter.algorithms.base import Metrics
from canter.networks.batch_axis import split_along, unsplit
from canter.steps import Tree

State = TypeVar("State")


def permutations(key: jax.Array, count: int, n: int) -> jax.Array:
    """`count` random orders of `range(n)`, by the swap-or-not shuffle (arXiv:1208.1176).

    Each round pairs every x with `pivot - x`, and a hash of the pair decides whether the two swap. Being elementwise,
    it is much faster on a CPU than the sort inside `jax.random.permutation`.
    """

    def swap_or_not(x: jax.Array, drawn: jax.Array) -> tuple[jax.Array, None]:
        pivot, salt = drawn
        partner = jnp.where(pivot >= x, pivot - x, pivot + n - x)
        mixed = jnp.maximum(x, partner) ^ salt
        for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's finalizer.
            mixed = (mixed ^ (mixed >> shift)) * jnp.uint32(multiplier)
        return jnp.where(mixed >> 31 == 1, partner, x), None

    # Each round doubles the places that an entry can have reached; the rest are margin.
    bits = jax.random.bits(key, (n.bit_length() + 24, 2, count, 1), jnp.uint32)
    drawn = jnp.stack([bits[:, 0] % n, bits[:, 1]], axis=1)
    start = jnp.broadcast_to(jnp.arange(n, dtype=jnp.uint32), (count, n))
    return jax.lax.scan(swap_or_not, start, drawn)[0].astype(jnp.int32)


def swap_leading_axes(tree: Tree) -> Tree:
    """Swaps the first two axes of every array in a pytree, such as time and env.

    Args:
        tree: A pytree of arrays `[a, b, ...]`.

    Returns:
        The same pytree with arrays `[b, a, ...]`.
    """
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)


def merge_leading_axes(tree: Tree) -> Tree:
    """Merges the first two axes of every array in a pytree, as when a rollout is flattened into samples.

    Args:
        tree: A pytree of arrays `[a, b, ...]`.

    Returns:
        The same pytree with arrays `[a * b, ...]`.
    """
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def minibatch_epochs(
    step: Callable[[State, Any], tuple[State, Metrics]],
    state: State,
    samples: Tree,
    key: jax.Array,
    n_epochs: int,
    batch_size: int,
) -> tuple[State, Metrics]:
    """Runs a training step on shuffled minibatches for several epochs, as one `lax.scan`.

    Args:
        step: A function from `(state, minibatch)` to `(state, metrics)`, where the metrics are a dict of scalars.
        state: The first state, such as a `Trained` model.
        samples: A pytree of arrays `[n, ...]`, which is shuffled anew in each epoch.
        key: A JAX random key.
        n_epochs: The number of passes over the samples.
        batch_size: The largest size of a minibatch. An epoch has `ceil(n / batch_size)` minibatches of equal size, and
            skips the few samples that are left over.

    Returns:
        `(state, metrics)`: the last state, and the mean of each metric over all minibatches.
    """
    n_samples = len(jax.tree.leaves(samples)[0])
    n_batches = -(-n_samples // batch_size)
    size = n_samples // n_batches
    samples, orders = unsplit((samples, permutations(key, n_epochs, n_samples)))
    batches = orders[:, : n_batches * size].reshape(-1, size)

    names: list[str] = []

    def take_step(state: State, rows: jax.Array) -> tuple[State, jax.Array]:
        minibatch = jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), samples)
        state, metrics = step(state, split_along(minibatch, 0))
        names[:] = metrics
        return state, jnp.array(list(metrics.values()), jnp.float32)

    state, metrics = jax.lax.scan(take_step, state, batches)
    return state, dict(zip(names, metrics.mean(axis=0), strict=True))

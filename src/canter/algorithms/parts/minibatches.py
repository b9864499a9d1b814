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
    it is some twenty times as fast on a CPU as the sort inside `jax.random.permutation`.
    """

    def swap_or_not(x: jax.Array, drawn: jax.Array) -> tuple[jax.Array, None]:
        pivot, salt = drawn
        partner = jnp.where(pivot >= x, pivot - x, pivot + n - x)
        mixed = jnp.maximum(x, partner) ^ salt
        for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's finaliser.
            mixed = (mixed ^ (mixed >> shift)) * jnp.uint32(multiplier)
        return jnp.where(mixed >> 31 == 1, partner, x), None

    # Each round doubles the places that an entry can have reached; the rest are margin.
    bits = jax.random.bits(key, (n.bit_length() + 24, 2, count, 1), jnp.uint32)
    drawn = jnp.stack([bits[:, 0] % n, bits[:, 1]], axis=1)
    start = jnp.broadcast_to(jnp.arange(n, dtype=jnp.uint32), (count, n))
    return jax.lax.scan(swap_or_not, start, drawn)[0].astype(jnp.int32)


def swap_leading_axes(tree: Tree) -> Tree:
    """Each array `[a, b, ...]` as `[b, a, ...]`."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)


def merge_leading_axes(tree: Tree) -> Tree:
    """Each array `[a, b, ...]` as `[a * b, ...]`."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def minibatch_epochs(
    step: Callable[[State, Any], tuple[State, Metrics]],
    state: State,
    samples: Tree,
    key: jax.Array,
    n_epochs: int,
    batch_size: int,
) -> tuple[State, Metrics]:
    """Epochs of `step(state, minibatch) -> (state, metrics)` over shuffled `samples`, `[n, ...]`; and mean metrics.

    If `batch_size` does not divide the samples, minibatches shrink to the largest equal size, and the few samples left
    over sit that epoch out.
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

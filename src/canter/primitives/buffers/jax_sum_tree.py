"""A sum tree as pure JAX functions.

It is wide, since each level costs a gather and a million leaves then take five levels instead of twenty. A parent is
always summed afresh from its children, so float32 error cannot build up.
"""

from typing import TypeAlias

import jax
import jax.numpy as jnp

FANOUT = 16
SumTree: TypeAlias = tuple[jax.Array, ...]
"""Levels of shape `[nodes, FANOUT]`, from the leaves up to the one row under the root."""


def empty_tree(n_leaves: int) -> SumTree:
    rows = -(-n_leaves // FANOUT)
    level = jnp.zeros((rows, FANOUT), jnp.float32)
    return (level,) if rows == 1 else (level, *empty_tree(rows))


def total_mass(tree: SumTree) -> jax.Array:
    return tree[-1].sum()


def set_masses(tree: SumTree, leaves: jax.Array, masses: jax.Array) -> SumTree:
    """Of several masses given for one leaf, one is kept. A leaf of -1 is skipped, as its parents are -1 too."""
    levels = []
    for level in tree:
        rows = leaves // FANOUT
        level = level.at[rows, leaves % FANOUT].set(masses, mode="drop", wrap_negative_indices=False)
        levels.append(level)
        leaves, masses = rows, level[rows].sum(axis=-1)
    return tuple(levels)


def find_leaves(tree: SumTree, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The leaf in which each cumulative mass of `targets` falls, and its own mass, which is never 0."""
    nodes = jnp.zeros(targets.shape, jnp.int32)
    children = jnp.arange(FANOUT, dtype=jnp.int32)[None]
    for level in reversed(tree):
        masses = level[nodes]
        starts = jnp.where((children > children.T)[None], masses[:, :, None], 0).sum(axis=1)
        child = jnp.where((starts <= targets[:, None]) & (masses > 0), children, 0).max(axis=-1)
        targets = targets - jnp.where(children == child[:, None], starts, 0).sum(axis=-1)
        nodes = nodes * FANOUT + child
    # Reading the tree a second time would not be ordered before the next write to it, and XLA would copy it whole.
    return nodes, jnp.where(children == child[:, None], masses, 0).sum(axis=-1)

"""From an observation of any space to one vector of features."""

import math

import jax
import jax.numpy as jnp
from gymnasium import spaces
from gymnasium.spaces import Space

from canter.spaces import leaves
from canter.steps import Tree, choice_sizes


def feature_size(space: Space) -> int:
    return sum(sum(choice_sizes(leaf)) if _is_one_hot(leaf) else math.prod(leaf.shape) for (leaf,) in leaves(space))


def features(space: Space, obs: Tree) -> jax.Array:
    """`[..., feature_size(space)]`: choices one-hot, bytes scaled to [0, 1], and real numbers as they are."""
    return jnp.concatenate([_leaf_features(leaf, value) for leaf, value in leaves(space, obs)], axis=-1)


def _is_one_hot(leaf: Space) -> bool:
    return isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)


def _leaf_features(leaf: Space, value: jax.Array) -> jax.Array:
    shape = leaf.shape or ()
    flat = value.reshape((*value.shape[: value.ndim - len(shape)], math.prod(shape)))
    if _is_one_hot(leaf):
        parts = [jax.nn.one_hot(flat[..., i], n, dtype=jnp.float32) for i, n in enumerate(choice_sizes(leaf))]
        return jnp.concatenate(parts, axis=-1)
    if isinstance(leaf, spaces.Box) and flat.dtype == jnp.uint8:
        return flat.astype(jnp.float32) / max(int(leaf.high.max()), 1)
    return flat.astype(jnp.float32)

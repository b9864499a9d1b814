"""Naming a value that is not finite, before anything has learned from it."""

import jax

from canter.arrays import Array, namespace
from canter.errors import NonFiniteError
from canter.steps import Tree

# In the order in which one leads to the next, so that the first found is the cause.
KINDS = ("observation", "action", "reward", "observation")


def not_finite(tree: Tree, like: Array) -> Array:
    """For each entry of the leading axes, which are those of `like`, whether `tree` holds NaN or infinity there."""
    xp = namespace(like)
    found = xp.zeros(like.shape, bool)
    for leaf in jax.tree.leaves(tree):
        if leaf.dtype.kind == "f":
            found = found | ~xp.isfinite(leaf).all(axis=tuple(range(like.ndim, leaf.ndim)))
    return found


def fault(kind: str, env: int, step: int) -> NonFiniteError:
    source = "The policy's action for" if kind == "action" else f"The {kind} from"
    return NonFiniteError(f"{source} env {env} was NaN or infinite at step {step:,}. Nothing was learned from it.")

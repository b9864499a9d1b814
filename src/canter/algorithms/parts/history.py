"""What a policy carries of its episode: the latest steps, and the return-to-go."""

from typing import Literal

import jax
import jax.numpy as jnp

from canter.arrays import Scalar, where_leading
from canter.steps import Tree


def shift_in(history: Tree, newest: Tree, first: jax.Array) -> Tree:
    """`history`, `[env, time, ...]`, with its oldest step dropped and `newest`, `[env, ...]`, put last.

    Where an episode starts, which `first`, `[env]`, says, every step becomes `newest`.
    """

    def shifted(old: jax.Array, new: jax.Array) -> jax.Array:
        moved = jnp.concatenate([old[:, 1:], new[:, None]], axis=1)
        return where_leading(first, new[:, None], moved)

    return jax.tree.map(shifted, history, newest)


def return_to_go(
    previous: jax.Array, first: jax.Array, reward: jax.Array, target: Scalar | Literal["auto"], best: jax.Array
) -> jax.Array:
    """The return left to earn, `[env]`: `previous - reward`; or where `first`, `target`, which for "auto" is `best`."""
    return jnp.where(first, best if isinstance(target, str) else target, previous - reward)

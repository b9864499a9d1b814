"""State that a policy carries through an episode: its latest steps, and the return-to-go."""

from typing import Literal

import jax
import jax.numpy as jnp

from canter.arrays import Scalar, where_leading
from canter.steps import Tree


def shift_in(history: Tree, newest: Tree, first: jax.Array) -> Tree:
    """Appends the newest step to a fixed-length history, and drops the oldest.

    Args:
        history: A pytree of arrays `[env, time, ...]`, with the oldest step first.
        newest: The same pytree for the new step, `[env, ...]`.
        first: Whether each env is at the first step of an episode, `[env]`. There, `newest` fills the whole history.

    Returns:
        The new history, `[env, time, ...]`.
    """

    def shifted(old: jax.Array, new: jax.Array) -> jax.Array:
        moved = jnp.concatenate([old[:, 1:], new[:, None]], axis=1)
        return where_leading(first, new[:, None], moved)

    return jax.tree.map(shifted, history, newest)


def return_to_go(
    previous: jax.Array, first: jax.Array, reward: jax.Array, target: Scalar | Literal["auto"], best: jax.Array
) -> jax.Array:
    """Updates the return that a return-conditioned policy, such as a Decision Transformer, is asked to earn.

        return_to_go[t] = target if first[t] else return_to_go[t-1] - reward[t-1]

    Args:
        previous: The return-to-go of the previous step, `[env]`.
        first: Whether each env is at the first step of an episode, `[env]`.
        reward: The reward of the previous step, `[env]`, as in `Seen.reward`.
        target: The return to ask for at the start of an episode, or "auto" for `best`.
        best: The best episode return in the dataset, a scalar.

    Returns:
        The return-to-go of this step, `[env]`.
    """
    return jnp.where(first, best if isinstance(target, str) else target, previous - reward)

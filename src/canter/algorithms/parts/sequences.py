"""Cutting a rollout into the sequences that a recurrent network is trained on."""

import jax
import numpy as np

from canter.algorithms.parts.minibatches import merge_leading_axes
from canter.steps import Tree


def cut_sequences(steps: Tree, memories: Tree, length: int) -> tuple[Tree, Tree]:
    """`steps` as `[sequence, length, ...]`, and of `memories` those at each start. Both come as `[time, env, ...]`.

    If `length` does not divide the rollout's, the sequences overlap a little.
    """
    n_steps = len(jax.tree.leaves(steps)[0])
    starts = np.linspace(0, n_steps - length, -(-n_steps // length)).round().astype(int)
    times = starts[:, None] + np.arange(length)
    cut = jax.tree.map(lambda x: x[times].swapaxes(1, 2), steps), jax.tree.map(lambda x: x[starts], memories)
    return merge_leading_axes(cut)

"""A wide sum tree: float32 `masses` as leaves, under float64 `sums`.

Level k of `sums` begins at `starts[k]`, from the leaves' parents up to the root. Every level but the root's is padded
to whole groups of `FANOUT`. A parent is always summed afresh from its children, so error cannot build up.
Unsigned indices spare Numba its test for negative ones.
"""

import functools

import numpy as np

from canter.kernels.cpu.compiling import kernel
from canter.kernels.cpu.memory import CACHE_LINE, prefetch

FANOUT = 16


@functools.partial(kernel, inline="always")
def _group_sum(level: np.ndarray, first: int) -> float:
    total = 0.0
    for child in range(FANOUT):
        total += level[np.uint64(first + child)]
    return total


@functools.partial(kernel, inline="always")
def _descend(level: np.ndarray, first: int, target: float, starts: np.ndarray) -> tuple[int, float]:
    """The last child with mass that begins at or before `target`, and how far into it the target lies."""
    # Counting the children that begin by the target takes no branch, which would be mispredicted.
    chosen, start = -1, 0.0
    for child in range(FANOUT):
        starts[child] = start
        chosen += start <= target
        start += level[np.uint64(first + child)]
    while chosen > 0 and level[first + chosen] == 0:
        chosen -= 1
    return chosen, target - starts[chosen]


@kernel
def set_masses(masses: np.ndarray, sums: np.ndarray, starts: np.ndarray, leaves: np.ndarray, new: np.ndarray) -> None:
    """Give `leaves` the `new` masses, both `[n]`. Of several given for one leaf, the last is kept."""
    for i in range(len(leaves)):
        masses[leaves[i]] = new[i]
    nodes = leaves // FANOUT
    for level in range(len(starts)):
        previous = -1
        for i in range(len(nodes)):
            node = nodes[i]
            if node != previous and level == 0:
                sums[node] = _group_sum(masses, node * FANOUT)
            elif node != previous:
                sums[starts[level] + node] = _group_sum(sums, starts[level - 1] + node * FANOUT)
            previous, nodes[i] = node, node // FANOUT


@kernel
def find_leaves(masses: np.ndarray, sums: np.ndarray, starts: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """The leaf at each of the `[n]` fractions of the total mass. Rounding never selects a leaf without mass."""
    targets = fractions * sums[starts[-1]]
    nodes, scratch = np.zeros(len(targets), np.int64), np.empty(FANOUT)
    # Level by level, so that each node's children load while the other targets descend.
    for level in range(len(starts) - 2, -1, -1):
        for i in range(len(nodes)):
            child, targets[i] = _descend(sums, starts[level] + nodes[i] * FANOUT, targets[i], scratch)
            nodes[i] = nodes[i] * FANOUT + child
            if level == 0:
                prefetch(masses, nodes[i] * FANOUT * masses.itemsize)
                prefetch(masses, nodes[i] * FANOUT * masses.itemsize + CACHE_LINE - 1)
    for i in range(len(nodes)):
        nodes[i] = nodes[i] * FANOUT + _descend(masses, nodes[i] * FANOUT, targets[i], scratch)[0]
    return nodes

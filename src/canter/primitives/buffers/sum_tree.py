"""Sum trees for prioritized replay: Numba kernels on NumPy, and array code that stays on the device on PyTorch.

Leaves are float32 and sums float64. A parent is always summed afresh from its children, so error cannot build up.
"""

import itertools
import sys

import numpy as np

from canter.arrays import Array
from canter.primitives.buffers.fields import Backend

BYTES_PER_LEAF = 4.6


def _level_sizes(n_leaves: int, fanout: int) -> list[int]:
    """From the leaves, padded to whole groups, up to the root."""
    groups = -(-n_leaves // fanout)
    return [groups * fanout, *([1] if groups == 1 else _level_sizes(groups, fanout))]


class NumpySumTree:
    """`masses` holds the leaves, for reading. The methods trust their indices."""

    def __init__(self, n_leaves: int) -> None:
        from canter.kernels.cpu.sum_tree import FANOUT, find_leaves, set_masses

        self._find_leaves, self._set_masses = find_leaves, set_masses
        n_masses, *sizes = _level_sizes(n_leaves, FANOUT)
        self.masses, self._sums = np.zeros(n_masses, np.float32), np.zeros(sum(sizes))
        self._starts = np.array([0, *itertools.accumulate(sizes[:-1])], np.int64)

    @property
    def total(self) -> Array:
        return self._sums[-1]

    def set(self, leaves: Array, masses: Array) -> None:
        """Give the int64 `leaves` the float32 `masses`, both `[n]`. Of several given for one leaf, one is kept."""
        self._set_masses(self.masses, self._sums, self._starts, leaves, masses)

    def find(self, fractions: Array) -> Array:
        """The leaf at each float64 fraction of the total, `[n]`. Rounding never selects a leaf without mass."""
        return self._find_leaves(self.masses, self._sums, self._starts, fractions)


class TorchSumTree:
    """The same interface. It is wider, since each level costs launches: three levels hold two million leaves."""

    _FANOUT = 128

    def __init__(self, backend: Backend, n_leaves: int) -> None:
        n_masses, *sizes = _level_sizes(n_leaves, self._FANOUT)
        self.masses = backend.zeros((n_masses,), np.float32)
        self._levels = [self.masses, *(backend.zeros((size,), np.float64) for size in sizes)]
        self._children = backend.arange(0, self._FANOUT)

    @property
    def total(self) -> Array:
        return self._levels[-1][0]

    def set(self, leaves: Array, masses: Array) -> None:
        self.masses[leaves] = masses
        nodes = leaves
        for below, level in itertools.pairwise(self._levels):
            groups, nodes = below.view(-1, self._FANOUT), nodes // self._FANOUT
            if len(nodes) < len(groups):
                level[nodes] = groups[nodes].sum(dim=1, dtype=level.dtype)
            else:
                level[: len(groups)] = groups.sum(dim=1, dtype=level.dtype)

    def find(self, fractions: Array) -> Array:
        torch = sys.modules["torch"]
        targets, nodes = fractions[:, None] * self.total, torch.zeros_like(fractions, dtype=torch.int64)
        for level in reversed(self._levels[:-1]):
            masses = level.view(-1, self._FANOUT)[nodes]
            starts = torch.nn.functional.pad(masses[:, :-1].cumsum(dim=1, dtype=torch.float64), (1, 0))
            child = (((starts <= targets) & (masses > 0)) * self._children).amax(dim=1)
            targets, nodes = targets - starts.gather(1, child[:, None]), nodes * self._FANOUT + child
        return nodes


def sum_tree_for(backend: Backend, n_leaves: int) -> NumpySumTree | TorchSumTree:
    return TorchSumTree(backend, n_leaves) if backend.is_torch else NumpySumTree(n_leaves)

"""The quick way into a NumPy buffer for one small step, which costs less to copy than NumPy takes to be called."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.primitives.buffers.fields import Leaf

WHOLE = slice(None)


class Staging:
    """One `row` seen through memoryviews. Assigning to one checks the dtype and the shape, and copies, in one C call.

    `leaves` are obs, next_obs, action, two float32 `reals` and two bool `flags`. A step is copied to `rows` only once
    it is whole.
    """

    def __init__(self, rows: np.ndarray, leaves: Sequence[Leaf]) -> None:
        self._arguments, self.width = (rows, leaves), rows.shape[1]
        self.rows, self.row = rows.data.cast("B"), memoryview(bytearray(self.width))
        views: list[Any] = []
        for leaf in leaves[:3]:
            start = sum(view.nbytes for view in views)
            views.append(self.row[start : start + leaf.n_bytes].cast(leaf.dtype.char))  # type: ignore[arg-type]
        self.obs, self.next_obs, self.action = views
        self.reals, self.flags = self.row[-10:-2].cast("f"), self.row[-2:].cast("?")
        self.action_is_vector = bool(leaves[2].shape)

    @staticmethod
    def suits(obs: Leaf, action: Leaf) -> bool:
        """A memoryview is assigned along one axis only, and knows no half precision."""
        kinds_fit = all(leaf.dtype.char in "fdbBhHiIlLqQ" for leaf in (obs, action))
        return kinds_fit and len(obs.shape) == 1 and len(action.shape) <= 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Staging, self._arguments

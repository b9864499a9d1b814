"""A sound policy from earlier in the run, kept in memory in case training diverges."""

import contextlib
import math
from pathlib import Path

import numpy as np

from canter.errors import CheckpointError
from canter.runs.tensor_file import Tensors
from canter.training.checkpoint.file import CHECKPOINT_FILE, Header

# Weights pass through huge finite values on their way to NaN, so being finite does not make them sound.
_GROWTH_KEPT, _GROWTH_BLOWN_UP = 10.0, 100.0


class EarlierPolicy:
    def __init__(self) -> None:
        self._kept: tuple[Header, Tensors] | None = None
        self._size, self._score = math.inf, -math.inf

    def offer(self, header: Header, tensors: Tensors) -> None:
        """Keep a copy, unless its return has fallen or its weights have leapt."""
        returns = [episode[0] for episode in header.recent_episodes]
        size, score = _size_of(tensors), sum(returns) / len(returns) if returns else -math.inf
        if score >= self._score and size <= _GROWTH_KEPT * self._size:
            self._kept = header, {name: np.array(tensor) for name, tensor in tensors.items()}
            self._size, self._score = size, score

    def is_dwarfed_by(self, tensors: Tensors) -> bool:
        return _size_of(tensors) > _GROWTH_BLOWN_UP * self._size

    def write(self, path: Path) -> bool:
        """Returns whether `path` holds a policy. One there stays if this is the wreck that it was written before."""
        with contextlib.suppress(CheckpointError):
            if _GROWTH_KEPT * _size_of(CHECKPOINT_FILE.read(path)[1]) < self._size:
                return True
        if self._kept:
            CHECKPOINT_FILE.write(path, *self._kept)
        return self._kept is not None


def _size_of(tensors: Tensors) -> float:
    """The largest entry of the networks' weight matrices, or 1."""
    weights = (x for name, x in tensors.items() if name.startswith("agent.") and "optimizer" not in name)
    return max([1.0, *(float(np.abs(x).max()) for x in weights if x.ndim > 1 and x.size and x.dtype.kind == "f")])

"""Handing arrays between a PyTorch simulator and JAX."""

import contextlib
import warnings
from collections import deque
from typing import Any

import jax
import numpy as np
import torch

from canter.errors import InvalidHyperparameter
from canter.steps import Tree
from canter.training.simulator_device import same_in_jax


class Bridge:
    """Through DLPack, where each side's stream waits for the other's and the host for neither.

    Give it only tensors that nothing will change. If the two devices differ, it copies through the host.
    """

    def __init__(self, theirs: torch.device, ours: Any) -> None:
        if not isinstance(ours, jax.Device):
            raise InvalidHyperparameter(f"A simulator trains on one device, but several were given. Use '{theirs}'.")
        self._theirs, self._ours = theirs, ours
        # On a CPU, a client of Canter's own cannot take DLPack's capsules, but it can take NumPy's view of them.
        self._is_direct = same_in_jax(str(theirs)) == ours
        if not (self._is_direct or theirs.type == "cpu" == ours.platform):
            message = f"The simulator is on {theirs} and the learner on {ours}, so every step is copied between them."
            warnings.warn(message, stacklevel=1)
        # Each side reuses memory as soon as it is freed, knowing nothing of reads that wait in the other's stream.
        # After one more crossing each way, its own stream has waited for those.
        self._in_use: deque[Tree] = deque(maxlen=4)

    def to_jax(self, tensors: Tree) -> Tree:
        if not self._is_direct:
            return jax.device_put(jax.tree.map(lambda x: np.from_dlpack(x.cpu()), tensors), self._ours)
        self._in_use.append(tensors)
        with self._current():
            return jax.tree.map(lambda x: jax.dlpack.from_dlpack(x, self._ours), tensors)

    def to_torch(self, arrays: Tree) -> Tree:
        """Views, which must not be written to."""
        if self._ours.platform != "cpu" and not self._is_direct:
            return jax.tree.map(lambda x: torch.from_numpy(np.array(x)), arrays)
        self._in_use.append(arrays)
        with self._current():
            return jax.tree.map(torch.from_dlpack, arrays)

    def _current(self) -> contextlib.AbstractContextManager[Any]:
        """PyTorch exports only from its current device."""
        return torch.cuda.device(self._theirs) if self._theirs.type == "cuda" else contextlib.nullcontext()

"""The arrays of a `state_dict`, which `torch.load` must take: by default it refuses NumPy's."""

import sys
from collections.abc import Mapping
from typing import Any, SupportsIndex

import numpy as np

_TORCH_PROTOCOL = 2


class SavedArray(np.ndarray):
    """A NumPy array that `torch.save` writes as a tensor. `pickle` writes it as a plain array."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        array, torch = np.asarray(self), sys.modules.get("torch")
        if torch is None or protocol != _TORCH_PROTOCOL:
            return array.__reduce_ex__(protocol)
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).__reduce_ex__(protocol)


def savable(x: Any) -> Any:
    """A NumPy array as a `SavedArray` on the same memory; anything else as it is."""
    return x.view(SavedArray) if isinstance(x, np.ndarray) else x


def savable_state(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: savable(x) for name, x in state.items()}

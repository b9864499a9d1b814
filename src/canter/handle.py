"""Where buffers live, and the seeded random stream that samples from them."""

import json
import platform
import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.errors import InvalidHyperparameter
from canter.saved_arrays import savable


class RlHandle:
    """A backend, a device and a seeded random stream, for buffers and for sampling actions.

    Pass it to a buffer as `handle`, and to a distribution as `rng`. Estimators and losses need no handle: they run
    wherever their arrays are.

    Args:
        device: "cpu", "cuda" or "cuda:N". A `torch.device` works too.
        seed: The seed of the random stream, from 0 to 2**64 - 1.
        backend: "numpy" or "torch". None is NumPy on the CPU, and PyTorch on CUDA.

    Attributes:
        device: The device, as a string.
        backend: "numpy" or "torch".
        rng: The backend's own generator, a `numpy.random.Generator` or a `torch.Generator`.
        device_name: The name of the processor or of the GPU.
        sm_version: The GPU's compute capability, such as 90 for 9.0, or None on a CPU.
    """

    def __init__(self, device: Any = "cpu", seed: int = 0, backend: str | None = None) -> None:
        self.device = str(device)
        if not re.fullmatch(r"cpu|cuda(:\d+)?", self.device):
            raise InvalidHyperparameter(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}.")
        if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= int(seed) < 2**64:
            raise InvalidHyperparameter(f"seed must be a whole number in [0, 2**64), got {seed!r}.")
        on_cpu = self.device == "cpu"
        self.backend = backend or ("numpy" if on_cpu else "torch")
        if self.backend not in (("numpy", "torch") if on_cpu else ("torch",)):
            raise InvalidHyperparameter(f"backend must be 'torch', or 'numpy' on the CPU; got {backend!r} on {device}.")
        self.device_name = platform.processor() or platform.machine()
        self.sm_version: int | None = None
        self.rng: Any = np.random.default_rng(seed) if self.backend == "numpy" else self._open_torch(int(seed))

    def _open_torch(self, seed: int) -> Any:
        try:
            import torch
        except ImportError:
            raise InvalidHyperparameter('The torch backend needs PyTorch: pip install ".[torch]"') from None
        if self.device != "cpu":
            found = torch.cuda.device_count()
            if (torch.device(self.device).index or 0) >= found:
                raise InvalidHyperparameter(f"device is {self.device!r}, but PyTorch finds {found} CUDA devices.")
            properties = torch.cuda.get_device_properties(self.device)
            self.device_name = properties.name
            self.sm_version = 10 * properties.major + properties.minor
        return torch.Generator(self.device).manual_seed(seed)

    def state_dict(self) -> dict[str, Any]:
        """Returns the position of the random stream, as a dict with one uint8 array."""
        if self.backend == "torch":
            return {self._state_key: self.rng.get_state()}
        text = json.dumps(self.rng.bit_generator.state).encode()
        return {self._state_key: savable(np.array(list(text), np.uint8))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores the position of the random stream.

        Args:
            state: The `state_dict()` of a handle. One from another backend, or from another type of device, is ignored,
                because its generator has a different stream.
        """
        if self._state_key not in state:
            return
        try:
            saved = state[self._state_key].tolist()
            if self.backend == "torch":
                self.rng.set_state(sys.modules["torch"].ByteTensor(saved))
            else:
                self.rng.bit_generator.state = json.loads(bytes(saved))
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidHyperparameter(f"state[{self._state_key!r}] is no random state: {error}") from None

    @property
    def _state_key(self) -> str:
        return f"rng_{self.backend}_{self.device.partition(':')[0]}"

    def __repr__(self) -> str:
        return f"RlHandle(device={self.device!r}, backend={self.backend!r})"

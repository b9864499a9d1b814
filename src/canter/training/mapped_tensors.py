"""Tensors that stay in their file until they are used. safetensors itself can only copy one out whole."""

import json
import mmap
from collections.abc import Collection
from pathlib import Path

import numpy as np

from canter.errors import CheckpointError

_DTYPES = {"U8": np.uint8, "I64": np.int64, "F32": np.float32, "F64": np.float64}


class MappedTensors:
    """The named tensors of a valid safetensors file. They can still be read once it has been replaced or removed."""

    def __init__(self, path: Path, names: Collection[str]) -> None:
        with path.open("rb") as file:
            self._path, self._mapping = path, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data = np.frombuffer(self._mapping, np.uint8)[file.tell() :]
        self._tensors = {
            name: data[slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
            for name, entry in entries.items()
            if name in names
        }

    def read(self) -> dict[str, np.ndarray]:
        """Read-only views of the file."""
        if self._mapping.size() < len(self._mapping):  # Touching a page past its end would kill the process.
            raise CheckpointError(f"{self._path} is damaged: it was cut short after it was opened.")
        return self._tensors

"""The checkpoint file: named tensors and a JSON header in one safetensors file. Reading one runs no code."""

import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import jax
import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from canter.config.paths import user_path
from canter.errors import CheckpointError
from canter.runs.folder import CHECKPOINT, replacing
from canter.steps import Tree
from canter.training.checkpoint.names import stored_names
from canter.training.mapped_tensors import MappedTensors

FORMAT_VERSION = 1
HOST_REPLAY = "host_replay."
"""Tensors under this prefix have their own checksum, so that the rest can be used without reading them."""
Tensors: TypeAlias = dict[str, np.ndarray]


class Header(msgspec.Struct, kw_only=True):
    """`env_id` is set only for an env that its id alone makes again. `score` is an evaluated mean return.

    `iterations` counts those in an env, and `updates` those on a dataset. `online` is the kind of the last.
    `split_seed` chose the dataset's held-out episodes, if `seed` did not.
    `on_cluster` says that the Ray actors were at an address, which is not stored: no file chooses where to connect.
    """

    canter_version: str
    algorithm: str
    own_algorithm: bool
    config: dict[str, Any]
    env_name: str
    env_id: str | None
    loop: str
    observation_space: dict[str, Any]
    action_space: dict[str, Any]
    seed: int
    iterations: int
    target_timesteps: int
    budget: int | None
    seconds: float
    episodes: int
    recent_episodes: list[tuple[float, int]]
    score: float | None = None
    mask_in_info: bool = False
    host_replay: bool = False
    frame_stack: int = 1
    team: dict[str, Any] | None = None
    updates: int = 0
    online: bool = True
    dataset: str | None = None
    spaces_from_dataset: bool = False
    split_seed: int | None = None
    n_workers: int = 0
    on_cluster: bool = False


def write_checkpoint(path: Path, header: Header, tensors: Tensors) -> None:
    # safetensors stores an array's memory as it lies, and would scramble a transposed one.
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    text = json.dumps(msgspec.to_builtins(header))
    replay = {name: tensor for name, tensor in tensors.items() if name.startswith(HOST_REPLAY)}
    rest = {name: tensor for name, tensor in tensors.items() if name not in replay}
    metadata = {"canter_format": str(FORMAT_VERSION), "header": text, "crc32": _checksum(text, rest)}
    if replay:
        metadata["host_replay_crc32"] = _checksum(text, replay)
    with replacing(path) as scratch:
        try:
            save_file(tensors, scratch, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error


def checkpoint_path(path: str | Path) -> Path:
    """The file itself, or a run folder's."""
    path = user_path(path)
    file = path / CHECKPOINT if path.is_dir() else path
    if not file.is_file():
        raise CheckpointError(f"There is no checkpoint at {file}.")
    return file


def read_checkpoint(path: Path) -> tuple[Header, Tensors]:
    header, tensors, read_replay = open_checkpoint(path)
    return header, (tensors | read_replay() if read_replay else tensors)


def open_checkpoint(path: Path) -> tuple[Header, Tensors, Callable[[], Tensors] | None]:
    """A host replay is left in the file. If there is one, the last result checks it and gives views of it."""
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            if "canter_llm_format" in metadata:
                raise CheckpointError(
                    f"{path} is of a language model. To go on, run `canter dpo` or `canter grpo` again with --resume; "
                    "to use it, load the folder `model` beside it with transformers."
                )
            if "canter_format" not in metadata:
                raise CheckpointError(f"{path} is a safetensors file, but not a Canter checkpoint.")
            if (version := int(metadata["canter_format"])) > FORMAT_VERSION:
                raise CheckpointError(
                    f"{path} has format version {version}, but this Canter reads up to {FORMAT_VERSION}. Upgrade it."
                )
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names if not name.startswith(HOST_REPLAY)}
        text = metadata["header"]
        _checked(path, text, tensors, metadata["crc32"])
        header = msgspec.json.decode(text, type=Header)
        if len(tensors) == len(names):
            return header, tensors, None
        replay, crc = MappedTensors(path, {*names} - {*tensors}), metadata["host_replay_crc32"]
        return header, tensors, lambda: _checked(path, text, replay.read(), crc)
    except (SafetensorError, OSError, ValueError, KeyError, TypeError, msgspec.DecodeError) as error:
        raise CheckpointError(f"{path} is damaged, cut short, or not a Canter checkpoint: {error}") from error


def saved_iterations(path: Path) -> int:
    """A checkpoint's iterations and updates, from its header alone; 0 if there is none that can be read."""
    try:
        with safe_open(path, framework="numpy") as file:
            header = json.loads(file.metadata()["header"])
            return int(header["iterations"] + header.get("updates", 0))
    except (SafetensorError, OSError, ValueError, KeyError, TypeError):
        return 0


def to_tensors(tree: Tree, prefix: str) -> Tensors:
    """Each leaf under its path, such as `agent.q.model.network.mlp.layers.0.weight`."""
    return {
        name: np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        for name, leaf in zip(stored_names(tree, prefix), jax.tree.leaves(tree), strict=True)
    }


def from_tensors(shapes: Tree, tensors: Tensors, prefix: str, device: Any) -> Tree:
    """The inverse of `to_tensors`, for a tree of the expected shapes."""

    def load(name: str, expected: Any) -> jax.Array:
        stored = jax.eval_shape(jax.random.key_data, expected) if is_key(expected) else expected
        tensor = tensors.get(name)
        if tensor is None or (tensor.shape, tensor.dtype) != (stored.shape, stored.dtype):
            found = "nothing" if tensor is None else f"{tensor.dtype}{list(tensor.shape)}"
            raise CheckpointError(
                f"The checkpoint does not fit: {name} must be {stored.dtype}{list(stored.shape)}, but it holds {found}."
            )
        array = jax.device_put(tensor, device, may_alias=False)
        return jax.random.wrap_key_data(array, dtype=expected.dtype) if is_key(expected) else array

    leaves, structure = jax.tree.flatten(shapes)
    return jax.tree.unflatten(structure, map(load, stored_names(shapes, prefix), leaves))


def is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _checked(path: Path, header: str, tensors: Tensors, crc: str) -> Tensors:
    if _checksum(header, tensors) != crc:
        raise CheckpointError(f"{path} is damaged: its contents do not match its checksum.")
    return tensors


def _checksum(header: str, tensors: Tensors) -> str:
    crc = zlib.crc32(header.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name}{tensor.dtype}{tensor.shape}".encode(), crc)
        crc = zlib.crc32(tensor.reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"

"""Writing a file whole or not at all."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from canter.errors import CheckpointError

SCRATCH = ".canter-partial-"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path that replaces `path` once it is whole and on disk. A failure leaves `path` as it was."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=SCRATCH, dir=path.parent) as folder:
            scratch = Path(folder, path.name)
            scratch.touch()
            usual_mode = scratch.stat().st_mode  # safetensors would leave its file readable by the owner alone.
            yield scratch
            scratch.chmod(usual_mode)
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
    except OSError as error:
        raise CheckpointError(f"Cannot write {path}: {error}. Any earlier file there is unchanged.") from error


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot write to the run folder {folder}: {error}") from error


def check_unused(path: Path, overwrite: bool) -> None:
    """Raise if a result cannot be written at `path`. Call it before the work of making the result."""
    if path.is_dir():
        raise CheckpointError(f"{path} is a folder; give a file's path.")
    if path.exists() and not overwrite:
        raise CheckpointError(
            f"{path} already exists. Choose another name, or ask to overwrite it (--overwrite, or overwrite=True)."
        )

"""A run's folder: its config, metrics, TensorBoard events, curve and checkpoints."""

import contextlib
import json
import math
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from canter.config.files import read_config
from canter.errors import CheckpointError, InvalidHyperparameter
from canter.runs.tensorboard import EventFile

CHECKPOINT, BEST, CONFIG = "checkpoint.safetensors", "best.safetensors", "config.json"
RUN, METRICS, CURVE = "run.json", "metrics.jsonl", "curve.png"
FOLDER_VERSION = 1
SCRATCH = ".canter-partial-"
_OWN_FILES = (CHECKPOINT, BEST, CONFIG, RUN, METRICS, CURVE, "events.out.tfevents.*")


def unused_folder(*words: object) -> Path:
    """A new path under `runs/`, named after the words and the time."""
    stem = re.sub(r"[^\w.-]+", "_", "-".join([*map(str, words), time.strftime("%Y%m%d-%H%M%S")]))
    path, attempt = Path("runs", stem), 1
    while path.exists():
        attempt += 1
        path = Path("runs", f"{stem}-{attempt}")
    return path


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


def check_unused(path: Path, overwrite: bool) -> None:
    """For a result that is to be written at `path`, before the work of making it."""
    if path.is_dir():
        raise CheckpointError(f"{path} is a folder; give a file's path.")
    if path.exists() and not overwrite:
        raise CheckpointError(
            f"{path} already exists. Choose another name, or ask to overwrite it (--overwrite, or overwrite=True)."
        )


class Facts(msgspec.Struct, kw_only=True):
    """What `run.json` says of a run. A language model's has a `model`, and no `env` or `loop`."""

    version: int
    algorithm: str
    seed: int
    env: str | None = None
    dataset: str | None = None
    data_fingerprint: str | None = None
    model: str | None = None
    loop: str | None = None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._events: Any = None

    def claim(self, overwrite: bool) -> None:
        """Make the folder a new run's. Overwriting removes only the files that a run writes."""
        with self._locked():
            found = [file for pattern in _OWN_FILES for file in self.path.glob(pattern)]
            if found and not overwrite:
                choice = "Resume that run, choose" if found[0].name == CHECKPOINT else "Choose"
                raise CheckpointError(
                    f"{self.path} already holds {found[0].name}. {choice} another folder, or ask to "
                    "overwrite it (--overwrite, or overwrite=True)."
                )
            for file in found:
                file.unlink()

    def describe(self, run: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        """The config has a file to itself, so that it can be given to `--config` as it is."""
        for name, content in ((RUN, {"version": FOLDER_VERSION, **run}), (CONFIG, config)):
            with replacing(self.path / name) as scratch:
                scratch.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")

    def read_description(self) -> tuple[Facts, dict[str, Any]]:
        """What `describe` wrote."""
        try:
            stored = read_config(self.path / RUN)
            if (version := msgspec.convert(stored.get("version", 0), int)) > FOLDER_VERSION:
                raise CheckpointError(
                    f"{self.path} has version {version}, but this Canter reads up to {FOLDER_VERSION}. Upgrade it."
                )
            return msgspec.convert(stored, Facts), read_config(self.path / CONFIG)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"{self.path} is not a Canter run folder, by its {RUN}: {error}") from error
        except InvalidHyperparameter as error:
            raise CheckpointError(str(error)) from error

    @contextlib.contextmanager
    def recording(self, from_step: int) -> Iterator[None]:
        """Hold the folder for one writer. Rows past `from_step`, which a kill has left unsaved, are dropped."""
        with self._locked():
            for left_by_a_kill in self.path.glob(f"{SCRATCH}*"):
                shutil.rmtree(left_by_a_kill, ignore_errors=True)
            rows = [row for row in self.read_metrics() if row["step"] <= from_step]
            with replacing(self.path / METRICS) as scratch:
                scratch.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
            with self._writing():
                self._events = EventFile(self.path, from_step)
            with contextlib.closing(self._events):
                yield

    def log(self, row: Mapping[str, float]) -> None:
        """JSON has no NaN, so a metric that has no value yet is left out."""
        row = {name: value for name, value in row.items() if math.isfinite(value)}
        with self._writing(), (self.path / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
            self._events.write(row)

    def read_metrics(self) -> list[dict[str, float]]:
        """Every whole row. A crash may have cut the last one short."""
        path, rows = self.path / METRICS, []
        try:
            lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error}") from error
        for number, line in enumerate(lines, start=1):
            try:
                if line.strip():
                    row = msgspec.convert(json.loads(line), dict[str, int | float], strict=False)
                    rows.append({**row, "step": int(row["step"])})
            except (ValueError, KeyError, OverflowError, RecursionError, msgspec.ValidationError) as error:
                if line.endswith(b"\n"):
                    raise CheckpointError(f"Line {number} of {path} is not a row of metrics: {error!r}") from error
        return rows

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        lock = FileLock(self.path / ".lock", timeout=0)
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise CheckpointError(f"Another run is writing to {self.path} right now.") from None
        try:
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"Cannot write to the run folder {self.path}: {error}") from error

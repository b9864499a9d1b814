"""Where a run's rows of metrics go: `metrics.jsonl` and TensorBoard."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

from canter.runs.folder import METRICS, RunFolder
from canter.runs.writing import replacing, writing_to

_SECONDS_BETWEEN_FLUSHES = 5.0


@runtime_checkable
class Sink(Protocol):
    """The interface of an experiment tracker: an object that receives a run's config and its rows of metrics.

    Pass one in a trainer's `trackers`. Each `train` call calls `start` once, `write` for each row, and then `close`,
    all on one background thread. An exception in a sink is printed as a warning, and does not stop training.
    """

    def start(self, facts: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        """Called at the start of each `train` call.

        Args:
            facts: What `run.json` says of the run, such as its `algorithm`, `env` and `seed`. It also has the `step`
                that the call starts from, the run's `name`, its sweep's name as `group` (or None), and an `id` that
                stays the same when the run is resumed.
            config: The run's hyperparameters, as in `config.json`.
        """

    def write(self, row: Mapping[str, float]) -> None:
        """Called with each row of metrics.

        Args:
            row: The metrics by name. It always has `step`, and leaves out any metric that is NaN or infinite.
        """

    def close(self, error: BaseException | None) -> None:
        """Called at the end of each `train` call.

        Args:
            error: The exception that ended the call, such as `KeyboardInterrupt`, or None if it ended normally.
        """


class JsonLines:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._path = folder, folder.path / METRICS

    def start(self, facts: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        """Rows past the checkpoint, which a kill has left, are dropped."""
        found = self._folder.read_metrics()
        rows = [row for row in found if row["step"] <= facts["step"]]
        with writing_to(self._folder.path):
            if found and len(rows) == len(found) and self._path.read_bytes().endswith(b"\n"):
                return
        with replacing(self._path) as scratch:
            scratch.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")

    def write(self, row: Mapping[str, float]) -> None:
        with writing_to(self._folder.path), self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def close(self, error: BaseException | None) -> None:
        """It keeps no file open."""


class TensorBoard:
    """A sink that writes TensorBoard's event file.

    One event for each row, written in place: SummaryWriter's event for each number costs twenty times as much.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder.path

    def start(self, facts: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        with _pytorch_hidden():
            from tensorboardX.event_file_writer import EventsWriter
            from tensorboardX.proto.event_pb2 import Event, SessionLog

        self._event, self._flushed_at = Event, time.monotonic()
        with writing_to(self._folder):
            self._writer = EventsWriter(str(self._folder / "events"), f".{time.time_ns()}")
            # This has TensorBoard drop what an earlier file holds past the step that a run resumes from.
            self._writer.write_event(Event(step=facts["step"] + 1, session_log=SessionLog(status=SessionLog.START)))

    def write(self, row: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in row.items() if name != "step"]
        event = self._event(wall_time=time.time(), step=int(row["step"]), summary={"value": values})
        with writing_to(self._folder):
            self._writer.write_event(event)
            if time.monotonic() - self._flushed_at > _SECONDS_BETWEEN_FLUSHES:
                self._writer.flush()
                self._flushed_at = time.monotonic()

    def close(self, error: BaseException | None) -> None:
        with writing_to(self._folder):
            self._writer.close()


@contextlib.contextmanager
def _pytorch_hidden() -> Iterator[None]:
    """tensorboardX imports PyTorch if it can, only for a type annotation, and that takes two seconds."""
    hides = "torch" not in sys.modules
    if hides:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hides:
            del sys.modules["torch"]

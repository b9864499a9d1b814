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
    """A place for a run's metrics. Each `train` call starts it, writes its rows to it, and closes it.

    One that is given in `trackers` is called on a background thread, and what it raises is only reported.
    """

    def start(self, facts: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        """`facts` are those of `run.json`, and the `step` that the call starts from.

        A tracker also gets a `name`, a sweep's `group`, and an `id` that is the same whenever the run goes on.
        """

    def write(self, row: Mapping[str, float]) -> None:
        """`row` has a `step`, and only finite numbers."""

    def close(self, error: BaseException | None) -> None:
        """`error` is what ended the call early."""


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
    """One event for each row, written in place: SummaryWriter's event for each number costs twenty times as much."""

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

"""Rows of metrics as TensorBoard events."""

import contextlib
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

_SECONDS_BETWEEN_FLUSHES = 5.0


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


class EventFile:
    """One event for each row, written in place: SummaryWriter's event for each number costs twenty times as much."""

    def __init__(self, folder: Path, from_step: int) -> None:
        with _pytorch_hidden():
            from tensorboardX.event_file_writer import EventsWriter
            from tensorboardX.proto.event_pb2 import Event, SessionLog

        self._event = Event
        self._writer = EventsWriter(str(folder.resolve() / "events"), f".{time.time_ns()}")
        # This has TensorBoard drop what an earlier file holds past the step that a run resumes from.
        self._writer.write_event(Event(step=from_step + 1, session_log=SessionLog(status=SessionLog.START)))
        self._flushed_at = time.monotonic()

    def write(self, row: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in row.items() if name != "step"]
        self._writer.write_event(self._event(wall_time=time.time(), step=int(row["step"]), summary={"value": values}))
        if time.monotonic() - self._flushed_at > _SECONDS_BETWEEN_FLUSHES:
            self._writer.flush()
            self._flushed_at = time.monotonic()

    def close(self) -> None:
        self._writer.close()

"""Running each part in a process of its own, which a crash, a hang or a lack of memory ends alone.

This process imports neither JAX nor PyTorch, so it holds nothing on the card.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu.parts import Part
from benchmarks.gpu.report import Report
from benchmarks.harness import ROOT

_MOST_SHARES = 3  # So that a part that hangs cannot use up a long deadline.
_SECONDS_TO_END = 3
_START = (
    "import json, sys; from benchmarks.gpu.rows import Rows, main; main(sys.argv[1], Rows(*json.loads(sys.argv[2])))"
)


class Settings(NamedTuple):
    """`deadline` is by `time.monotonic`."""

    deadline: float
    tiny: bool = False
    pattern: str = ""

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic() - _SECONDS_TO_END


def find_machine(settings: Settings) -> dict[str, Any]:
    """The card, the driver and the versions. Exits if no part could run."""
    with tempfile.TemporaryDirectory() as scratch:
        log, seconds = Path(scratch, "log.txt"), min(settings.seconds_left, 90)
        *events, last = _events_of("benchmarks.gpu.machine:describe", seconds, settings, log, Path(scratch))
        if last["ended"]["status"] != "done":
            raise SystemExit(f"{log.read_text(errors='replace')[-3000:]}Nothing can run: {last['ended']['note']}")
    return events[0]["machine"]


def run_parts(parts: Sequence[Part], settings: Settings, report: Report) -> None:
    """Time that one part leaves over is shared among those after it. Where time is short, the last go without."""
    report.expect(parts)
    with tempfile.TemporaryDirectory() as scratch:
        for index, part in enumerate(parts):
            if (left := settings.seconds_left) <= 0:
                return
            shares = left / sum(later.seconds for later in parts[index:])
            limit = min(left, part.seconds * min(max(shares, 1), _MOST_SHARES))
            report.begin(part, limit)
            with contextlib.closing(_events_of(part.function, limit, settings, report.log, Path(scratch))) as events:
                for event in events:
                    report.take(part.name, event)


def _events_of(function: str, seconds: float, settings: Settings, log: Path, scratch: Path) -> Iterator[dict[str, Any]]:
    """What the part says, as it says it. The last event always tells how it ended."""
    events, ends_at = scratch / "events.jsonl", time.monotonic() + seconds
    events.write_text("")
    arguments = json.dumps([str(events), time.time() + seconds, settings.tiny, settings.pattern])
    options = {"cwd": ROOT, "env": _environment(settings.tiny, scratch), "stdin": subprocess.DEVNULL}
    with log.open("a") as output, events.open() as told:
        command = [sys.executable, "-c", _START, function, arguments]
        child = subprocess.Popen(command, stdout=output, stderr=output, process_group=0, **options)
        try:
            pending = ""
            while True:
                code, is_late = child.poll(), time.monotonic() >= ends_at
                *lines, pending = (pending + told.read()).split("\n")
                for event in map(json.loads, lines):
                    yield event
                    if "ended" in event:
                        _wait(child, 1)  # A library can hang as it exits, too.
                        return
                if code is not None or is_late:
                    break
                time.sleep(0.05)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)  # With any workers that it started.
            _wait(child, _SECONDS_TO_END - 1)
    if code is None:
        yield {"ended": {"status": "timed out", "note": f"ended at its limit of {seconds:.0f} s"}}
    else:
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        hint = ", as when memory runs out" if code == -signal.SIGKILL else ""
        yield {"ended": {"status": "crashed", "note": f"its process ended: {cause}{hint}"}}


def _wait(child: subprocess.Popen, seconds: float) -> None:
    """A process that is stuck in the driver does not end even when killed."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(seconds)


def _environment(tiny: bool, scratch: Path) -> dict[str, str]:
    """This checkout's Canter, and a compile cache that starts empty."""
    path = os.pathsep.join([str(ROOT / "src"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    own = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "CANTER_CACHE_DIR": str(scratch / "compile-cache")}
    return os.environ | own | ({"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""} if tiny else {})

"""From the scores of seeds to a record in the package. It needs no array framework."""

import functools
import hashlib
import json
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from filelock import FileLock

from canter.runs import status
from canter.runs.status import TaskRecord, central_interval, interquartile_mean, resample
from canter.runs.writing import replacing

PACKAGE = Path(__file__).parents[1]
Result = dict[str, Any]
"""A seed's `score` and `steps`; and once it is kept, its `seconds` and `commit`."""


def kept_result(path: Path, run: Callable[[], Result], waits: bool = True) -> Result | None:
    """Runs a seed only if no process has. Unless it `waits`, it gives None while another is at it."""
    try:
        lock = FileLock(path.with_suffix(".lock")).acquire(blocking=waits)
    except TimeoutError:
        return None
    with lock:
        if not path.exists():
            made_at, start = commit(), time.monotonic()
            result = run() | {"seconds": time.monotonic() - start, "commit": made_at}
            with replacing(path) as scratch:
                scratch.write_text(json.dumps(result), encoding="utf-8")
    return json.loads(path.read_bytes())


def fingerprint(*facts: object) -> str:
    """A kept seed counts only for the same facts and the same code."""
    return hashlib.sha256(repr(facts).encode() + _source()).hexdigest()[:12]


@functools.cache
def _source() -> bytes:
    """Read once, since an edit during a run does not change the code that this process has loaded."""
    return b"".join(file.read_bytes() for file in sorted(PACKAGE.rglob("*.py")))


def summarise(results: Sequence[Mapping[str, Any]], **facts: Any) -> TaskRecord:
    """`facts` are the fields that the results do not give."""
    scores = [result["score"] for result in results]
    resampled = interquartile_mean(resample(scores, np.random.default_rng(0)))
    return TaskRecord(
        scores=scores,
        iqm=float(interquartile_mean(scores)),
        interval=central_interval(resampled),
        steps=results[0]["steps"],
        seconds=round(sum(result["seconds"] for result in results), 1),
        commits=sorted({result["commit"] for result in results}),
        **facts,
    )


def write_record(name: str, record: Sequence[TaskRecord]) -> None:
    with replacing(status.RECORDS / f"{name}.json") as scratch:
        scratch.write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")


def versions(packages: Iterable[str]) -> dict[str, str]:
    return {package: version(package) for package in ("canter", *packages)}


def commit() -> str:
    """Marked with a plus if the package's code or presets differ from it."""

    def git(*words: str) -> str:
        return subprocess.run(["git", *words], cwd=PACKAGE, capture_output=True, text=True, check=True).stdout.strip()

    try:
        changed = git("status", "--porcelain", "--", ".", ":!runs/records")
        return git("rev-parse", "--short=12", "HEAD") + ("+" if changed else "")
    except (OSError, subprocess.CalledProcessError):
        return "unknown"

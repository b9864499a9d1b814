"""From the scores of seeds to a record in the package. It needs no array framework."""

import functools
import hashlib
import json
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
"""A seed's `score` and `steps`; and once it is kept, its `seconds`."""


def kept_result(path: Path, run: Callable[[], Result], waits: bool = True) -> Result | None:
    """Runs a seed only if no process has. Unless it `waits`, it gives None while another is at it."""
    try:
        lock = FileLock(path.with_suffix(".lock")).acquire(blocking=waits)
    except TimeoutError:
        return None
    with lock:
        if not path.exists():
            start = time.monotonic()
            result = run() | {"seconds": time.monotonic() - start}
            with replacing(path) as scratch:
                scratch.write_text(json.dumps(result), encoding="utf-8")
    return json.loads(path.read_bytes())


def digest(*facts: object) -> str:
    """A kept seed counts only for the same facts."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


@functools.cache
def source_code() -> str:
    """Its digest. Read once, since an edit during a run does not change the code that this process has loaded."""
    return digest(*(file.read_bytes() for file in sorted(PACKAGE.rglob("*.py"))))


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
        **facts,
    )


def write_record(name: str, record: Sequence[TaskRecord]) -> None:
    with replacing(status.RECORDS / f"{name}.json") as scratch:
        scratch.write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")


def versions(packages: Iterable[str]) -> dict[str, str]:
    return {package: version(package) for package in ("canter", *packages)}

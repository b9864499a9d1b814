"""A part's own process. It tells of each row in a line of JSON, in a file that the supervisor follows."""

import faulthandler
import importlib.util
import json
import math
import pkgutil
import re
import statistics
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Values = dict[str, Any]
"""By column: a number, a text, or a list of repeated measurements."""


class Skipped(Exception):
    """Says what a row or a part needs and has not got."""


def need(*modules: str) -> None:
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        raise Skipped(f"it needs {' and '.join(missing)}, which this Python has not got")


@dataclass(frozen=True)
class Rows:
    """`ends_at` is by `time.time`, which every process shares."""

    events: str
    ends_at: float
    tiny: bool
    pattern: str

    @property
    def device(self) -> str:
        return "cpu" if self.tiny else "cuda"

    def wants(self, label: str) -> bool:
        return bool(re.search(self.pattern, label, re.IGNORECASE))

    def measure(self, rows: Mapping[str, Callable[[], Values]]) -> None:
        """Runs each in turn, whatever became of the one before, while there is time for one as long as the others."""
        labels, taken = list(filter(self.wants, rows)), []
        if not labels:
            raise Skipped(f"--rows matches none of: {'; '.join(rows)}")
        self.send(planned=labels)
        for label in labels:
            started = time.time()
            if taken and started + statistics.median(taken) > self.ends_at:
                return
            self.send(started=label)
            try:
                outcome = {"status": "passed", "values": rows[label]()}
            except Exception as error:
                outcome = _outcome_of(error)
            taken.append(time.time() - started)
            self.add(label, seconds=round(taken[-1], 1), **outcome)

    def add(self, label: str, status: str, values: Values | None = None, **others: Any) -> None:
        """It replaces any row that has the same label."""
        plain = {name: _plain(value) for name, value in (values or {}).items()}
        self.send(row={"label": label, "status": status, "values": plain, **others})

    def send(self, **event: Any) -> None:
        with Path(self.events).open("a") as file:
            file.write(json.dumps(event) + "\n")


def _plain(value: Any) -> Any:
    """JSON has neither NumPy's numbers nor NaN."""
    if isinstance(value, list | tuple):
        return [float(x) for x in value]
    if isinstance(value, str | int):
        return value
    return float(value) if math.isfinite(value) else str(value)


def _outcome_of(error: Exception) -> dict[str, str]:
    if isinstance(error, Skipped):
        return {"status": "skipped", "note": str(error)}
    traceback.print_exception(error)
    return {"status": "failed", "note": f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]}


def main(function: str, rows: Rows) -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(rows.ends_at - time.time() - 1, 1))  # The log then shows where it hung.
    warnings.filterwarnings("ignore", message=".* is experimental")
    try:
        pkgutil.resolve_name(function)(rows)
    except Exception as error:
        rows.send(ended=_outcome_of(error))
    else:
        rows.send(ended={"status": "done"})

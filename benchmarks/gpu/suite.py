"""The GPU tests, with a row for each file and for each failure."""

import collections
import time
from typing import Any

from benchmarks.gpu.rows import Rows, need

_LEARNING = "tests/algorithms/test_conformance.py"
_ROW_SECONDS = 10


class Reporter:
    """A pytest plugin. The test in progress has an unfinished row, so that a hang or a crash is named."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._told_at, self._untold = rows, time.monotonic(), ""
        self._counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        self._skipped_for: dict[str, str] = {}
        self._outcome = ""

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._rows.add(report.nodeid, report.outcome, note=_reason(report))

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if self._rows.wants(item.nodeid)]

    def pytest_collection_finish(self, session: Any) -> None:
        self._rows.send(planned=list(dict.fromkeys(_file_of(item.nodeid) for item in session.items)))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if self._untold != _file_of(nodeid) or time.monotonic() - self._told_at > _ROW_SECONDS:
            self._tell()
        self._rows.send(started=nodeid)
        self._outcome = "passed"

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self._rows.add(report.nodeid, "failed", note=_reason(report))
            print(report.longreprtext)  # Now, since the part may be ended before pytest's summary.
        elif report.skipped:
            self._skipped_for[_file_of(report.nodeid)] = _reason(report)
        if not report.passed and self._outcome != "failed":
            self._outcome = report.outcome

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._untold = _file_of(nodeid)
        self._counts[self._untold][self._outcome] += 1
        if self._outcome != "failed":
            self._rows.send(dropped=nodeid)

    def pytest_sessionfinish(self) -> None:
        self._tell()

    def _tell(self) -> None:
        file, self._untold, self._told_at = self._untold, "", time.monotonic()
        if not file:
            return
        counts = {outcome: self._counts[file][outcome] for outcome in ("failed", "passed", "skipped")}
        status = next(outcome for outcome, count in counts.items() if count)
        note = {"note": self._skipped_for[file]} if status == "skipped" else {}
        self._rows.add(file, status, {outcome.capitalize(): count for outcome, count in counts.items()}, **note)


def _file_of(nodeid: str) -> str:
    return nodeid.partition("::")[0]


def _reason(report: Any) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    return " ".join((crash.message if crash else report.longreprtext.splitlines()[-1]).split())[:400]


def run_pytest(rows: Rows, *words: str) -> None:
    need("pytest")
    import pytest

    options = ["-m", "gpu", "-v", "--tb=short", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    code = pytest.main([*options, *words], plugins=[Reporter(rows)])
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
        raise RuntimeError(f"pytest ended with {code!r}; the log says why")


def tests(rows: Rows) -> None:
    run_pytest(rows, f"--ignore={_LEARNING}", "tests/training/test_on_a_gpu.py" if rows.tiny else "tests")


def learning(rows: Rows) -> None:
    run_pytest(rows, _LEARNING)

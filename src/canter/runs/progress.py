"""Progress on stderr: a bar in a terminal or notebook, and plain lines elsewhere."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

Report: TypeAlias = Callable[[int, Mapping[str, float]], None]
"""Takes the steps done so far, and the latest metrics."""

_SECONDS_BETWEEN_LINES = 5.0


@contextlib.contextmanager
def show_progress(title: str, total: int, wanted: bool | None) -> Iterator[Report]:
    """With `wanted=None`, progress is shown only where a bar can be."""
    if wanted is False:
        yield lambda done, metrics: None
        return
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        yield _line_printer(title, total) if wanted else lambda done, metrics: None
        return
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=None),
        progress.TextColumn("{task.completed:,}/{task.total:,}"),
        progress.TextColumn("{task.fields[status]}"),
        progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=console, refresh_per_second=5, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total, status="compiling")
        yield lambda done, metrics: bar.update(task, completed=done, status=_status(metrics))


def _line_printer(title: str, total: int) -> Report:
    last_printed = -math.inf

    def report(done: int, metrics: Mapping[str, float]) -> None:
        nonlocal last_printed
        if done >= total or time.monotonic() - last_printed >= _SECONDS_BETWEEN_LINES:
            last_printed = time.monotonic()
            print(f"{title}  {done:,}/{total:,}  {_status(metrics)}", file=sys.stderr, flush=True)

    return report


def _status(metrics: Mapping[str, float]) -> str:
    forms = {"mean_reward": "return {:.1f}", "steps_per_second": "{:,.0f} steps/s"}
    return "  ".join(form.format(metrics[name]) for name, form in forms.items() if math.isfinite(metrics[name]))

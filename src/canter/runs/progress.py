"""Progress on stderr: a bar in a terminal or notebook, and plain lines elsewhere."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

Report: TypeAlias = Callable[[int, Mapping[str, float]], None]
"""Takes the steps done so far, and the latest metrics."""

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_REDRAWS = 5.0, 0.2
_BAR_WIDTH = 20


def say(text: str, end: str = "\n") -> None:
    """Print to stderr, unless nobody is reading: a closed pipe or terminal is no reason to stop training."""
    with contextlib.suppress(OSError, ValueError):
        print(text, end=end, file=sys.stderr, flush=True)


@contextlib.contextmanager
def show_progress(title: str, total: int, wanted: bool | None) -> Iterator[Report]:
    """Show the progress of a `train` call.

    With `wanted=None`, progress is shown only where a bar can be.
    """
    if wanted is False:
        yield lambda done, metrics: None
        return
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    if console.is_jupyter:
        with _rewritten_line(title, total) as report:
            yield report
        return
    if not (console.file.isatty() and console.is_interactive):  # To rich, FORCE_COLOR makes any file a terminal.
        yield _line_printer(title, total) if wanted else lambda done, metrics: None
        return
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=None),
        progress.TextColumn("{task.completed:,}/{task.total:,}"),
        progress.TextColumn("{task.fields[status]}"),
        progress.TimeRemainingColumn(compact=True, elapsed_when_finished=True),
    )
    bar = progress.Progress(*columns, console=console, refresh_per_second=5, redirect_stdout=False)
    task = bar.add_task(title, total=total, status="compiling")
    bar.start()
    try:
        yield lambda done, metrics: bar.update(task, completed=done, status=_status(metrics))
    finally:
        with contextlib.suppress(OSError):  # The terminal may have closed.
            bar.stop()


def slow_work_printer(wanted: bool | None) -> Callable[[Callable[[], str]], None]:
    """For work that is usually quick: it makes and prints a line every few seconds, wherever progress is shown."""
    due = time.monotonic() + _SECONDS_BETWEEN_LINES

    def report(line: Callable[[], str]) -> None:
        nonlocal due
        if wanted is not False and time.monotonic() >= due:
            from rich.console import Console

            due, console = time.monotonic() + _SECONDS_BETWEEN_LINES, Console(stderr=True)
            if wanted or console.is_jupyter or console.file.isatty():
                say(line())

    return report


@contextlib.contextmanager
def _rewritten_line(title: str, total: int) -> Iterator[Report]:
    """In a notebook rich's bar needs ipywidgets, and a carriage return needs nothing."""
    last_printed, width = -math.inf, 0

    def report(done: int, metrics: Mapping[str, float]) -> None:
        nonlocal last_printed, width
        if done >= total or time.monotonic() - last_printed >= _SECONDS_BETWEEN_REDRAWS:
            bar = ("━" * (_BAR_WIDTH * done // max(total, 1))).ljust(_BAR_WIDTH, "·")
            line = f"{title}  {bar}  {done:,}/{total:,}  {_status(metrics)}".ljust(width)
            last_printed, width = time.monotonic(), len(line)
            say(f"\r{line}", end="")

    report(0, {})
    try:
        yield report
    finally:
        say("")


def _line_printer(title: str, total: int) -> Report:
    last_printed = -math.inf

    def report(done: int, metrics: Mapping[str, float]) -> None:
        nonlocal last_printed
        if done >= total or time.monotonic() - last_printed >= _SECONDS_BETWEEN_LINES:
            last_printed = time.monotonic()
            say(f"{title}  {done:,}/{total:,}  {_status(metrics)}")

    return report


def _status(metrics: Mapping[str, float]) -> str:
    known = {name: value for name, value in metrics.items() if math.isfinite(value)}
    forms = {"mean_reward": "return {:.2f}", "loss": "loss {:.4g}", "critic_loss": "critic loss {:.4g}"}
    teams = [f"{name.partition('/')[2]} {x:.2f}" for name, x in known.items() if name.startswith("team_return/")]
    if "score_vs_pool" in known:  # In self-play, returns show no progress.
        forms = {"rating": "rating {:.0f}"}
    parts = teams or [form.format(known[name]) for name, form in forms.items() if name in known][:1]
    if "success_rate" in known:
        parts.append(f"success {known['success_rate']:.0%}")
    if speed := known.get("steps_per_second"):
        parts.append(f"{speed:,.{0 if speed >= 10 else 2}f} steps/s")
    return "  ".join(parts)

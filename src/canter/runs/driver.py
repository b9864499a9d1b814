"""One `train` call of any trainer: slices of training, with rows, callbacks, saves and signals between them."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from canter.runs import signals
from canter.runs.curve import EVALUATED_RETURN
from canter.runs.member import Member
from canter.runs.progress import Report, show_progress

ROWS_PER_CALL = 100
ROW_SECONDS = 10.0
SLICE_SECONDS = 0.2
_REMEMBERING_SHARE = 0.002


def _keeps_best(metric: str) -> bool:
    return metric == "best_step" or bool(EVALUATED_RETURN.fullmatch(metric))


class Pace:
    """How many iterations the next slice should hold, and how many there have been in a second."""

    def __init__(self) -> None:
        self.iterations, self.per_second = 1, math.nan
        self._totals: tuple[int, float] | None = None

    def note(self, done: int, seconds: float) -> None:
        seconds = max(seconds, 1e-6)
        # It grows by at most four times a slice, since the iterations of a warm-up are far quicker than the rest.
        self.iterations = max(1, min(4 * self.iterations, int(done * SLICE_SECONDS / seconds)))
        if self._totals is None:  # The first slice may include compiling, so it stands only until there is another.
            self._totals, self.per_second = (0, 0.0), done / seconds
        else:
            self._totals = self._totals[0] + done, self._totals[1] + seconds
            self.per_second = self._totals[0] / self._totals[1]


@dataclass(kw_only=True)
class Driver:
    """Trains `members`, which are at the same step, for `n_iterations` of `stride` steps.

    `advance(n)` trains all of them for up to n iterations; where slices end changes nothing that is learned. An
    exception in one member's rows, callbacks or saves ends that member alone, and is left in its `error`.
    `title` replaces a lone member's own in the progress bar.

    Processes that train together must stop together: `interrupted` says whether to, and `together` runs a piece of work
    and raises its error in all of them.
    """

    members: Sequence[Member]
    advance: Callable[[int], None]
    n_iterations: int
    checkpoint_seconds: float
    progress: bool | None
    title: str = ""
    stride: int = 1
    iterations_per_row: int | None = None
    interrupted: Callable[[], object] = signals.received
    together: Callable[[Callable[[], None]], None] = lambda work: work()

    def drive(self) -> None:
        self._alive = list(self.members)
        self._began_at = self._ticked_at = time.monotonic()
        lead, count = self.members[0], len(self.members)
        title = (self.title or lead.title) if count == 1 else f"{count:,} runs of {lead.title}"
        with signals.held(), show_progress(title, self.n_iterations * self.stride, self.progress) as report:
            try:
                self._each(lambda member: self.together(member.open))
                self._each(lambda member: member.start_callbacks())
                self._run_slices(report)
                self._tick()
                self._each(lambda member: self.together(member.checkpoint))  # First, since the rest can fail.
                self._stop_if_interrupted()
                self._each(Member.close_well)
                signals.raise_if_received()
            except BaseException as error:
                self._end(self._alive, error)
                raise
            self._end(self._alive, None)

    def _run_slices(self, report: Report) -> None:
        pace, done, last = Pace(), 0, self.n_iterations
        per_row, start = self.iterations_per_row or max(1, last // ROWS_PER_CALL), self.members[0].step
        saved_at = remember_at = time.monotonic()
        has_progress_saved = start > 0
        row_at = math.inf  # Its clock starts once the first slice has compiled.
        while done < last and any(not member.stopped for member in self._alive):
            self._stop_if_interrupted()
            self._finish([member for member in self._alive if member.stopped])
            step, next_row = start + done * self.stride, min((done // per_row + 1) * per_row, last)
            periods = {period for member in self._alive for period in member.periods if period}
            stops = {(step // period + 1) * period for period in periods} | {x.next_stop(step) for x in self._alive}
            due = [-((start - stop) // self.stride) for stop in stops if stop]
            started = time.monotonic()
            self.advance(min(done + pace.iterations, next_row, *due) - done)
            now, before = self._tick(), done
            done = max((x.step - start) // self.stride for x in self.members)
            if done == before:
                self._each(lambda member: None)  # It ends those in which `advance` has left an error.
                continue
            pace.note(done - before, now - started)

            row_is_due, speed = done == next_row or now - row_at >= ROW_SECONDS, pace.per_second * self.stride
            row_at = now if row_is_due else min(row_at, now)
            self._each(lambda member, row=(step, row_is_due, speed): member.report(*row))
            report(done * self.stride, self._overview())
            if now >= remember_at and (self.members[0].folder or self._is_worth_a_folder()):
                started = time.monotonic()
                self._each(lambda member: member.remember())
                remember_at = started + (time.monotonic() - started) / _REMEMBERING_SHARE
            # A run that was resumed from its start would lose its best policy.
            names = (name for member in self._alive for name in member.metrics)
            has_unsaved_best = not has_progress_saved and any(map(_keeps_best, names))
            if done < last and (now - saved_at >= self.checkpoint_seconds or has_unsaved_best):
                self._each(lambda member: member.checkpoint())
                saved_at, has_progress_saved = time.monotonic(), True

    def _finish(self, members: Sequence[Member]) -> None:
        """End those that a callback has stopped, while the others go on."""
        self._each(lambda member: member.checkpoint(), members)
        self._each(Member.close_well, members)
        self._end([member for member in members if member in self._alive], None)

    def _tick(self) -> float:
        """Count the time since the last tick, and return the time now."""
        before, self._ticked_at = self._ticked_at, time.monotonic()
        for member in self._alive:
            member.add_seconds(self._ticked_at - before)
        return self._ticked_at

    def _stop_if_interrupted(self) -> None:
        if self.interrupted():
            signals.raise_if_received()

    def _each(self, work: Callable[..., None], among: Sequence[Member] | None = None) -> None:
        for member in [x for x in self._alive if among is None or x in among]:
            try:
                if member.error is None:
                    work(member)
            except Exception as error:
                member.error = error
            if member.error:
                self._end([member], member.error)

    def _end(self, members: Sequence[Member], error: BaseException | None) -> None:
        """All are saved before any is closed, which takes longer and runs the user's code."""
        if error:
            self._tick()
        self._alive = [member for member in self._alive if member not in members]
        if not self._alive:
            signals.end_grace()
        with contextlib.ExitStack() as closing:
            for member in reversed(members):
                closing.callback(member.close)
            for member in members if error else ():
                assert error
                member.rescue(member.error or error, not isinstance(error, Exception) or self._is_worth_a_folder())

    def _is_worth_a_folder(self) -> bool:
        """Whether a run that has none would by now have had a checkpoint."""
        return time.monotonic() - self._began_at >= self.checkpoint_seconds

    def _overview(self) -> dict[str, float]:
        """For the progress bar: the mean metrics of a few members, and the speed of all."""
        rows = [member.metrics for member in self._alive[:8]]
        if len(self.members) == 1 or not rows:
            return self.members[0].metrics
        means = {name: sum(row.get(name, math.nan) for row in rows) / len(rows) for name in rows[0]}
        return means | {"steps_per_second": means["steps_per_second"] * len(self._alive)}

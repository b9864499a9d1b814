"""Training a `Stack`: in slices, with each member's rows and checkpoints, and Ctrl-C, between them."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Sequence

from canter.errors import NonFiniteError, RlError
from canter.runs.folder import CHECKPOINT, RunFolder, unused_folder
from canter.runs.progress import Report, show_progress
from canter.runs.signals import Interrupts
from canter.training.driver import (
    PERIODIC_REPLAY_BYTES,
    Options,
    Pace,
    describe_run,
    resume_command,
    row_after,
    row_of,
    save_with_curve,
)
from canter.training.loops.stacked import Stack
from canter.training.run import Run


class StackDriver:
    """Each member's rows fall on the steps where a run of its own would have them. `steps_per_second` is its share."""

    def __init__(self, runs: Sequence[Run], folders: Sequence[RunFolder], options: Options, n_iterations: int) -> None:
        """`folders` has one for each run, or is empty."""
        self._runs, self._folders, self._options, self._last = runs, folders, options, n_iterations
        self._stride, self._pace, self._interrupts = runs[0].stride, Pace(), Interrupts()
        self._validated: list[dict[str, float]] = [{} for _ in runs]

    def drive(
        self, closing_metrics: Callable[[int], dict[str, float]]
    ) -> list[tuple[dict[str, float], RlError | None]]:
        """Each member's last metrics, and its error. `closing_metrics` gives more of them for a member that is done."""
        lead, total = self._runs[0], self._last * self._stride
        title = f"{len(self._runs):,} runs of {lead.title}"
        with self._interrupts, contextlib.ExitStack() as recordings:
            for run in self._runs:
                run.target_timesteps = total
            for run, folder in zip(self._runs, self._folders, strict=False):
                recordings.enter_context(folder.recording(0))
                describe_run(run, folder)
            with show_progress(title, total, self._options.progress) as report:
                stack = Stack(self._runs)
                self._run_slices(stack, report)
            self._interrupts.patient = True
            if self._interrupts.received and not self._folders:
                self._make_folders()
            self._save(stack, save_with_curve)
            rows = [self._row(index) for index in range(len(self._runs))]
            if self._interrupts.received:
                self._say_how_to_resume()
            self._interrupts.patient = False
            for index in stack.alive:
                self._interrupts.raise_if_received()
                rows[index] |= (closing := closing_metrics(index))
                if closing and self._folders:
                    self._folders[index].log({"step": total, **closing})
        self._interrupts.raise_if_received()
        return [(row, stack.errors.get(index)) for index, row in enumerate(rows)]

    def _run_slices(self, stack: Stack, report: Report) -> None:
        done = 0
        saved_at = ticked_at = time.monotonic()
        while done < self._last and stack.alive and not self._interrupts.received:
            next_row = row_after(done, self._last)
            count, started = min(self._pace.iterations, next_row - done), time.monotonic()
            stack.run(count)
            now, done = time.monotonic(), done + count
            self._pace.note(count, now - started)
            self._validated = stack.validate() if done == next_row else self._validated
            for index in stack.alive:
                self._runs[index].seconds += now - ticked_at
                if self._folders and done == next_row:
                    self._folders[index].log(self._row(index))
            ticked_at = now
            report(done * self._stride, self._overview(stack.alive))
            if self._folders and now - saved_at >= self._options.checkpoint_seconds:
                self._save(stack, lambda run, folder: run.save(folder.path / CHECKPOINT, PERIODIC_REPLAY_BYTES))
                saved_at = time.monotonic()

    def _row(self, index: int) -> dict[str, float]:
        return row_of(self._runs[index], self._pace) | self._validated[index]

    def _overview(self, alive: list[int]) -> dict[str, float]:
        """For the progress bar: the mean return of a few members, and the speed of all."""
        returns = [self._runs[index].episodes.summary()["mean_reward"] for index in alive[:8]] or [math.nan]
        speed = self._pace.per_second * self._stride * len(self._runs)
        return {"mean_reward": sum(returns) / len(returns), "steps_per_second": speed}

    def _save(self, stack: Stack, save: Callable[[Run, RunFolder], None]) -> None:
        stack.hand_back()
        for index in stack.alive if self._folders else ():
            try:
                save(self._runs[index], self._folders[index])
            except NonFiniteError as error:
                stack.errors[index] = error

    def _make_folders(self) -> None:
        parent = unused_folder("sweep", self._runs[0].learner.algorithm.name, self._runs[0].subject)
        self._folders = [RunFolder(parent / str(index)) for index in range(len(self._runs))]
        for run, folder in zip(self._runs, self._folders, strict=True):
            describe_run(run, folder)

    def _say_how_to_resume(self) -> None:
        first = self._folders[0].path
        command = resume_command(self._runs[0], first, {})
        print(f"Saved {len(self._folders):,} runs in {first.parent}. To go on with one: {command}", file=sys.stderr)

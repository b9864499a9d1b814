"""One `train` call: running the loop in slices, with logging, callbacks, checkpoints and Ctrl-C between them."""

import contextlib
import math
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import canter
from canter.errors import CheckpointError, EnvError, NonFiniteError
from canter.runs.config import LargeCount, as_plain, parse
from canter.runs.curve import draw_curve, load_plotting_in_background
from canter.runs.folder import CHECKPOINT, CURVE, RunFolder, unused_folder
from canter.runs.progress import Report, show_progress
from canter.training.callbacks import Callback
from canter.training.checkpoint import saved_iterations
from canter.training.interrupts import Interrupts
from canter.training.run import Run

ROWS_PER_CALL = 100
SLICE_SECONDS = 0.2
PERIODIC_REPLAY_BYTES = 128 * 2**20


@dataclass
class Options:
    """How a run is driven. None of it changes what is learned."""

    callbacks: Sequence[Callback]
    folder: RunFolder | None
    progress: bool | None
    checkpoint_seconds: float
    env_workers: int | None


def describe_run(run: Run, folder: RunFolder) -> None:
    algorithm = run.learner.algorithm
    config = {"total_timesteps": run.target_timesteps or run.default_timesteps, **as_plain(algorithm)}
    facts = {"algorithm": algorithm.name, "env": run.env_name, "seed": run.seed, "loop": run.loop_name}
    folder.describe({**facts, "canter_version": canter.__version__}, config)


class _Pace:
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


class Driver:
    """Rows and callbacks fall on fixed steps. Only the slices between them, which change nothing, go by the clock."""

    def __init__(self, run: Run, options: Options, trainer: Any, n_iterations: int) -> None:
        self._run, self._options, self._trainer, self._learner = run, options, trainer, run.learner
        self._first, self._last = run.learner.iterations, run.learner.iterations + n_iterations
        self._iterations_per_row = max(1, n_iterations // ROWS_PER_CALL)
        self._periods = [parse("A callback's every", c.every, LargeCount | None) for c in options.callbacks]
        self._title = f"{run.learner.algorithm.name} on {run.env_name}"
        self._interrupts = Interrupts()
        self._pace = _Pace()
        self._logged: dict[str, float] = {}
        self.stopped = False

    def log(self, values: dict[str, float]) -> None:
        self._logged |= values

    def drive(self) -> dict[str, float]:
        run, folder = self._run, self._options.folder
        if folder and saved_iterations(folder.path / CHECKPOINT) > self._first:
            raise CheckpointError(
                f"The checkpoint in {folder.path} is further on than this Trainer, and would be overwritten. "
                "Load it with Trainer.from_checkpoint."
            )
        run.target_timesteps = self._last * self._learner.steps_per_iteration
        total = run.target_timesteps - self._learner.num_timesteps
        with self._interrupts, folder.recording(self._learner.num_timesteps) if folder else contextlib.nullcontext():
            if folder:
                describe_run(run, folder)
            with self._saving_at_the_end(), show_progress(self._title, total, self._options.progress) as report:
                for callback in self._options.callbacks:
                    callback.on_start(self._trainer)
                metrics = self._run_slices(report)
                self._interrupts.raise_if_received()
                for callback in self._options.callbacks:
                    callback.on_end(self._trainer, metrics)
                if folder and self._logged:
                    folder.log({"step": metrics["step"], **self._logged})
                metrics |= self._logged
        self._interrupts.raise_if_received()
        return metrics

    def _run_slices(self, report: Report) -> dict[str, float]:
        learner, folder = self._learner, self._options.folder
        saved_at = ticked_at = time.monotonic()
        loop, metrics = self._run.loop(self._options.env_workers), self._metrics()
        if folder and self._run.loop_name == "compiled":
            load_plotting_in_background()
        while learner.iterations < self._last and not self.stopped and not self._interrupted():
            before, next_row = learner.iterations, self._next_row()
            due = [next_row if period is None else self._next_multiple(period) for period in self._periods]
            started = time.monotonic()
            loop.run(min(before + self._pace.iterations, next_row, *due) - before, self._interrupted)
            now = time.monotonic()
            self._pace.note(learner.iterations - before, now - started)
            self._run.seconds, ticked_at = self._run.seconds + now - ticked_at, now

            metrics = self._metrics()
            for callback, iteration in zip(self._options.callbacks, due, strict=True):
                if iteration == learner.iterations:
                    callback.on_step(self._trainer, metrics | self._logged)
            logged, self._logged = self._logged, {}
            metrics |= logged
            if folder and (learner.iterations == next_row or logged or self.stopped):
                folder.log(metrics)
            report((learner.iterations - self._first) * learner.steps_per_iteration, metrics)
            if folder and now - saved_at >= self._options.checkpoint_seconds:
                self._run.save(folder.path / CHECKPOINT, PERIODIC_REPLAY_BYTES)
                saved_at = time.monotonic()
        return metrics

    def _interrupted(self) -> bool:
        return self._interrupts.received is not None

    def _next_row(self) -> int:
        rows = (self._learner.iterations - self._first) // self._iterations_per_row + 1
        return min(self._first + rows * self._iterations_per_row, self._last)

    def _next_multiple(self, period: int) -> int:
        """The iteration that reaches the next multiple of `period` env steps."""
        step = (self._learner.num_timesteps // period + 1) * period
        return -(-step // self._learner.steps_per_iteration)

    def _metrics(self) -> dict[str, float]:
        return {
            "step": self._learner.num_timesteps,
            **self._run.episodes.summary(),
            **self._learner.metrics,
            "steps_per_second": self._pace.per_second * self._learner.steps_per_iteration,
            "seconds": self._run.seconds,
        }

    @contextlib.contextmanager
    def _saving_at_the_end(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._interrupts.patient = True  # An impatient second Ctrl-C must not cost the save.
            if isinstance(error, EnvError | KeyboardInterrupt | SystemExit) and self._run.loop_name == "host":
                self._run.close_loop()
            self._save_after(error)
            raise
        self._interrupts.patient = True
        if self._options.folder:
            self._save(self._options.folder)

    def _save_after(self, error: BaseException) -> None:
        """Weights that have diverged are never saved, so the last good checkpoint stays."""
        run, folder = self._run, self._options.folder
        if not all(map(math.isfinite, self._learner.metrics.values())):
            return
        if folder is None and self._interrupted():
            folder = RunFolder(unused_folder(self._learner.algorithm.name, run.env_name))
            describe_run(run, folder)
        if folder is None:
            return
        try:
            self._save(folder)
        except (CheckpointError, NonFiniteError) as failure:
            if self._interrupted():
                raise
            if str(failure) != str(error):
                error.add_note(str(failure))
            return
        command = f"canter resume {shlex.quote(str(folder.path))}{'' if run.env_id else ' --env FILE.py:NAME'}"
        advice = (
            f"Saved at step {self._learner.num_timesteps:,}. To go on: {command}\n"
            f"or in Python: Trainer.from_checkpoint({str(folder.path)!r}{'' if run.env_id else ', env=...'}).train()"
        )
        if self._interrupted():
            print(advice, file=sys.stderr)
        else:
            error.add_note(advice)

    def _save(self, folder: RunFolder) -> None:
        self._run.save(folder.path / CHECKPOINT, math.inf)
        draw_curve(folder.read_metrics(), self._title, folder.path / CURVE)

"""One `train` call: running the loop in slices, with logging, callbacks, checkpoints and Ctrl-C between them."""

import contextlib
import math
import shlex
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import canter
from canter.config.kinds import LargeCount, as_plain, parse
from canter.errors import CheckpointError, EnvError, NonFiniteError
from canter.runs.curve import draw_curve, load_plotting_in_background
from canter.runs.folder import CHECKPOINT, CURVE, RunFolder, unused_folder
from canter.runs.progress import Report, show_progress
from canter.runs.signals import Interrupts
from canter.training.callbacks import Callback
from canter.training.checkpoint.file import saved_iterations
from canter.training.loops.offline import OfflineLoop
from canter.training.ray.loop import RayLoop
from canter.training.run import Run

ROWS_PER_CALL = 100
SLICE_SECONDS = 0.2
PERIODIC_REPLAY_BYTES = 128 * 2**20


@dataclass
class Options:
    """How a run is driven. None of it changes what is learned.

    `typed` holds the words that named the env and the data on a command line, for the advice on how to go on.
    """

    callbacks: Sequence[Callback]
    folder: RunFolder | None
    progress: bool | None
    checkpoint_seconds: float
    env_workers: int | None
    typed: Mapping[str, Sequence[str]] = field(default_factory=dict)


def describe_run(run: Run, folder: RunFolder) -> None:
    algorithm = run.learner.algorithm
    config = {"total_timesteps": run.target_timesteps or run.default_timesteps, **as_plain(algorithm)}
    facts = {"algorithm": algorithm.name, "env": run.env_name, "seed": run.seed, "loop": run.loop_name}
    facts |= {"dataset": run.dataset_name, "data_fingerprint": run.data_fingerprint} if run.dataset_name else {}
    folder.describe({**facts, "canter_version": canter.__version__}, config)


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


def row_after(done: int, last: int) -> int:
    """The iteration of the next row of metrics, in a call of `last` iterations."""
    per_row = max(1, last // ROWS_PER_CALL)
    return min((done // per_row + 1) * per_row, last)


def row_of(run: Run, pace: Pace) -> dict[str, float]:
    return {
        "step": run.learner.num_timesteps,
        **run.episodes.summary(),
        **run.learner.metrics,
        **(run.open_loop.metrics if isinstance(run.open_loop, RayLoop) and run.online else {}),
        "steps_per_second": pace.per_second * run.stride,
        "seconds": run.seconds,
    }


def closing_metrics(run: Run, trainer: Any) -> dict[str, float]:
    """Training on a dataset plays no episodes, so some are played at its end."""
    if run.online or not run.has_env:
        return {}
    played = trainer.evaluate()
    return {"mean_reward": played.mean_reward, "mean_length": played.mean_length}


def save_with_curve(run: Run, folder: RunFolder) -> None:
    run.save(folder.path / CHECKPOINT, math.inf)
    draw_curve(folder.read_metrics(), run.title, folder.path / CURVE, "steps" if run.learner.updates else "env steps")


def resume_command(run: Run, folder: Path, typed: Mapping[str, Sequence[str]]) -> str:
    flags = {name.replace("_", "-"): [value] for name, value in _not_in_checkpoint(run).items()} | dict(typed)
    words = [word for name, values in flags.items() for value in values for word in (f"--{name}", value)]
    return shlex.join(["canter", "resume", str(folder), *words])


def _not_in_checkpoint(run: Run) -> dict[str, str]:
    """The arguments that must be given again, each with its value or a stand-in."""
    own = {"env": "FILE.py:NAME"} if run.env_name and not run.env_id else {}
    own |= {"dataset": "DATASET"} if run.dataset_name else {}
    return own | ({"ray_address": run.ray_address} if run.ray_address else {})


class Driver:
    """Rows and callbacks fall on fixed steps. Only the slices between them, which change nothing, go by the clock."""

    def __init__(self, run: Run, options: Options, trainer: Any, n_iterations: int) -> None:
        self._run, self._options, self._trainer, self._learner = run, options, trainer, run.learner
        self._start, self._stride, self._last = run.learner.num_timesteps, run.stride, n_iterations
        self._periods = [parse("A callback's every", c.every, LargeCount | None) for c in options.callbacks]
        self._interrupts = Interrupts()
        self._pace = Pace()
        self._logged: dict[str, float] = {}
        self.stopped = False

    def log(self, values: dict[str, float]) -> None:
        self._logged |= values

    def drive(self) -> dict[str, float]:
        run, folder = self._run, self._options.folder
        if folder and saved_iterations(folder.path / CHECKPOINT) > self._learner.iterations + self._learner.updates:
            raise CheckpointError(
                f"The checkpoint in {folder.path} is further on than this Trainer, and would be overwritten. "
                "Load it with Trainer.from_checkpoint."
            )
        total = self._last * self._stride
        run.target_timesteps = self._start + total
        with self._interrupts, folder.recording(self._learner.num_timesteps) if folder else contextlib.nullcontext():
            if folder:
                describe_run(run, folder)
            with self._saving_at_the_end(), show_progress(run.title, total, self._options.progress) as report:
                for callback in self._options.callbacks:
                    callback.on_start(self._trainer)
                metrics = self._run_slices(report)
                self._interrupts.raise_if_received()
                self.log(closing_metrics(run, self._trainer))
                metrics |= self._logged
                for callback in self._options.callbacks:
                    callback.on_end(self._trainer, metrics)
                if folder and self._logged:
                    folder.log({"step": metrics["step"], **self._logged})
                metrics |= self._logged
        self._interrupts.raise_if_received()
        return metrics

    def _run_slices(self, report: Report) -> dict[str, float]:
        folder = self._options.folder
        saved_at = ticked_at = time.monotonic()
        loop, metrics = self._run.loop(self._options.env_workers), row_of(self._run, self._pace)
        if folder and (self._run.loop_name == "compiled" or not self._run.online):
            load_plotting_in_background()
        while self._done < self._last and not self.stopped and not self._interrupted():
            before, next_row = self._done, row_after(self._done, self._last)
            due = [next_row if period is None else self._next_multiple(period) for period in self._periods]
            started = time.monotonic()
            loop.run(min(before + self._pace.iterations, next_row, *due) - before, self._interrupted)
            now = time.monotonic()
            self._pace.note(self._done - before, now - started)
            self._run.seconds, ticked_at = self._run.seconds + now - ticked_at, now

            metrics = row_of(self._run, self._pace)
            if isinstance(loop, OfflineLoop) and self._done == next_row:
                metrics |= loop.validate()
            for callback, iteration in zip(self._options.callbacks, due, strict=True):
                if iteration == self._done:
                    callback.on_step(self._trainer, metrics | self._logged)
            logged, self._logged = self._logged, {}
            metrics |= logged
            if folder and (self._done == next_row or logged or self.stopped):
                folder.log(metrics)
            report(self._done * self._stride, metrics)
            if folder and now - saved_at >= self._options.checkpoint_seconds:
                self._run.save(folder.path / CHECKPOINT, PERIODIC_REPLAY_BYTES)
                saved_at = time.monotonic()
        return metrics

    @property
    def _done(self) -> int:
        """The iterations of this call so far."""
        return (self._learner.num_timesteps - self._start) // self._stride

    def _interrupted(self) -> bool:
        return self._interrupts.received is not None

    def _next_multiple(self, period: int) -> int:
        """The iteration that reaches the next multiple of `period` steps."""
        step = (self._learner.num_timesteps // period + 1) * period
        return -((self._start - step) // self._stride)

    @contextlib.contextmanager
    def _saving_at_the_end(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._interrupts.patient = True  # An impatient second Ctrl-C must not cost the save.
            try:
                self._save_after(error)
            finally:
                if isinstance(error, EnvError | KeyboardInterrupt | SystemExit) and self._run.loop_name == "host":
                    self._run.close_loop()
            raise
        self._interrupts.patient = True
        if self._options.folder:
            save_with_curve(self._run, self._options.folder)

    def _save_after(self, error: BaseException) -> None:
        """Weights that have diverged are never saved, so the last good checkpoint stays."""
        run, folder = self._run, self._options.folder
        if not all(map(math.isfinite, self._learner.metrics.values())):
            return
        if folder is None and self._interrupted():
            folder = RunFolder(unused_folder(self._learner.algorithm.name, run.subject))
            describe_run(run, folder)
        if folder is None:
            return
        try:
            save_with_curve(run, folder)
        except (CheckpointError, NonFiniteError) as failure:
            if self._interrupted():
                raise
            if str(failure) != str(error):
                error.add_note(str(failure))
            return
        command, own = resume_command(run, folder.path, self._options.typed), _not_in_checkpoint(run)
        advice = (
            f"Saved at step {self._learner.num_timesteps:,}. To go on: {command}\n"
            f"or in Python: Trainer.from_checkpoint({str(folder.path)!r}{''.join(f', {k}=...' for k in own)}).train()"
        )
        if self._interrupted():
            print(advice, file=sys.stderr)
        else:
            error.add_note(advice)

"""One run in one `train` call, as the driver sees it: its rows, its callbacks and its saves."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from canter.config.kinds import LargeCount, parse
from canter.runs import signals
from canter.runs.callback import Callback
from canter.runs.curve import draw_curve
from canter.runs.folder import CURVE, Description, RunFolder
from canter.runs.progress import say
from canter.runs.sinks import JsonLines, Sink, TensorBoard
from canter.runs.trackers.courier import Delivered
from canter.runs.trackers.tracking import Tracking


class Member(ABC):
    """One run during one `train` call: it measures, logs, calls callbacks and saves.

    A kind of trainer fills in the abstract methods. `trainer` is what its callbacks are given.

    `metrics` is the latest row. `error` is what ended it early; set from outside, it has the driver end it.
    """

    title: str
    step_label = "steps"
    draws_curve = True

    def __init__(
        self, trainer: Any, folder: RunFolder | None, callbacks: Sequence[Callback], tracking: Tracking | None = None
    ) -> None:
        self.trainer, self.folder, self.tracking = trainer, folder, tracking or Tracking()
        self.periods = [parse("A callback's every", callback.every, LargeCount | None) for callback in callbacks]
        self.metrics: dict[str, float] = {}
        self.logged: dict[str, float] = {}
        self.error: BaseException | None = None
        self.stopped = False
        self._callbacks, self._started = callbacks, list[Callback]()
        self._sinks: list[Sink] = []
        self._trackers: list[Delivered] = []
        self._resources = contextlib.ExitStack()
        self._has_begun = False
        self._row_step = 0

    @property
    @abstractmethod
    def step(self) -> int:
        """The steps trained on since the run began."""

    @abstractmethod
    def describe(self) -> Description: ...

    @abstractmethod
    def check(self, folder: RunFolder) -> None:
        """Refuse to go on in a folder whose checkpoint this run must not replace."""

    @abstractmethod
    def measure(self, for_row: bool) -> dict[str, float]:
        """The latest metrics. Those that cost time are needed only `for_row`."""

    @abstractmethod
    def save(self, folder: RunFolder) -> None: ...

    @abstractmethod
    def save_after(self, error: BaseException, folder: RunFolder) -> str:
        """Save what `error` has left that is sound, and return the advice on how to go on."""

    @abstractmethod
    def spare_folder(self) -> Path:
        """Where to save a run that has no folder, if its work would otherwise be lost."""

    @abstractmethod
    def add_seconds(self, seconds: float) -> None:
        """Count wall time of the call: compiling, callbacks and saves are part of it."""

    def next_stop(self, step: int) -> int | None:
        """A later step at which a slice must end, besides those of its callbacks."""
        return None

    def remember(self) -> None:  # noqa: B027
        """Keep in memory what would be of use if training diverged."""

    def conclude(self) -> dict[str, float]:
        """Work for the end of a call, once the run is saved. Returns further metrics."""
        return {}

    def open(self) -> None:
        self._row_step, self.metrics = self.step, {"step": self.step} | self.measure(for_row=False)
        self._start_sinks()
        self._has_begun = True

    def start_callbacks(self) -> None:
        for callback in self._callbacks:
            self._started.append(callback)
            with signals.interruptible():
                callback.on_start(self.trainer)

    def report(self, steps_before: int, row_is_due: bool, steps_per_second: float) -> None:
        """After a slice of training: run the callbacks that are due, and write a row if one is."""
        self.metrics = {"step": self.step} | self.measure(row_is_due)
        self.metrics.setdefault("steps_per_second", steps_per_second)
        for callback, period in zip(self._callbacks, self.periods, strict=True):
            if period and self.step // period > steps_before // period:
                self._call(callback)
        if row_is_due or self.logged or self.stopped:
            self._emit(self.metrics)

    def checkpoint(self) -> None:
        if self.folder:
            self.save(self.folder)

    def close_well(self) -> None:
        if closing := self.conclude():
            self.metrics |= closing
            self._emit({"step": self.step, **closing})
        while self._started:
            with signals.interruptible():
                self._started.pop(0).on_end(self.trainer, self.metrics)

    def append(self, metrics: dict[str, float]) -> None:
        """Write one row, outside of a `train` call."""
        with self._resources:
            self._start_sinks()
            for sink in self._sinks:
                self._resources.callback(sink.close, None)
            self._write({"step": self.step, **metrics})

    def rescue(self, error: BaseException, is_worth_a_folder: bool) -> None:
        """Save after `error`. What goes wrong here is noted on it."""
        self.error = error
        if not self._has_begun:
            return
        with self._noting_failures():
            if self.folder is None and is_worth_a_folder:
                self.folder = RunFolder(self.spare_folder())
                self._record_in(self.folder)
            if self.folder and (advice := self.save_after(error, self.folder)):
                self._tell(advice)

    def close(self) -> None:
        """Tell the callbacks of an error, write the last rows and the curve, and let go of the folder."""
        with self._resources:
            if self.error and self._has_begun:
                self._tell_callbacks(self.error)
            with self._noting_failures():
                if self.logged:
                    self._write({"step": self.step})
                if self.folder and self._sinks and self.draws_curve:
                    draw_curve(self.folder.read_metrics(), self.title, self.folder.path / CURVE, self.step_label)
            for sink in self._sinks:
                with self._noting_failures():
                    sink.close(self.error)

    def _tell_callbacks(self, error: BaseException) -> None:
        if self.step > self._row_step:
            with self._noting_failures():
                self.metrics |= {"step": self.step} | self.measure(for_row=False)
                self._emit(self.metrics)
        for callback in self._started:
            with self._noting_failures(), signals.interruptible():
                callback.on_error(self.trainer, error)
            with self._noting_failures(), signals.interruptible():
                callback.on_end(self.trainer, self.metrics)

    def _start_sinks(self) -> None:
        self.tracking.check()
        if self.folder:
            self._record_in(self.folder)
        self._trackers = self.tracking.start(self.describe, self.step, self.title, self.folder)
        self._resources.callback(self._close_trackers)

    def _close_trackers(self) -> None:
        for tracker in self._trackers:
            tracker.close(self.error)
        for tracker in self._trackers:
            tracker.courier.wait()

    def _record_in(self, folder: RunFolder) -> None:
        self._resources.enter_context(folder.recording())
        self.check(folder)
        folder.describe(run := self.describe())
        for sink in (JsonLines(folder), TensorBoard(folder)):
            sink.start({**run.facts, "step": self.step}, run.config)
            self._sinks.append(sink)

    def _emit(self, row: dict[str, float]) -> None:
        self._row_step = self.step
        try:
            for callback, period in zip(self._started, self.periods, strict=False):
                if period is None:
                    self._call(callback)
        finally:
            self._write(row)

    def _call(self, callback: Callback) -> None:
        with signals.interruptible():
            callback.on_step(self.trainer, self.metrics | self.logged)

    def _write(self, row: dict[str, float]) -> None:
        """JSON has no NaN, so a metric that has no value yet is left out."""
        logged, self.logged = self.logged, {}
        self.metrics |= logged
        finite = {name: value for name, value in (row | logged).items() if math.isfinite(value)}
        for sink in (*self._trackers, *self._sinks):
            sink.write(finite)

    def _tell(self, text: str) -> None:
        """Python prints no note of a `SystemExit`, and a `KeyboardInterrupt` is often caught."""
        if not isinstance(self.error, Exception):
            say(text)
        elif text not in (str(self.error), *getattr(self.error, "__notes__", ())):
            self.error.add_note(text)

    @contextlib.contextmanager
    def _noting_failures(self) -> Iterator[None]:
        """The first error is the one that is raised."""
        try:
            yield
        except Exception as failure:
            if self.error is None:
                self.error = failure
            else:
                self._tell(str(failure))


class Steerable:
    """The methods that callbacks call on any trainer. `_member` is the `Member` of the `train` call under way."""

    _member: Member | None = None

    def stop(self) -> None:
        """End the running `train` call after its current iteration.

        Call it from a callback. The run is saved as usual, and `train` returns normally. Outside `train` it does
        nothing.
        """
        if self._member:
            self._member.stopped = True

    def log(self, **metrics: float) -> None:
        """Add your own metrics to the current step's row, which goes to the run folder and the trackers.

        Call it from a callback. Outside `train` it does nothing.

        Args:
            **metrics: The numbers to log, by name.
        """
        if self._member:
            self._member.logged |= {name: float(value) for name, value in metrics.items()}

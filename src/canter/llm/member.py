"""A language trainer's run under the driver. Every process runs the callbacks, and only the main one has outputs."""

import contextlib
import functools
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from canter.errors import CheckpointError
from canter.llm.checkpoint import CHECKPOINT_FILE
from canter.llm.divergence import Diverged
from canter.llm.held_out import HeldOut
from canter.llm.run import Run
from canter.runs import signals
from canter.runs.callback import Callback
from canter.runs.folder import CHECKPOINT, Description, RunFolder, shown, unused_folder
from canter.runs.member import Member
from canter.runs.samples import Sample, SampleLog, is_sampled_step

T = TypeVar("T")
_STEPS_BETWEEN_PREVIEWS = 100


class Work(NamedTuple):
    """What a trainer does for the driver.

    `samples` gives the completions of the latest step or evaluation. A trainer that samples none in its work has
    a `preview`, which makes some.
    """

    step: Callable[[], dict[str, float]]
    evaluate: Callable[[], dict[str, float]]
    samples: Callable[[], Sequence[Sample]]
    preview: Callable[[], Sequence[Sample]] | None


class LanguageMember(Member):
    def __init__(
        self, trainer: Any, run: Run, work: Work, held_out: HeldOut | None, callbacks: Sequence[Callback], n_steps: int
    ) -> None:
        is_main = run.processes.is_main
        super().__init__(trainer, run.folder if is_main else None, callbacks, run.tracking if is_main else None)
        self.title = run.title
        self._run, self._work, self._held_out, self._processes = run, work, held_out, run.processes
        self._last = self.step + n_steps
        self._is_watched = bool(run.folder or run.tracking.facts or callbacks)
        self._samples: SampleLog | None = None
        self._latest: dict[str, float] = {}

    @property
    def step(self) -> int:
        return self._run.header.steps

    def open(self) -> None:
        super().open()
        self._samples = SampleLog(self.folder, self.step) if self.folder else None

    def start_callbacks(self) -> None:
        """Then the untrained model is scored, or the one whose evaluation was cut short by the end of the last call."""
        self._is_watched = self._in_any_process(self._is_watched)
        if (held_out := self._held_out) and self._run.folder:
            rows = self.folder.read_metrics() if self.folder else []
            is_on_record = any(row["step"] == self.step and held_out.is_in(row) for row in rows)
            held_out.evaluated_at = self.step if self._in_any_process(is_on_record) else None
        self._with_callbacks(super().start_callbacks)
        if scores := self._observe(is_last=False):
            self._latest |= scores
            self.metrics |= scores
            self._processes.together(lambda: self._write({"step": self.step, **self.measure(for_row=True)}))

    def advance(self, n_iterations: int) -> None:
        """One step, since each has a row."""
        self._latest = self._interruptibly(self._work.step)
        self._keep_samples(self._work.samples() if is_sampled_step(self.step) else (), held_out=False)
        self._latest |= self._observe(is_last=self.step == self._last)

    def report(self, steps_before: int, row_is_due: bool, steps_per_second: float) -> None:
        self._with_callbacks(functools.partial(super().report, steps_before, row_is_due, steps_per_second))

    def interrupted(self) -> bool:
        """A signal to any process stops them all, at the same step."""
        numbers = [number for number in self._processes.gather([signals.received()]) if number]
        if numbers:
            signals.receive(numbers[0])
        return bool(numbers)

    def describe(self) -> Description:
        return self._run.describe()

    def check(self, folder: RunFolder) -> None:
        if (file := folder.path / CHECKPOINT).exists() and CHECKPOINT_FILE.read_header(file).steps > self.step:
            raise CheckpointError(f"{file} has more steps than this trainer. Load it with resume=True.")

    def measure(self, for_row: bool) -> dict[str, float]:
        return self._latest | {"seconds": self._run.header.seconds}

    def add_seconds(self, seconds: float) -> None:
        self._run.header.seconds += seconds

    def save(self, folder: RunFolder) -> None:
        self._run.save(folder)

    def conclude(self) -> dict[str, float]:
        """A run that a callback has stopped is scored where it stands."""
        scores = self._observe(is_last=True)
        if folder := self._run.folder:
            self._processes.on_main(lambda: self._run.export(folder))
        return scores

    def rescue(self, error: BaseException, is_worth_a_folder: bool) -> None:
        super().rescue(error, is_worth_a_folder and self._is_sound_after(error) and self._processes.is_main)

    def spare_folder(self) -> Path:
        return unused_folder(self._run.header.algorithm)

    def save_after(self, error: BaseException, folder: RunFolder) -> str:
        if not self._is_sound_after(error):
            return ""
        self.save(folder)
        path = str(shown(folder.path))
        return (
            f"Saved at step {self.step:,}. To go on, run the same command with --out {shlex.quote(path)} --resume\n"
            f"or in Python, make the same trainer with log_dir={path!r}, resume=True"
        )

    def _is_sound_after(self, error: BaseException) -> bool:
        """Weights that have diverged, or are in the middle of a step, must not replace the last good checkpoint."""
        return self._run.is_between_steps and not isinstance(error, Diverged)

    def _observe(self, is_last: bool) -> dict[str, float]:
        """The evaluation and the samples that are due at this step, and not yet on record."""
        held_out, scores = self._held_out, {}
        if held_out and held_out.is_due(self.step, is_last, self._is_watched):
            scores = held_out.score(lambda: self._interruptibly(self._work.evaluate))
            self._keep_samples(self._work.samples(), held_out=True)
        if self._work.preview and self._run.folder and (is_last or self.step % _STEPS_BETWEEN_PREVIEWS == 0):
            self._processes.on_main(functools.partial(self._preview, self._work.preview, held_out is not None))
        return scores

    def _preview(self, make: Callable[[], Sequence[Sample]], held_out: bool) -> None:
        if self._samples and not self._samples.has(self.step, held_out):
            self._samples.add(self._interruptibly(make), self.step, held_out)

    def _keep_samples(self, samples: Sequence[Sample], held_out: bool) -> None:
        if samples:
            self._processes.together(lambda: self._samples.add(samples, self.step, held_out) if self._samples else None)

    def _interruptibly(self, work: Callable[[], T]) -> T:
        """Lets a signal interrupt `work`, but only in a single process: with several, the rest would hang."""
        with signals.interruptible() if self._processes.count == 1 else contextlib.nullcontext():
            return work()

    def _with_callbacks(self, work: Callable[[], None]) -> None:
        """A callback that stops the run, or raises, in one process does so in all."""
        self._processes.together(work)
        self.stopped = self._in_any_process(self.stopped)

    def _in_any_process(self, holds: bool) -> bool:
        return any(self._processes.gather([holds]))

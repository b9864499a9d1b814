"""A language trainer's run under the driver. Of several processes, only the main one has outputs."""

import contextlib
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canter.errors import CheckpointError
from canter.llm.checkpoint import CHECKPOINT_FILE
from canter.llm.divergence import Diverged
from canter.runs import signals
from canter.runs.folder import CHECKPOINT, Description, RunFolder, shown, unused_folder
from canter.runs.member import Member

if TYPE_CHECKING:
    from canter.llm.base import LanguageTrainer


class LanguageMember(Member):
    trainer: "LanguageTrainer[Any, Any]"

    def __init__(self, trainer: "LanguageTrainer[Any, Any]", n_steps: int) -> None:
        is_main = trainer._processes.is_main
        super().__init__(trainer, trainer._folder if is_main else None, (), trainer._tracking if is_main else None)
        self.title, self._processes, self._last = trainer._title, trainer._processes, self.step + n_steps
        self._latest: dict[str, float] = {}

    @property
    def step(self) -> int:
        return self.trainer.num_steps

    def advance(self, n_iterations: int) -> None:
        """One step, since each has a row. A process that left it alone would leave the others waiting."""
        trainer, every = self.trainer, self.trainer._config.eval_every
        block = signals.interruptible if self._processes.count == 1 else contextlib.nullcontext
        with block():
            self._latest = trainer._step()
        if trainer._held_out and (self.step == self._last or (every and self.step % every == 0)):
            with block():
                self._latest |= {f"eval_{name}": value for name, value in trainer.evaluate().items()}

    def interrupted(self) -> bool:
        """A signal to any process stops them all, at the same step."""
        numbers = [number for number in self._processes.gather([signals.received()]) if number]
        if numbers:
            signals.receive(numbers[0])
        return bool(numbers)

    def describe(self) -> Description:
        return self.trainer._describe()

    def check(self, folder: RunFolder) -> None:
        if (file := folder.path / CHECKPOINT).exists() and CHECKPOINT_FILE.read_header(file).steps > self.step:
            raise CheckpointError(f"{file} is further on than this trainer. Go on from it with resume=True.")

    def measure(self, for_row: bool) -> dict[str, float]:
        return self._latest | {"seconds": self.trainer._seconds}

    def add_seconds(self, seconds: float) -> None:
        self.trainer._seconds += seconds

    def save(self, folder: RunFolder) -> None:
        self.trainer._save(folder)

    def conclude(self) -> dict[str, float]:
        if folder := self.trainer._folder:
            self._processes.on_main(lambda: self.trainer._write_models(folder))
        return {}

    def rescue(self, error: BaseException, is_worth_a_folder: bool) -> None:
        super().rescue(error, is_worth_a_folder and self._is_sound_after(error) and self._processes.is_main)

    def spare_folder(self) -> Path:
        return unused_folder(self.trainer._algorithm)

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
        trainer = self.trainer
        return trainer._updates_in_whole_steps == trainer._optimizer.updates_begun and not isinstance(error, Diverged)

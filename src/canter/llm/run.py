"""A language run as it is stored: its folder, its checkpoint, its best weights and the models that it leaves."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from canter.errors import CheckpointError, InvalidHyperparameter
from canter.llm import model_folders
from canter.llm.checkpoint import CHECKPOINT_FILE, Header
from canter.llm.config import FIXED_ON_RESUME
from canter.llm.divergence import Diverged
from canter.llm.learner import Optimizer
from canter.llm.policy import Policy
from canter.llm.processes import Processes
from canter.runs import signals
from canter.runs.folder import BEST, CHECKPOINT, Description, RunFolder
from canter.runs.samples import SAMPLES
from canter.runs.tensor_file import Tensors
from canter.runs.trackers.tracking import Tracking
from canter.runs.writing import writing_to


def stored_run(folder: RunFolder) -> tuple[Header | None, Tensors]:
    """A run that was killed before its first checkpoint has nothing, and starts again."""
    if (file := folder.path / CHECKPOINT).is_file():
        return CHECKPOINT_FILE.read(file)
    if not ((facts := folder.facts()) and facts.data_fingerprint and folder.has_no_weights()):
        raise CheckpointError(f"There is no checkpoint at {file} to resume from.")
    return None, {}


def resumed(saved: Header, new: Header) -> Header:
    """`new` with the progress of `saved`. Raises unless both have the same seed, model, data and fixed keys."""
    before, now = saved.config | {"seed": saved.seed}, new.config | {"seed": new.seed}
    for key in ("seed", *FIXED_ON_RESUME):
        if key in now and before.get(key, now[key]) != now[key]:
            raise InvalidHyperparameter(f"A resumed run cannot change {key}, from {before[key]} to {now[key]}.")
    if saved.model_fingerprint != new.model_fingerprint:
        raise CheckpointError(f"The run started from other weights. Give {saved.model or 'its model'} as it was.")
    if saved.reference_fingerprint != new.reference_fingerprint:
        had = "another reference_model. Give it as it was" if saved.reference_fingerprint else "no reference_model"
        raise CheckpointError(f"The run had {had}.")
    if saved.data_fingerprint != new.data_fingerprint:
        raise CheckpointError("The run was on other tokens or columns. Give the same dataset, tokenizer and limits.")
    is_as_long = all(before.get(key) == now[key] for key in ("total_steps", "n_epochs"))
    horizon = max(new.horizon, saved.horizon) if is_as_long else new.horizon
    return msgspec.structs.replace(new, steps=saved.steps, seconds=saved.seconds, horizon=horizon)


def describe(header: Header, tracking: Tracking) -> Description:
    facts = {key: getattr(header, key) for key in ("algorithm", "model", "seed", "data_fingerprint")}
    return Description({**facts, **tracking.facts, "canter_version": header.canter_version}, header.config)


def check_usable(folder: RunFolder, overwrite: bool, run: Description, policy: Policy) -> None:
    """Refuses a folder that a new run cannot have, and removes nothing."""
    if (file := folder.path / SAMPLES).exists() and not folder.facts():
        raise CheckpointError(f"{file} is in the way, and no run wrote it. Use another folder.")
    model_folders.check_usable(folder, overwrite, run, policy.sources)


@dataclass(kw_only=True)
class Run:
    """Every process has one, with the same `header` and `folder`, and only the main one writes.

    `own_tensors` are what a trainer stores besides the weights and the optimizer. `best_step` is that of the weights
    in the folder's `best.safetensors`.
    """

    header: Header
    folder: RunFolder | None
    tracking: Tracking
    policy: Policy
    optimizer: Optimizer
    processes: Processes
    own_tensors: Tensors
    best_step: int | None = None
    _best_step_exported: int | None = None
    _updates_in_whole_steps: int = 0

    @property
    def title(self) -> str:
        return f"{self.header.algorithm} on {Path(self.header.model).name or 'a model'}"

    @property
    def is_between_steps(self) -> bool:
        return self._updates_in_whole_steps == self.optimizer.updates_begun

    def describe(self) -> Description:
        return describe(self.header, self.tracking)

    def claim(self, folder: RunFolder, overwrite: bool) -> None:
        def clear() -> None:
            model_folders.claim(folder, overwrite, self.describe())
            with writing_to(folder.path):
                (folder.path / SAMPLES).unlink(missing_ok=True)

        self.tracking.continue_if_started_again(folder, self.describe)
        self.processes.on_main(clear)

    def restore(self, folder: RunFolder, tensors: Tensors) -> None:
        self.optimizer.restore(tensors)
        if (file := folder.path / BEST).exists():
            self.best_step = CHECKPOINT_FILE.read_header(file).steps

    def end_step(self) -> None:
        self.header.steps += 1
        self._updates_in_whole_steps = self.optimizer.updates_begun

    def save(self, folder: RunFolder) -> None:
        if not all(weight.isfinite().all() for weight in self.policy.weights.values()):
            raise Diverged(f"The weights are NaN or infinite at step {self.header.steps:,}. Lower learning_rate.")
        CHECKPOINT_FILE.write(folder.path / CHECKPOINT, self.header, self.optimizer.tensors() | self.own_tensors)

    def keep_as_best(self, folder: RunFolder) -> None:
        def write() -> None:
            if not (folder.path / CHECKPOINT).exists():  # Or a kill would leave weights, and nothing to resume from.
                self.save(folder)
            CHECKPOINT_FILE.write(folder.path / BEST, self.header, self.optimizer.weight_tensors())

        self.processes.on_main(write)
        self.best_step, self._best_step_exported = self.header.steps, None

    @contextlib.contextmanager
    def best_weights(self) -> Iterator[None]:
        """The model has them in this block. Signals are held, so that it always gets its latest back."""
        if self.folder is None or self.best_step is None:
            raise InvalidHyperparameter("No best weights are kept until a run with log_dir and eval_dataset trains.")
        best = CHECKPOINT_FILE.read(self.folder.path / BEST)[1]
        latest = {name: x.detach().to("cpu", copy=True) for name, x in self.optimizer.weight_tensors().items()}
        with signals.held():
            try:
                self.optimizer.restore(best)
                yield
            finally:
                self.optimizer.restore(latest)

    def export(self, folder: RunFolder) -> None:
        """Write the latest and the best weights as transformers and peft load them."""
        self._write_models(folder.path, self.header.steps)
        if self.best_step != self._best_step_exported:
            with self.best_weights():
                self._write_models(folder.path / model_folders.BEST, self.best_step)
            self._best_step_exported = self.best_step

    def _write_models(self, parent: Path, step: int | None) -> None:
        if self.policy.has_adapter:
            model_folders.write_folder(parent / model_folders.ADAPTER, self.policy.write_adapter, step)
        model_folders.write_folder(parent / model_folders.MODEL, self.policy.write_model, step)

"""What the language trainers share: their arguments, setting up, and a step."""

import abc
import contextlib
import dataclasses
import json
import os
import time
import warnings
import zlib
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch

import canter
from canter.config.kinds import Count, NonNegative, Seed, as_plain, parse
from canter.config.paths import user_path
from canter.errors import CheckpointError, InvalidHyperparameter
from canter.llm import model_folders
from canter.llm.checkpoint import Header
from canter.llm.config import CONFIGS, LanguageConfig
from canter.llm.encoding import Encoder, Pair, Prompt
from canter.llm.first_encoding import FirstEncoder
from canter.llm.held_out import HeldOut
from canter.llm.learner import Batches, Optimizer
from canter.llm.loading import load_tokenizer, name_of
from canter.llm.member import LanguageMember, Work
from canter.llm.packing import Reply
from canter.llm.policy import Policy
from canter.llm.previews import preview
from canter.llm.processes import Processes
from canter.llm.rows import Data, Row, read_rows
from canter.llm.run import Run, check_usable, describe, resumed, stored_run
from canter.llm.ties import TieWatch
from canter.machine import usable_cores
from canter.runs.callback import Callback, as_callbacks
from canter.runs.driver import Driver
from canter.runs.folder import RunFolder
from canter.runs.horizon import horizon_for
from canter.runs.member import Steerable
from canter.runs.samples import Sample
from canter.runs.status import Status, read_record, status_of
from canter.runs.trackers.tracking import Trackers, Tracking

Config = TypeVar("Config", bound=LanguageConfig)
Example = TypeVar("Example", Pair, Prompt, Reply)


class LanguageTrainer(Steerable, abc.ABC, Generic[Config, Example]):
    """The base of the language trainers: it loads the model and the data, and runs, evaluates and saves training.

    A subclass implements the abstract methods. If it generates no completions as it trains (`_offers_samples` is
    false), this class generates a few for `samples.jsonl`.

    Args:
        model: A causal language model: a hub name, a model object, or the folder of a model, a LoRA adapter or an
            earlier run. An adapter is trained further. A model object is trained in place.
        dataset: The training rows: a JSONL, JSON, Parquet, CSV or TSV file, a list of dicts, a pandas, Polars or Arrow
            table, or one split of a `datasets.Dataset`.
        config: Config keys that override the defaults, as a dict.
        seed: The seed for the order of the rows, a new adapter's weights and any sampling.
        tokenizer: A tokenizer, or its hub name or folder. None loads the model's own; a model built in code needs one.
        reference_model: The reference model, in any form that `model` takes, with the same vocabulary. None uses the
            starting model.
        eval_dataset: Held-out rows, in the same form as `dataset`. They are evaluated during training, and with
            `log_dir` the weights that score best on them are kept.
        columns: A map from Canter's column names to the dataset's, such as `{"prompt": "question"}`.
        callbacks: A `Callback` or a list of them. Their `every` counts batches. `EvalCallback` is not accepted.
        trackers: The experiment trackers that also get the metrics, as for `Trainer`.
        log_dir: The run folder, for metrics, samples, checkpoints and the trained model.
        resume: Whether to resume from the checkpoint in `log_dir`. Pass the same model, data and seed as before.
        overwrite: Whether to replace a run that is already in `log_dir`.
        progress: Whether to show a progress bar. None shows one only in a terminal or a notebook.
        device: "cpu", "cuda", "cuda:N" or "mps". None takes the first available of cuda, mps and cpu.
        checkpoint_seconds: The seconds between checkpoints.
    """

    _algorithm: ClassVar[str]
    _offers_samples: ClassVar[bool] = False

    def __init__(
        self,
        model: Any,
        dataset: Data,
        config: Mapping[str, Any] | None = None,
        seed: int = 0,
        *,
        tokenizer: Any = None,
        reference_model: Any = None,
        eval_dataset: Data | None = None,
        columns: Mapping[str, str] | None = None,
        callbacks: Callback | Iterable[Callback] | None = None,
        trackers: Trackers | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        resume: bool = False,
        overwrite: bool = False,
        progress: bool | None = None,
        device: Any = None,
        checkpoint_seconds: float = 600.0,
    ) -> None:
        self._seed = parse("seed", seed, Seed)
        self._checkpoint_seconds = parse("checkpoint_seconds", checkpoint_seconds, NonNegative)
        self._callbacks = _language_callbacks(callbacks)
        folder = None if log_dir is None else RunFolder(user_path(log_dir))
        if resume and (folder is None or overwrite):
            raise InvalidHyperparameter("resume needs the run's folder (--out, or log_dir=), and not overwrite.")
        tracking = Tracking.resumed(trackers, folder if resume else None)
        tracking.check()
        saved, tensors = stored_run(folder) if resume and folder else (None, {})
        self._config: Config = self._configure({} if config is None else config, saved, folder if resume else None)
        rows = read_rows(dataset, columns=columns)
        held_out = [] if eval_dataset is None else read_rows(eval_dataset, "eval_dataset", columns)
        if isinstance(self._config.eval_every, int) and not held_out:
            raise InvalidHyperparameter("eval_every needs held-out rows (--eval-data, or eval_dataset=).")
        self._admit(rows, held_out)

        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
        self._processes = Processes(device)
        self._progress = parse("progress", progress, bool | None) if self._processes.is_main else False
        tokenizer = load_tokenizer(tokenizer, model)
        self._policy = Policy(model, tokenizer, self._config, self._processes.device, reference_model)
        self._config = dataclasses.replace(self._config, **self._policy.settled_keys(self._config, config or {}))
        started = (saved and saved.started) or datetime.now()
        kind = FirstEncoder if saved and saved.encoding == 1 else Encoder
        encoder = kind(self._policy.tokenizer, self._config, self._policy.context, started, self._policy.end_tokens)
        self._policy.stop_at(encoder.end_tokens)
        self._examples: list[Example] = self._encode(encoder, rows)
        self._held_out: list[Example] = self._encode(encoder, held_out)
        self._batches = Batches([example.prompt for example in self._examples], self._config, self._seed)
        self._config = self._config.settled(self._total_steps, self.model.get_input_embeddings().weight.shape[1])

        header = Header(
            canter_version=canter.__version__,
            algorithm=self._algorithm,
            config=self.config,
            seed=self._seed,
            steps=0,
            seconds=0.0,
            horizon=self._total_steps,
            model=name_of(model),
            model_fingerprint=self._policy.fingerprint,
            reference_fingerprint=self._policy.reference_fingerprint,
            data_fingerprint=_fingerprint(self._examples),
            started=started,
            encoding=saved.encoding if saved else 2,
        )
        self._header = resumed(saved, header) if saved else header
        if folder and not saved:
            self._processes.on_main(lambda: check_usable(folder, overwrite, describe(header, tracking), self._policy))

        self._policy.begin(self._config, self._seed, tensors)
        self._fix_reference(tensors)
        self._optimizer = Optimizer(self._policy.weights, self._processes)
        self._run = Run(
            header=self._header,
            folder=folder,
            tracking=tracking,
            policy=self._policy,
            optimizer=self._optimizer,
            processes=self._processes,
            own_tensors=self._own_tensors(),
        )
        if folder and saved:
            self._run.restore(folder, tensors)
        elif folder:  # Last, so that a run which fails to start costs no earlier one.
            self._run.claim(folder, overwrite)
        self._evaluations = HeldOut(self._run, self._config, len(self._held_out)) if held_out else None
        self._ties = TieWatch(self._config.batch_size, has_learned=self._steps > 0)
        self._offered: Sequence[Sample] = ()
        if self.status != "validated":
            warnings.warn(f"{self._algorithm} is experimental: its records do not reach every score.", stacklevel=2)

    @abc.abstractmethod
    def _admit(self, rows: Sequence[Row], held_out: Sequence[Row]) -> None:
        """Check what can be checked before the model is loaded."""

    @abc.abstractmethod
    def _encode(self, encoder: Encoder, rows: Sequence[Row]) -> list[Example]: ...

    @abc.abstractmethod
    def _fix_reference(self, stored: Mapping[str, torch.Tensor]) -> None:
        """Called while the policy is still the starting model. `stored` is a resumed checkpoint's tensors."""

    @abc.abstractmethod
    def _learn(self, batch: Sequence[int], config: Config) -> dict[str, float]:
        """One step on those of `_examples`, and its metrics over all processes."""

    @abc.abstractmethod
    def evaluate(self) -> dict[str, float]: ...

    def _own_tensors(self) -> dict[str, torch.Tensor]:
        """What every checkpoint holds for `_fix_reference`."""
        return {}

    def _offer(self, samples: Sequence[Sample]) -> None:
        """Hand over what all processes sampled in this step or evaluation, of which the run folder keeps a few."""
        self._offered = samples

    @property
    def model(self) -> Any:
        """The model being trained, not a copy. With LoRA it is a `peft.PeftModel`."""
        return self._policy.model

    @property
    def tokenizer(self) -> Any:
        """The tokenizer in use: the one passed to the constructor, or else the model's own."""
        return self._policy.tokenizer

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the resolved config, as a dict with every key."""
        return as_plain(self._config)

    @property
    def num_steps(self) -> int:
        """The number of batches trained on so far, including those before a resume."""
        return self._steps

    @property
    def log_dir(self) -> Path | None:
        """The run folder, or None if the run has none."""
        return self._run.folder.path if self._run.folder else None

    @property
    def status(self) -> Status:
        """Whether the algorithm is "validated" or "experimental", by the convergence records that ship with Canter."""
        return status_of(read_record(self._algorithm))

    def train(self, steps: int | None = None) -> dict[str, float]:
        """Trains the model, and with `log_dir` writes a checkpoint and the model folders when it is done.

        Args:
            steps: How many more batches to train on. None trains to the end of the run, which the config keys
                `total_steps` or `n_epochs` set.

        Returns:
            The last step's metrics. With an `eval_dataset` they include the results of `evaluate`, prefixed `eval_`.
        """
        if self._member:
            raise InvalidHyperparameter("train was called from inside a callback of the same trainer.")
        steps = parse("steps", steps, Count | None) or max(0, self._total_steps - self._steps)
        if not steps:
            warnings.warn(f"This run ended at step {self._steps:,}. To train longer, raise total_steps.", stacklevel=2)
        else:
            call, rate = range(self._steps, self._steps + steps), self._config.learning_rate
            self._header.horizon = horizon_for(call, self._header.horizon, self._total_steps, rate)
        work = Work(self._step, self.evaluate, lambda: self._offered, None if self._offers_samples else self._preview)
        member = LanguageMember(self, self._run, work, self._evaluations, self._callbacks, steps)
        try:
            self._member = member
            Driver(
                members=[member],
                advance=member.advance,
                n_iterations=steps,
                iterations_per_row=1,
                checkpoint_seconds=self._checkpoint_seconds,
                progress=self._progress,
                interrupted=member.interrupted,
                together=self._processes.together,
            ).drive()
        finally:
            self._member = None
        if member.error:
            raise member.error
        return member.metrics

    def save_model(self, path: str | os.PathLike[str], *, merge: bool = True, best: bool = False) -> None:
        """Saves the model and its tokenizer in a folder that transformers, or peft, can load.

        Args:
            path: The folder to write. It must be new or empty.
            merge: Whether to merge the LoRA adapter into the model. False saves only the adapter, for peft.
            best: Whether to save the weights that scored best on `eval_dataset` instead of the latest. This needs a run
                with `log_dir` and `eval_dataset`.

        Raises:
            CheckpointError: If `path` already holds something.
            InvalidHyperparameter: If there is no adapter for `merge=False`, or no best weights for `best=True`.
        """
        if not merge and not self._policy.has_adapter:
            raise InvalidHyperparameter("merge=False saves an adapter, but lora_rank is null and there is none.")
        folder = user_path(path)

        def write() -> None:
            if folder.exists() and (folder.is_file() or any(folder.iterdir())):
                raise CheckpointError(f"{folder} already exists. Give a new or an empty folder.")
            with self._run.best_weights() if best else contextlib.nullcontext():
                model_folders.write_folder(folder, self._policy.write_model if merge else self._policy.write_adapter)

        self._processes.on_main(write)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(model={self._header.model!r}, status={self.status!r})"

    @property
    def _steps(self) -> int:
        return self._header.steps

    @property
    def _total_steps(self) -> int:
        return self._config.total_steps or self._config.n_epochs * self._batches.per_epoch

    def _now(self) -> Config:
        return self._config.at(self._steps, self._header.horizon)

    def _evaluation_examples(self) -> list[Example]:
        if not self._held_out:
            raise InvalidHyperparameter("There is nothing to evaluate on: give the trainer an eval_dataset.")
        return self._held_out

    def _configure(self, keys: Mapping[str, Any], saved: Header | None, resumed_in: RunFolder | None) -> Any:
        if saved and saved.algorithm != self._algorithm:
            raise CheckpointError(f"The run to resume is one of {saved.algorithm}, not of {self._algorithm}.")
        stored = saved.config if saved else resumed_in.read_description()[1] if resumed_in else {}
        return CONFIGS[self._algorithm].of(keys, stored)

    def _step(self) -> dict[str, float]:
        started, config = time.monotonic(), self._now()
        self._optimizer.forget_gradients()
        with torch.enable_grad():
            learned = self._learn(self._batches.at(self._steps), config)
        self._run.end_step()
        if self._processes.is_main:
            self._ties.note(learned, ends_run=self._steps == self._total_steps)
        speed = 1 / max(time.monotonic() - started, 1e-6)
        return {**learned, "learning_rate": float(config.learning_rate), "steps_per_second": speed}

    def _preview(self) -> list[Sample]:
        prompts = (example.prompt for example in self._held_out or self._examples)
        return preview(self._policy, prompts, self._config.max_completion_length)


def _language_callbacks(given: Any) -> list[Callback]:
    callbacks = as_callbacks(given)
    kinds = [kind for callback in callbacks for kind in type(callback).__mro__]  # Importing it would load JAX.
    if any(kind.__name__ == "EvalCallback" and kind.__module__.startswith("canter.") for kind in kinds):
        raise InvalidHyperparameter(
            "EvalCallback plays episodes of an env. To evaluate a language model and keep its best weights, give "
            "eval_dataset=, and set eval_every to choose how often."
        )
    return callbacks


def _fingerprint(examples: Sequence[Pair | Prompt | Reply]) -> str:
    crc = 0
    for example in examples:
        if not isinstance(example, Prompt):
            text = repr(example[:3])
        else:  # Rewards read the other columns. An object's repr may differ from one process to the next.
            text = json.dumps(
                [example.prompt, *sorted(example.row.columns.items())], default=lambda _: None, skipkeys=True
            )
        crc = zlib.crc32(text.encode(), crc)
    return f"{crc:08x}"

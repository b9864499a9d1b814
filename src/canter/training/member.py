"""A Trainer's run as a `Member`: its metrics, warnings and saves during one `train` call."""

import contextlib
import functools
import math
import shlex
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

import canter
from canter.algorithms import Recorded, Replay
from canter.algorithms.multi_agent.sided import lineup_of
from canter.config.kinds import as_plain
from canter.envs.by_name import trusted_id
from canter.envs.setup import FLAGS, EnvSetup
from canter.errors import CheckpointError, InvalidHyperparameter, LearningWarning, NonFiniteError
from canter.runs import signals
from canter.runs.curve import load_plotting_in_background
from canter.runs.folder import BEST, CHECKPOINT, EARLIER, Description, RunFolder, shown, unused_folder
from canter.runs.member import Member
from canter.training.best_estimate import BestEstimate, is_by_estimate
from canter.training.best_rating import BestRating
from canter.training.best_weights import next_check
from canter.training.callbacks import EvalCallback
from canter.training.checkpoint.file import CHECKPOINT_FILE
from canter.training.episodes import EpisodeLog
from canter.training.loops.offline import validates
from canter.training.opposition import advice_on, is_refused
from canter.training.options import Options
from canter.training.run import Run
from canter.training.run_envs import env_label, is_same_env

_CLOSING = ("mean_reward", "kept_step", "estimate_value")
"""Offline, only the row that ends a call has any of these."""


class RunMember(Member):
    def __init__(self, run: Run, options: Options, trainer: Any) -> None:
        super().__init__(trainer, options.folder, options.callbacks, options.tracking)
        self.run, self._options, self._subject = run, options, run.record.env_name or run.record.dataset or ""
        self.title = f"{run.record.algorithm} on {self._subject}"
        self.step_label = "steps" if run.learner.updates or not run.record.online else "env steps"
        self.loop_metrics: Callable[[bool], dict[str, float]] | None = None
        self.evaluations = [x for x in options.callbacks if isinstance(x, EvalCallback)]
        self._lineup, self._has_warned = lineup_of(run.learner.algorithm, run.learner.spec), False

    @property
    def step(self) -> int:
        return self.run.learner.num_timesteps

    def advance(self, n_iterations: int) -> None:
        loop = self.run.loop(self._options.env_workers)
        if self.loop_metrics is None and self.folder and loop.leaves_python_idle:
            load_plotting_in_background()
        self.loop_metrics = loop.metrics
        loop.run(n_iterations)

    def describe(self) -> Description:
        record, options = self.run.record, self._options
        facts: dict[str, Any] = {"algorithm": record.algorithm, "env": record.env_name, "env_id": record.env_id}
        facts |= {"env_variant": record.env_variant, "seed": record.seed, "loop": record.loop}
        facts |= {"env_code": record.env_code} if record.env_code else {}
        facts |= {"env_setup": record.env_setup} if record.env_setup else {}
        facts |= {"evaluated_in": record.evaluated_in} if record.evaluated_in else {}
        facts |= {"init_from": msgspec.to_builtins(record.init_from)} if record.init_from else {}
        facts |= {"teacher": msgspec.to_builtins(record.teacher)} if record.teacher else {}
        if record.dataset:
            facts |= {"dataset": record.dataset, "data_fingerprint": record.data_fingerprint, "online": record.online}
        evaluations = [arguments for x in self.evaluations if (arguments := x._arguments(self.evaluations))]
        facts |= {"evaluation": evaluations[0]} if evaluations else {}
        facts |= {"further_evaluations": evaluations[1:]} if evaluations[1:] else {}
        facts |= {} if options.episodes is None else {"episodes": options.episodes}
        if any(x._is_elsewhere(self.evaluations) for x in self.evaluations):
            facts["evaluates_in_given_env"] = True
        facts |= {"opposed": record.opposed} if record.opposed else {}
        facts |= self.tracking.facts
        planned = self._planned_steps()
        facts |= {"planned_steps": planned} if planned < (record.budget or 0) else {}
        config = {"total_timesteps": max(planned, record.budget or 0), **as_plain(self.run.learner.algorithm)}
        inferred = {key: config.pop(key) for key in record.inferred_keys if key in config}
        if record.horizon not in (None, config["schedule_steps"]):
            inferred["schedule_steps"] = record.horizon
        return Description({**facts, "inferred": inferred, "canter_version": canter.__version__}, config)

    def _planned_steps(self) -> int:
        """As they were asked for, before rounding, so that the config gives the same schedules again."""
        record = self.run.record
        target = record.target_timesteps or self.run.default_timesteps
        return next(x for x in (record.budget, record.horizon, target) if x and 0 <= target - x < self.run.stride)

    def check(self, folder: RunFolder) -> None:
        record, learner, facts, where = self.run.record, self.run.learner, folder.facts(), shown(folder.path)
        try:
            saved = CHECKPOINT_FILE.read_header(folder.path / CHECKPOINT)
        except CheckpointError:
            return
        if saved.iterations + saved.updates > learner.iterations + learner.updates:
            raise CheckpointError(
                f"The checkpoint in {where} is further on than this Trainer, and would be overwritten. "
                "Load it with Trainer.from_checkpoint."
            )
        has_best = (folder.path / BEST).exists() and not is_by_estimate(folder.path / BEST)
        if saved.evaluated_in != record.evaluated_in and has_best and not learner.algorithm.plays_games:
            before, after = (x.evaluated_in or "its training env" for x in (saved, record))
            if is_same_env(saved, record.env_name, record.env_variant):
                raise CheckpointError(
                    f"The best policy in {where} was chosen in {before}, and this would evaluate in {after}. For one "
                    "such evaluation, use `canter eval`. To train on with it, give a new folder: log_dir=, or --out."
                )
        other_env = saved.env_name and not is_same_env(saved, record.env_name, record.env_variant)
        fingerprint = saved.data_fingerprint or (facts and facts.data_fingerprint)
        if other_env or (fingerprint and fingerprint != record.data_fingerprint):
            was, now = (
                (env_label(x.env_name, x.env_variant) for x in (saved, record))
                if other_env
                else ("other data", record.dataset)
            )
            raise CheckpointError(
                f"{where} holds a run on {was}, and this would go on with {now}. To start a new run from its weights, "
                "give a new folder: log_dir= in Python, or --out on the command line."
            )

    def open(self) -> None:
        self.run.best.withdraw()
        super().open()
        if self.folder and self.step:
            self.remember()

    @functools.cached_property
    def estimating(self) -> BestEstimate | None:
        """Offline with no env. A clone keeps its weights by their error, and an `EvalCallback` has its own best."""
        if self.run.record.online or self.run.has_env:
            return None
        return BestEstimate(self.trainer, keeps=isinstance(self.run.learner.rule.data, Replay) and not self.evaluations)

    @functools.cached_property
    def _best_rating(self) -> BestRating | None:
        """In a game, once the callbacks have started, unless one of those keeps that file."""
        folder = self.trainer.log_dir
        if not (folder and self.run.learner.algorithm.plays_games):
            return None
        is_taken = any(x._path(self.trainer) == folder / BEST for x in self.evaluations)
        return None if is_taken else BestRating(self.trainer)

    @property
    def no_estimate(self) -> str | None:
        """Why the run has no estimate of its value, if it was to end with one."""
        return self.estimating.failure if self.estimating else None

    def next_stop(self, step: int) -> int | None:
        keeper = self.estimating or self._best_rating
        return self._next_check(step) or (keeper.next_stop(step) if keeper else None)

    def _next_check(self, step: int) -> int | None:
        learner = self.run.learner
        return next_check(step) if isinstance(learner.rule.data, Recorded) and validates(learner) else None

    def _serve_best(self) -> None:
        if self.run.record.kept and not self.run.best.is_up_to_date:
            self.measure(for_row=True)
        self.run.best.serve()

    def measure(self, for_row: bool) -> dict[str, float]:
        own = self.loop_metrics(for_row or self._next_check(self.step - 1) == self.step) if self.loop_metrics else {}
        if self._next_check(self.step):
            self.run.best.note(own)
        played = self.run.episodes.summary() | ({} if self._has_one_score else {"mean_reward": math.nan})
        return {**played, **self.run.learner.metrics, **own, "seconds": self.run.record.seconds}

    @property
    def _has_one_score(self) -> bool:
        """Whether the mean return is a score. It is not if it would mix opposed sides."""
        are_opposed = self.run.record.opposed or self.run.opposition.is_in_doubt
        return not self._lineup or (self._lineup.has_one_score and not are_opposed)

    def _look_for_opposed_agents(self) -> None:
        run, algorithm = self.run, self.run.learner.algorithm
        assert self._lineup
        run.opposition.look(run.record, run.episodes, self._lineup, algorithm)
        if not run.record.opposed or self._has_warned:
            return
        if self.folder:  # Reports must not rank it by the rows before.
            self.folder.describe(self.describe())
        for evaluation in self.evaluations:
            evaluation._withdraw(self.trainer)
        advice = advice_on(run.record.opposed, algorithm, self._lineup)
        if is_refused(algorithm, self.step):
            raise InvalidHyperparameter(advice)
        self._has_warned = True
        warnings.warn(advice, LearningWarning, stacklevel=1)

    def report(self, steps_before: int, row_is_due: bool, steps_per_second: float) -> None:
        if self._lineup:
            self._look_for_opposed_agents()
        if self.estimating and self.estimating.next_stop(self.step - 1) == self.step:
            self.logged |= self.estimating.measure()
        if self._best_rating and self._best_rating.next_stop(steps_before) <= self.step:
            self.logged |= self._best_rating.look()
        super().report(steps_before, row_is_due, steps_per_second)
        if row_is_due:
            self._diagnose(is_last=False)

    def _diagnose(self, is_last: bool) -> None:
        if (record := self.run.record).online:
            horizon = record.horizon or record.target_timesteps
            episodes = self.run.episodes if self._has_one_score else EpisodeLog()
            for finding in self.run.diagnosis.findings(self.run.learner, episodes, horizon, is_last):
                warnings.warn(f"At step {self.step:,}, {self._name()} {finding}", LearningWarning, stacklevel=1)

    def _name(self) -> str:
        if self._options.spare_folder is None:
            return "this run"
        return f"the run in {shown(self.folder.path)}" if self.folder else f"the run with seed {self.run.record.seed}"

    def add_seconds(self, seconds: float) -> None:
        self.run.record.seconds += seconds

    def remember(self) -> None:
        with contextlib.suppress(NonFiniteError):  # The next update or save reports it.
            self.run.earlier.offer(*self.run.snapshot())

    def save(self, folder: RunFolder) -> None:
        served = self.run.best.serves
        self._serve_best()
        try:
            header, tensors = self.run.snapshot()
            if self.run.earlier.is_dwarfed_by(tensors):
                self.run.earlier.write(folder.path / EARLIER)
            self.run.saver.write_in(folder.path, header, tensors)
        finally:
            if not served:
                self.run.best.withdraw()

    def conclude(self) -> dict[str, float]:
        """Training on a dataset plays no episodes, so some are played at its end."""
        self._diagnose(is_last=True)
        if self.run.record.online:
            return self._best_rating.look() if self.stopped and self._best_rating else {}
        self._serve_best()
        closing: dict[str, float] = {}
        if kept := self.run.record.kept:
            closing = {name: value for name, value in self.metrics.items() if name.startswith("validation_")}
            closing["kept_step"] = kept.step if self.run.best.serves else self.step
        if self.run.has_env:
            with signals.interruptible():
                played = self.trainer.evaluate()
            closing |= {name: value for name, value in played.as_metrics().items() if name != "cut_off"}
        return closing | (self.estimating.measure() if self.estimating else {})

    def last_metrics(self) -> dict[str, float]:
        """The metrics of a run that had finished. If it was stopped before its closing evaluation, that runs now."""
        assert self.folder
        rows = [row for row in self.folder.read_metrics() if row["step"] == self.step]
        metrics = {"step": self.step} | self.measure(for_row=False) | {k: v for row in rows for k, v in row.items()}
        if not self.run.record.online and not any(name in row for row in rows for name in _CLOSING):
            with signals.held(), contextlib.closing(self):
                self.open()
                self.close_well()
        return metrics | self.metrics

    def spare_folder(self) -> Path:
        chosen = self._options.spare_folder
        return chosen() if chosen else unused_folder(self.run.record.algorithm, self._subject)

    def save_after(self, error: BaseException, folder: RunFolder) -> str:
        """Weights that have diverged are never saved, so the last good checkpoint stays."""
        try:
            self.save(folder)
        except CheckpointError:
            raise
        except Exception:
            if not self.run.earlier.write(path := folder.path / EARLIER):
                return ""
            return f"An earlier policy is in {shown(path)}. To train it further: {self._command(path)} --out NEW_FOLDER"
        if self._options.spare_folder and not isinstance(error, Exception):
            return ""  # The sweep says how to go on with all of its members.
        if self.run.record.opposed and isinstance(error, InvalidHyperparameter):
            return ""  # It would be refused again.
        if self.step >= self.run.record.target_timesteps:  # `train()` would go on for as long again.
            return f"Saved at step {self.step:,}, the last. To evaluate it: {self._command(folder.path)}"
        own = "".join(f", {name}=..." for name in self._not_in_checkpoint())
        return (
            f"Saved at step {self.step:,}. To go on: {self._command(folder.path)}\n"
            f"or in Python: Trainer.from_checkpoint({str(shown(folder.path))!r}{own}).train()"
        )

    def close(self) -> None:
        """After an error its envs may be broken or hung, and no process of theirs is to be left."""
        try:
            with self._noting_failures(), contextlib.suppress(NonFiniteError):
                self._serve_best()
            super().close()
        finally:
            if self.error and self.run.record.loop == "host":
                with self._noting_failures():
                    self.run.close_loop()

    def _command(self, path: Path) -> str:
        return resume_command(path, self._not_in_checkpoint(), self._options.typed)

    def _not_in_checkpoint(self) -> dict[str, str]:
        record = self.run.record
        own_env = bool(record.env_name and not record.env_id)
        return not_stored(own_env, bool(record.dataset), self.run.ray_address, record.env_setup)


def not_stored(
    own_env: bool, dataset: bool, ray_address: str | None, env_setup: Mapping[str, Any] | None = None
) -> dict[str, str]:
    """The arguments that a resume must be given again, each with its value or a stand-in."""
    given = {"env": own_env and "FILE.py:NAME", "dataset": dataset and "DATASET", "ray_address": ray_address}
    for name, labels in EnvSetup.from_stored(env_setup or {}).missing().items():
        given[name] = "FILE.py:NAME" if name in ("wrappers", "eval_env") else f"{labels[0]}=VALUE"
    return {name: value for name, value in given.items() if value}


def env_to_go_on_in(whose: str, stored: Any, env: Any, dataset: Any) -> Any:
    """`env`, or else the one that a run's or a sweep's description names. What that does not hold must be given."""
    env = env or trusted_id(stored.env_id)
    for flag, name, given in (("env", stored.env, env), ("dataset", stored.dataset, dataset)):
        if name and given is None:
            raise InvalidHyperparameter(f"This {whose}'s {flag} ({name}) is not stored. Pass it again, with --{flag}.")
    return env


def resume_command(path: Path, needed: Mapping[str, str], typed: Mapping[str, Sequence[str]]) -> str:
    flags = {FLAGS.get(name, name.replace("_", "-")): [value] for name, value in needed.items()} | dict(typed)
    words = [word for name, values in flags.items() for value in values for word in (f"--{name}", value)]
    return shlex.join(["canter", "resume", str(shown(path)), *words])

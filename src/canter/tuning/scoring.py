"""Training a study's runs up to some step and scoring them there, in this process or as Ray tasks."""

import contextlib
import dataclasses
import functools
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from canter.errors import CheckpointError, RlError
from canter.inference.held_out import Part
from canter.machine import usable_cores
from canter.runs import signals
from canter.runs.trackers.courier import drain_trackers
from canter.sweeps.group import (
    GroupMember,
    Outcome,
    Settings,
    as_own,
    clones_of,
    grouped,
    open_member,
    program_key,
    train_group,
    train_together,
)
from canter.sweeps.planner import Planned
from canter.trainer import Trainer
from canter.training.backend import find_device, first_of, side_by_side
from canter.training.loops.choice import stackable_loop
from canter.training.loops.stacked import StackProgram
from canter.training.ray.cluster import Cluster
from canter.training.ray.tasks import run_as_tasks
from canter.tuning.study import STUDY

_LEAST_BATCH, _LARGEST_BATCH = 8, 16
NUMBER = "number:"
"""In a result, it comes before the name of a metric that is no flag."""
_CPU_WIDTH = 2
"""Wider programs are hardly faster on a core, and in narrow ones a pruned trial's time is saved at once."""
_PROGRAMS_KEPT = 8


class Scoring(NamedTuple):
    """Runs are scored on `episodes`, which start from their entry in `seeds`. It is logged as `prefix`_mean_reward.

    With a `part`, they are instead estimated on that half of their held-out episodes.
    """

    episodes: int
    seeds: Mapping[str, int]
    prefix: str
    part: Part | None = None


Result = dict[str, float] | RlError
"""A run's evaluation, or what ended it."""


class TrialMember(GroupMember):
    """One run of a study during training.

    Most trials are meant to do badly, and each is paused at every rung, so none is diagnosed or drawn.
    """

    draws_curve = False
    estimating = None

    def conclude(self) -> dict[str, float]:
        return {}

    def remember(self) -> None:
        """One that diverges has failed, and nobody needs its earlier policy."""

    def _diagnose(self, is_last: bool) -> None:
        pass


class Scorer:
    """Trains and scores a study's runs in this process.

    It keeps each vmapped program, so that later rungs and batches trace and compile nothing.
    """

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._leads: dict[Any, tuple[Trainer, StackProgram | None]] = {}
        self._latest: Any = None

    def score(self, group: Sequence[Planned], settings: Settings, scoring: Scoring) -> dict[str, Result]:
        """`group` can train together."""
        outcomes: dict[str, Outcome] = {}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* is experimental")
            lead, program = self._lead_for(group, settings)
            if lead and program:
                train_together(clones_of(lead, group, settings, outcomes), program, settings, outcomes)
            else:
                train_group(group, settings, outcomes)
                self._latest = outcomes  # A compiled program is shared only while some run holds it.
        return {name: _result(name, outcome, scoring) for name, outcome in outcomes.items()}

    def close(self) -> None:
        while self._leads:
            self._leads.popitem()[1][0].close()

    def _lead_for(self, group: Sequence[Planned], settings: Settings) -> tuple[Trainer | None, StackProgram | None]:
        """A Trainer that never trains, of which all runs are clones."""
        if not group[0].can_stack:
            return None, None
        if (key := program_key(group[0], settings)) not in self._leads:
            if len(self._leads) == _PROGRAMS_KEPT:
                self._leads.pop(next(iter(self._leads)))[0].close()
            try:
                lead = open_member(group[0], dataclasses.replace(settings, folder=None), self._batch_size)
                self._leads[key] = lead, None
                if loop := stackable_loop(lead._run):
                    devices = side_by_side(loop.learner.device, self._batch_size)
                    most = _CPU_WIDTH if devices[0].platform == "cpu" else self._batch_size
                    self._leads[key] = lead, StackProgram(loop, devices, min(len(group), most))
            except Exception:  # Each run meets it again, as its own.
                return None, None
        return self._leads[key]


class Runner:
    """Scores runs in this process, or with `n_workers` on a Ray that stays up until `close`."""

    def __init__(self, settings: Settings, base: Planned, batch_size: int | None) -> None:
        self._settings = dataclasses.replace(settings, resume=True, member_class=TrialMember)
        self.batch_size = batch_size or _batch_size(settings, base)
        self._scorer, self._task_key = Scorer(self.batch_size), uuid.uuid4().hex
        self._resources = contextlib.ExitStack()
        self._resources.callback(self._scorer.close)
        self._cluster: Cluster | None = None

    def results(
        self, members: Sequence[Planned], subfolder: str, until: int | None, scoring: Scoring
    ) -> Iterator[dict[str, Result]]:
        """Those of a few members at a time. A folder that cannot be written is no fault of a run's, and is raised."""
        assert self._settings.folder
        settings = dataclasses.replace(self._settings, folder=self._settings.folder / subfolder, until=until)
        groups = grouped(members, settings)
        if settings.n_workers:
            found = self._on_ray(groups, settings, scoring)
        else:
            pieces = (piece for group in groups for piece in _pieces(group, self.batch_size))
            found = (self._scorer.score(piece, settings, scoring) for piece in pieces)
        for results in found:
            yield {name: x for name, x in results.items() if not isinstance(x, CheckpointError)}
            for result in results.values():
                if isinstance(result, CheckpointError):
                    raise result

    def close(self) -> None:
        self._resources.close()

    def _on_ray(self, groups: list[list[Planned]], settings: Settings, scoring: Scoring) -> Iterator[dict[str, Result]]:
        n_workers, address = settings.n_workers, settings.ray_address
        self._cluster = self._cluster or self._resources.enter_context(Cluster(address, n_workers))
        jobs = [piece for group in groups for piece in _pieces(group, _CPU_WIDTH)]
        shared = dataclasses.replace(settings, progress=False, env_workers=0), scoring, self._task_key
        for job, found in zip(jobs, run_as_tasks(_score_in_task, jobs, shared, n_workers, address), strict=True):
            yield {member.name: found for member in job} if isinstance(found, RlError) else found


def _batch_size(settings: Settings, base: Planned) -> int:
    """As many trials as keep the machine busy, and no more, since each batch learns from those before it."""
    if settings.n_workers:
        return settings.n_workers * (_CPU_WIDTH if base.can_stack else 1)
    if not base.can_stack:
        return 1
    is_cpu = first_of(find_device(settings.device)).platform == "cpu"
    return min(max(_LEAST_BATCH, _CPU_WIDTH * usable_cores()), _LARGEST_BATCH) if is_cpu else _LARGEST_BATCH


def _pieces(group: Sequence[Planned], size: int) -> list[Sequence[Planned]]:
    return [group[start : start + size] for start in range(0, len(group), size)]


def _result(name: str, outcome: Outcome, scoring: Scoring) -> Result:
    trainer, error = outcome.trainer, outcome.error
    if trainer and not error:
        try:
            if scoring.part:
                return _estimated(trainer, scoring.part)
            with signals.interruptible():
                played = trainer.evaluate(scoring.episodes, scoring.seeds[name])
            row = played.as_metrics(scoring.prefix) | {f"{scoring.prefix}_episodes": played.n_episodes}
            TrialMember(trainer._run, trainer._options, trainer).append(row)
            numbers = [key for key, values in played.infos.items() if not np.isin(values, (0, 1)).all()]
            return played.as_metrics() | {f"{NUMBER}info/{key}": 1.0 for key in numbers}
        except Exception as failure:
            error = failure
    own = as_own(error)
    assert own
    return own


def _estimated(trainer: Trainer, part: Part) -> Result:
    """A policy that the log cannot vouch for has no score, and so fails."""
    with signals.interruptible():
        estimate = trainer._estimates.of(trainer._inference, part)
    row = trainer._estimates.as_metrics(estimate, part)
    TrialMember(trainer._run, trainer._options, trainer).append(row)
    return RlError(f"The log cannot tell what the policy is worth: {estimate.doubt}") if estimate.doubt else row


@functools.lru_cache(1)
def _scorer_in_task(study: str) -> Scorer:
    """Ray keeps a worker's process from one task to the next."""
    return Scorer(_CPU_WIDTH)


def _score_in_task(group: Sequence[Planned], shared: tuple[Settings, Scoring, str]) -> dict[str, Result]:
    settings, scoring, key = shared
    if not (settings.folder and (settings.folder.parent / STUDY).exists()):
        raise CheckpointError(f"A Ray task cannot see {settings.folder}. Give a log_dir that all nodes share.")
    try:
        with signals.held():
            return _scorer_in_task(key).score(group, settings, scoring)
    finally:
        drain_trackers()

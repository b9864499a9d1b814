"""What a study has found."""

import math
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from canter.errors import RlError
from canter.reports.page import rounded
from canter.runs.folder import CONFIG, shown
from canter.tuning.problem import Problem
from canter.tuning.sampling import importances
from canter.tuning.search import run_name, scores_of
from canter.tuning.study import CHALLENGER, Closing, Study, Trial
from canter.tuning.verdict import Verdict, judge


class TrialResult(NamedTuple):
    """One trial of a study.

    `state` is "complete", "pruned" or "failed". `score` is its last, of one seed, and None if it has none.
    """

    number: int
    values: dict[str, Any]
    state: str
    score: float | None
    error: str | None


@dataclass(frozen=True, kw_only=True)
class Tuned:
    """The result of `tune`: the config to train with, and whether it beat the defaults.

    Both scores come from seeds and episodes that played no part in choosing the config.

    Attributes:
        beats_defaults: Whether the best config was significantly better than the defaults.
        score: The mean score of `config` over the final seeds.
        default_score: The mean score of the defaults over the same seeds.
        changes: The tuned keys of `config` alone. It is empty if nothing beat the defaults.
        log_dir: The study's folder.
        summary: The verdict in words, which is also what `print` shows.
        config: Every hyperparameter and `total_timesteps`, ready to pass to `Trainer`. It is the defaults if nothing
            beat them.
        importance: Each searched key's share of the influence on the score, by PED-ANOVA. It is empty if there were too
            few trials to tell.
        trials: A named tuple for each trial: its `number`, its `values`, its `state` ("complete", "pruned" or
            "failed"), its last `score` and any `error`.
    """

    beats_defaults: bool
    score: float
    default_score: float
    changes: dict[str, Any]
    log_dir: Path
    summary: str = field(repr=False)
    config: dict[str, Any] = field(repr=False)
    importance: dict[str, float] = field(repr=False)
    trials: list[TrialResult] = field(repr=False)

    def __str__(self) -> str:
        return self.summary


def result_of(problem: Problem, study: Study, best: Trial | None, folder: Path) -> Tuned:
    closing, defaults = study.closing, study.trials[0]
    assert closing
    scores, default_scores = (scores_of(closing, x, closing.final_seeds) for x in (best or defaults, defaults))
    margins = [x for trial in (best, defaults) if trial for x in _margins_of(closing, trial)]
    verdict = judge(scores, default_scores, problem.sign, statistics.fmean(margins or [0]))
    if math.isnan(verdict.default_score):
        if defaults.state != "failed" or None in scores:  # It may be the env that is down, so these are run again.
            study.closing = None
            study.save(folder)
            error = closing.errors[run_name(defaults, closing.final_seeds[0])]
            raise RlError(f"The defaults failed on every fresh seed, so nothing can be compared with them: {error}")
        verdict = verdict._replace(is_better=True)
    winner = best if best and verdict.is_better else defaults
    return Tuned(
        beats_defaults=verdict.is_better,
        score=verdict.score if verdict.is_better else verdict.default_score,
        default_score=verdict.default_score,
        changes=problem.changes(winner),
        log_dir=folder,
        summary=_summary(problem, study, best, verdict, folder),
        config=problem.config(winner),
        importance=importances(problem.space, study.trials, problem.sign),
        trials=[
            TrialResult(x.number, problem.shown(x), x.state, x.scores[-1] if x.scores else None, x.error)
            for x in study.trials
        ],
    )


def _margins_of(closing: Closing, trial: Trial) -> list[float]:
    return [closing.margins[name] for seed in closing.final_seeds if (name := run_name(trial, seed)) in closing.margins]


def _summary(problem: Problem, study: Study, best: Trial | None, verdict: Verdict, folder: Path) -> str:
    assert study.closing
    seeds, config = study.closing.final_seeds, shown(folder / CONFIG)
    unused = " and held-out episodes that chose nothing" * problem.estimates
    lead = f"On {len(seeds)} fresh seeds{unused}, {problem.metric} was"
    theirs = "they failed every time" if math.isnan(verdict.default_score) else rounded(verdict.default_score)
    failures = [scores_of(study.closing, x, seeds).count(None) for x in (best, study.trials[0]) if x]
    failed = f" Runs that failed are left out: {failures[0]} of its, {failures[-1]} of theirs." * any(failures)
    if best is None:
        return (
            f"Nothing beat the defaults: no other config of the {len(study.trials)} trials ran to its end. "
            f"{lead} {theirs} with the defaults, which {config} holds."
        )
    compared = f"{lead} {rounded(verdict.score)} with trial {best.number}; with the defaults, {theirs}."
    if not math.isnan(verdict.interval[0]):
        compared += f" The difference is {' to '.join(map(rounded, verdict.interval))} (95% interval)."
    if verdict.is_better:
        values = ", ".join(f"{key}={value}" for key, value in problem.shown(best).items())
        return f"Trial {best.number} beat the defaults: {values}.\n{compared}{failed}\nIts config is {config}."
    is_ahead = problem.sign * (verdict.score - verdict.default_score) > 0
    advice = (
        f" Its lead could be luck: more {'episodes' if problem.estimates else 'final seeds'} would tell." * is_ahead
    )
    return (
        f"Nothing beat the defaults in {len(study.trials)} trials.\n{compared}{failed}{advice}\n"
        f"{config} holds the defaults, and {CHALLENGER} beside it holds trial {best.number}."
    )

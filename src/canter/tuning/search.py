"""The course of a study: batches of trials, pruned at each rung, and then the runs on fresh seeds."""

import shutil
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from canter.errors import EnvError, InvalidHyperparameter, NonFiniteError, RlError
from canter.reports.page import rounded
from canter.runs import signals
from canter.runs.folder import REPLAY, WEIGHTS
from canter.runs.writing import writing_to
from canter.sweeps.planner import Planned
from canter.tuning.problem import RETURN, SUCCESS_RATE, Problem
from canter.tuning.sampling import RANDOM_TRIALS, merit, suggest
from canter.tuning.scoring import NUMBER, Runner, Scoring
from canter.tuning.space import values_of
from canter.tuning.study import FINAL, TRIALS, Closing, Study, Trial, clear

_FINALISTS, _RUNOFF_SEEDS = 3, 2
_SCORES_BEFORE_PRUNING = 4
_FAILURES_OF_A_MISTAKE = 4


class Budget(NamedTuple):
    trials: int | None
    seconds: float | None
    final_seeds: int


class Search:
    """Runs a study from its first trial to its final comparison.

    Each score is saved as it comes, and each run has a checkpoint, so this goes on from wherever it was stopped.
    """

    def __init__(
        self, problem: Problem, study: Study, folder: Path, runner: Runner, tell: Callable[[str], None]
    ) -> None:
        self._problem, self._study, self._folder, self._runner, self._tell = problem, study, folder, runner, tell
        self._counted_at, self._has_compiled = time.monotonic(), False
        self._errors: list[RlError] = []

    def run(self, budget: Budget) -> Trial | None:
        """Returns the trial that was compared with the defaults, if any other than those was complete."""
        study = self._study
        if not (study.closing and study.closing.budget == [*budget] and study.closing.n_trials == len(study.trials)):
            self._finish_batch()
            while n := self._next_batch_size(budget):
                self._add_trials(n)
                self._finish_batch()
                self._check_for_mistake(is_over=False)
            self._check_for_mistake(is_over=True)
            self._plan_closing(budget)
        return self._close()

    def _next_batch_size(self, budget: Budget) -> int:
        study, n_trials = self._study, len(self._study.trials)
        n = self._runner.batch_size if budget.trials is None else min(self._runner.batch_size, budget.trials - n_trials)
        if budget.seconds is not None and n_trials > 1 and n > 0:
            seconds_a_run = study.pace[0] / study.pace[1] if study.pace[1] else study.seconds / n_trials
            closing = seconds_a_run * (_FINALISTS * _RUNOFF_SEEDS + 2 * budget.final_seeds)
            n = min(n, int((budget.seconds - study.seconds - closing) / seconds_a_run))
            if n <= 0:
                self._tell(
                    f"The search ends after {study.seconds:,.0f} s. Fresh seeds need about {closing:,.0f} s more."
                )
        return max(0, n)

    def _add_trials(self, n: int) -> None:
        problem, trials = self._problem, self._study.trials
        points = [] if trials else [values_of(problem.space, problem.base.algorithm) or {}]
        points += suggest(problem.space, trials, problem.sign, problem.seed, n - len(points))
        for values, seed in zip(points, self._study.take_seeds(n), strict=True):
            trials.append(Trial(number=len(trials), seed=seed, values=values))
        self._save()

    def _finish_batch(self) -> None:
        problem, study = self._problem, self._study
        batch = [trial for trial in study.trials if trial.state == "running"]
        for rung, step in enumerate(problem.rungs):
            due = {run_name(x): x for x in batch if x.state == "running" and len(x.scores) == rung}
            runs = [(trial, trial.seed) for trial in due.values()]
            share = (step - (problem.rungs[rung - 1] if rung else 0)) / problem.steps
            for name, score in self._scores(runs, TRIALS, step, share):
                if isinstance(score, RlError):
                    due[name].state, due[name].error = "failed", str(score)
                    self._errors.append(score)
                else:
                    due[name].scores.append(score)
            waiting = [trial for trial in batch if trial.state == "running" and len(trial.scores) == rung + 1]
            for trial in waiting:
                trial.state = "complete" if step == problem.steps else "pruned" if self._lags(trial) else "running"
            self._save()
            for trial in [x for x in batch if x.state != "running"]:
                batch.remove(trial)
                self._drop_weights(self._folder / TRIALS / run_name(trial))
                self._tell(self._line(trial))

    def _lags(self, trial: Trial) -> bool:
        """Whether it is under the median of all that have reached its rung. The defaults always run to the end."""
        rung, sign = len(trial.scores) - 1, self._problem.sign
        peers = [sign * x.scores[rung] for x in self._study.trials if len(x.scores) > rung]
        is_behind = sign * trial.scores[rung] < statistics.median(peers)
        return is_behind and trial.number > 0 and len(peers) >= _SCORES_BEFORE_PRUNING

    def _check_for_mistake(self, is_over: bool) -> None:
        """If nothing can be scored, it is the call that is at fault, and its study is not worth keeping."""
        trials, error = self._study.trials, None
        has_scores = any(trial.scores for trial in trials)
        if not has_scores and (is_over or len(trials) >= _FAILURES_OF_A_MISTAKE):
            if is_over or not any(isinstance(x, NonFiniteError) for x in self._errors):
                error = self._errors[0] if self._errors else RlError(f"Every trial failed: {trials[0].error}")
        elif has_scores and not self._study.has_metric and (is_over or len(trials) >= RANDOM_TRIALS):
            key = "is_success" if (metric := self._problem.metric) == SUCCESS_RATE else metric.removeprefix("info/")
            error = EnvError(
                f"The metric is {metric}, but no episode ended with {key} in its info, in {len(trials)} trials. "
                "Have the env always set it."
            )
        if error:
            clear(self._folder)
            raise error

    def _plan_closing(self, budget: Budget) -> None:
        """New trials may change the finalists, and then the seeds that earlier ones were compared on are spent."""
        problem, study, was = self._problem, self._study, self._study.closing
        if was and (was.n_trials, len(was.final_seeds)) == (len(study.trials), budget.final_seeds):
            was.budget = [*budget]
            return self._save()
        seen, finalists = [study.trials[0].values], []
        for trial in sorted(study.trials[1:], key=lambda x: merit(x, problem.sign), reverse=True):
            if trial.state == "complete" and trial.values not in seen:
                seen.append(trial.values)
                finalists.append(trial.number)
        study.closing = Closing(
            budget=[*budget],
            n_trials=len(study.trials),
            finalists=finalists[:_FINALISTS],
            runoff_seeds=study.take_seeds(_RUNOFF_SEEDS if finalists[1:] else 0),
            final_seeds=study.take_seeds(budget.final_seeds),
        )
        return self._save()

    def _close(self) -> Trial | None:
        """The best of several looks better than it is, so the seeds that choose it are not those that score it."""
        closing, trials, sign = self._study.closing, self._study.trials, self._problem.sign
        assert closing
        finalists = [trials[number] for number in closing.finalists]

        def standing(trial: Trial) -> tuple[int, float]:
            scores = [x for x in scores_of(closing, trial, closing.runoff_seeds) if x is not None]
            return len(scores), sign * statistics.mean([*trial.scores[-1:], *scores] or [0])

        self._train_on(closing, finalists, closing.runoff_seeds, TRIALS)
        best = max(finalists, key=standing, default=None)
        self._train_on(closing, [best, trials[0]] if best else [trials[0]], closing.final_seeds, FINAL)
        return best

    def _train_on(self, closing: Closing, trials: Sequence[Trial], seeds: Sequence[int], subfolder: str) -> None:
        runs = [(trial, seed) for trial in trials for seed in seeds if run_name(trial, seed) not in closing.scores]
        if runs:
            names = (f"trial {x.number}" if x.number else "the defaults" for x in trials)
            self._tell(f"Training {', '.join(names)} on {len(seeds)} fresh seeds each.")
        for name, score in self._scores(runs, subfolder, self._problem.steps, 1):
            closing.scores[name] = None if isinstance(score, RlError) else score
            closing.errors |= {name: str(score)} if isinstance(score, RlError) else {}
        for trial, seed in runs if subfolder == TRIALS else ():
            self._drop_weights(self._folder / TRIALS / run_name(trial, seed))

    def _scores(
        self, runs: Sequence[tuple[Trial, int]], subfolder: str, step: int, share: float
    ) -> Iterator[tuple[str, float | RlError]]:
        """Train them up to `step`, which takes that `share` of a run. What the caller notes of each score is saved."""
        problem, study, members, seeds = self._problem, self._study, list[Planned](), dict[str, int]()
        for trial, seed in runs:
            name = run_name(trial, seed)
            # Trials all play the same episodes, so that they differ less by luck.
            seeds[name] = problem.evaluation_seed(problem.first_seed if seed == trial.seed else seed)
            try:
                members.append(problem.member(trial, name, seed))
            except InvalidHyperparameter as error:  # Its values are each allowed, but not together.
                yield name, error
        if not members:
            return
        began, scoring = (
            time.monotonic(),
            Scoring(problem.episodes, seeds, "final" if step == problem.steps else "eval"),
        )
        if problem.estimates:
            scoring = scoring._replace(part="judging" if subfolder == FINAL else "choosing")
        for results in self._runner.results(members, subfolder, None if step == problem.steps else step, scoring):
            for name, x in results.items():
                yield name, x if isinstance(x, RlError) else self._metric(name, x, subfolder == FINAL)
            self._save()
            signals.raise_if_received()
        if self._has_compiled:
            study.pace = study.pace[0] + time.monotonic() - began, study.pace[1] + share * len(members)
        self._has_compiled = True

    def _metric(self, name: str, evaluation: dict[str, float], is_final: bool) -> float | RlError:
        """Envs often set a flag only when it is true, so one that is absent is 0. A number that is absent fails."""
        study, metric = self._study, self._problem.metric
        if self._problem.estimates:
            study.has_metric = True
            if is_final and study.closing:
                study.closing.margins[name] = (evaluation["estimate_gain_high"] - evaluation["estimate_gain_low"]) / 2
            return evaluation[metric if is_final else "estimate_score"]
        if metric == RETURN and metric not in evaluation:
            raise InvalidHyperparameter(
                "The agents' rewards are opposed, so their mean cannot steer a study. Set the keys teams and opponents."
            )
        absent = f"The metric is {metric}, but no episode ended with that in its info. Have the env always set it."
        if metric not in evaluation:
            study.unset += [] if study.is_number else [name]
            return EnvError(absent) if study.is_number else 0.0
        study.has_metric = True
        if NUMBER + metric in evaluation:
            for trial in (x for x in study.trials if run_name(x) in study.unset):
                trial.state, trial.error, trial.scores = "failed", absent, []
            for run in study.closing.scores.keys() & study.unset if study.closing else ():
                assert study.closing
                study.closing.scores[run], study.closing.errors[run] = None, absent
            study.is_number, study.unset = True, []
        return evaluation[metric]

    def _drop_weights(self, run: Path) -> None:
        """With replay, those of every trial could fill a disk."""
        with writing_to(run):
            shutil.rmtree(run / REPLAY, ignore_errors=True)
            for name in WEIGHTS:
                (run / name).unlink(missing_ok=True)

    def _line(self, trial: Trial) -> str:
        values = ", ".join(f"{key}={value}" for key, value in self._problem.shown(trial).items())
        title = f"Trial {trial.number} ({values if trial.number else 'the defaults'})"
        if trial.state == "failed":
            return f"{title} failed: {trial.error}"
        where = f", pruned at step {self._problem.rungs[len(trial.scores) - 1]:,}" if trial.state == "pruned" else ""
        return f"{title}: {rounded(trial.scores[-1])}{where}"

    def _save(self) -> None:
        before, self._counted_at = self._counted_at, time.monotonic()
        self._study.seconds += self._counted_at - before
        self._study.save(self._folder)


def run_name(trial: Trial, seed: int | None = None) -> str:
    return f"trial={trial.number},seed={trial.seed if seed is None else seed}"


def scores_of(closing: Closing, trial: Trial, seeds: Sequence[int]) -> list[float | None]:
    return [closing.scores[run_name(trial, seed)] for seed in seeds]

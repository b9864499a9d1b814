"""Runs, sorted into tasks and into groups that differ only by seed, with their scores and curves."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from canter.reports.reading import ESTIMATE, FINAL_METRIC, LIKELIHOOD, LoggedRun
from canter.reports.statistics import Estimate, Scores, iqm
from canter.reports.tasks import task_names
from canter.runs.status import interquartile_mean
from canter.team import OWN_RETURNS

FINAL = "final_mean_reward"
MEASURES = {
    FINAL: "final evaluation",
    ESTIMATE: "estimated value",
    "eval_mean_reward": "evaluated return",
    "mean_reward": "mean return",
    LIKELIHOOD: "held-out log-likelihood per token",
    "eval_accuracy": "held-out accuracy",
    "accuracy": "training accuracy",
}
"""What runs can be ranked by, the most telling first. Losses are not among them: each algorithm has its own."""
_RETURNS = (FINAL, "eval_mean_reward", "mean_reward")
_LENGTHS = ("total_timesteps", "schedule_steps")
_MOST_POINTS, _FEW_RUNS, _ALIKE_LENGTHS = 200, 5, 1.1
Key = TypeVar("Key", bound=Hashable)


class Curve(NamedTuple):
    """A group's learning curve.

    Across a group's runs, at each of `steps`. `whole` is false past the end of the run that ended first.
    """

    steps: np.ndarray
    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray
    whole: np.ndarray


@dataclass(frozen=True, eq=False)
class Group:
    """Runs of one algorithm, with one config, on one task."""

    label: str
    runs: list[LoggedRun]

    def scores(self, metric: str) -> np.ndarray:
        return np.array([run.last(metric) for run in self.runs if run.is_scored_by(metric)])

    def own_scores(self, metric: str, measure: str) -> tuple[np.ndarray, str]:
        """Of a metric from the info, with a note if some runs have none. A success that is absent is a failure."""
        found = [run.last(metric) for run in self.runs if run.is_scored_by(measure)]
        if metric.endswith("success_rate") and "info/" not in metric:
            found = [value or 0.0 for value in found]
        scores = np.array([value for value in found if value is not None])
        return scores, f" in the {len(scores)} of {len(found)} runs that have it" * (0 < len(scores) < len(found))

    def curve(self, metric: str) -> Curve | None:
        """The IQM and the range of the runs that have a value at each step. None is extended past its own ends."""
        series = [_thinned(run.series[metric]) for run in self.runs if metric in run.series]
        if not series:
            return None
        steps = np.unique(np.concatenate([x for x, _ in series]))
        table = np.array([np.interp(steps, x, y, left=np.nan, right=np.nan) for x, y in series])
        middle = np.array([interquartile_mean(column[~np.isnan(column)]) for column in table.T])
        whole = steps <= min(x[-1] for x, _ in series)
        return Curve(steps, middle, np.nanmin(table, axis=0), np.nanmax(table, axis=0), whole)

    def seconds_at(self, steps: np.ndarray) -> np.ndarray | None:
        """Seeds are aligned by step, since one that had to compile may begin after the others have ended."""
        clock = self.curve("seconds")
        return clock and np.interp(steps, clock.steps, np.maximum.accumulate(clock.middle))


class Standing(NamedTuple):
    label: str
    scores: Scores
    iqm: Estimate


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    groups: list[Group]

    @property
    def runs(self) -> list[LoggedRun]:
        return [run for group in self.groups for run in group.runs]

    @property
    def metrics(self) -> list[str]:
        """Those that are logged during training."""
        return list(dict.fromkeys(x for run in self.runs for x in run.series if not FINAL_METRIC.fullmatch(x)))

    @property
    def own_metrics(self) -> list[str]:
        """What the env reports in its info, from the same episodes as the `measure`."""
        prefix = (self.measure or FINAL).removesuffix("mean_reward")
        names = sorted({name for run in self.runs for name in run.series})
        return [name for name in names if name == f"{prefix}success_rate" or name.startswith(f"{prefix}info/")]

    @property
    def own_returns(self) -> list[str]:
        """The metrics of each team's return, then each agent's: in the final evaluation, or else in training."""
        names = sorted({name for run in self.runs for name in run.series})
        final, training = (
            [name for kind in OWN_RETURNS for name in names if name.startswith(prefix + kind)]
            for prefix in ("final_", "")
        )
        return final or training

    @cached_property
    def measure(self) -> str | None:
        """One for all runs, so that kinds are never mixed: the final evaluation, or else whichever most have."""
        counts = {metric: sum(run.is_scored_by(metric) for run in self.runs) for metric in MEASURES}
        best = FINAL if counts[FINAL] else max(counts, key=counts.__getitem__)
        return best if counts[best] else None

    @property
    def score_name(self) -> str:
        name = MEASURES[self.measure or FINAL]
        return name if self.measure == FINAL else f"last {name}"

    @cached_property
    def rankings(self) -> list["Task"]:
        """Itself, if it has a measure; then its runs that lack that, ranked apart by another."""
        if self.measure is None:
            return []
        rest = [Group(x.label, [run for run in x.runs if not run.is_scored_by(self.measure)]) for x in self.groups]
        return [self, *Task(self.name, [group for group in rest if group.runs]).rankings]

    @cached_property
    def standings(self) -> list[Standing]:
        """The groups that have a score, best first. Estimates go by `estimate_score`, with flagged groups last."""
        scores = {group.label: group.scores(self.measure or "") for group in self.groups}
        ranked = _ranked({label: [seeds] for label, seeds in scores.items() if len(seeds)})
        if self.measure != ESTIMATE:
            return ranked

        def place(group: Group) -> tuple[float, float]:
            trusted = [run.last("estimate_score") or 0.0 for run in group.runs if run.is_scored_by(ESTIMATE)]
            return -len(trusted) / len(group.runs), -interquartile_mean(np.array(trusted))

        groups = {group.label: group for group in self.groups}
        return sorted(ranked, key=lambda standing: place(groups[standing.label]))


def sort_into_tasks(runs: Iterable[LoggedRun]) -> list[Task]:
    tasks = _by(runs, lambda run: run.task)
    return [
        Task(name, [group for same in _by(tasks[key], lambda run: run.algorithm).values() for group in _groups(same)])
        for key, name in task_names(tasks).items()
    ]


def overall_standings(tasks: Sequence[Task]) -> list[Standing]:
    """Of the groups that have a score on every task that has any, if there are several such tasks.

    On each task, 0 is the lowest value that any run logged, and 1 the highest. Estimates play no part.
    """
    scored = [task for task in tasks if task.measure not in (None, ESTIMATE)]
    scaled: dict[str, list[np.ndarray]] = defaultdict(list)
    for task in scored:
        # Final evaluations alone would put the worst run at 0, however good it is.
        metrics = _RETURNS if task.measure == FINAL else [str(task.measure)]
        logged = np.concatenate([run.series[x][1] for run in task.runs for x in metrics if run.is_scored_by(x)])
        for label, (seeds,), _ in task.standings:
            scaled[label].append((seeds - logged.min()) / (np.ptp(logged) or 1))
    return _ranked({label: scores for label, scores in scaled.items() if len(scores) == len(scored) > 1})


def cautions(task: Task) -> Iterator[str]:
    """What could make the task's comparison mislead."""
    if early := [run.name for run in task.runs if run.steps < (run.planned_steps or 0)]:
        yield f"Short of the steps that were planned, and scored where they stopped: {', '.join(early)}."
    lengths = [max(run.steps for run in group.runs) for group in task.groups]
    if max(lengths) > _ALIKE_LENGTHS * (shortest := min(filter(None, lengths), default=max(lengths))):
        yield f"The groups trained for unlike lengths, from {shortest:,} to {max(lengths):,} steps."
    if task.runs[0].task.estimated_on:
        yield from _cautions_on_estimates(task)
    elif task.measure is None and task.own_returns:
        yield "Opposed sides have no one score, so these runs are not ranked. To rank one side, fix its opponents."
    elif task.measure is None and task.runs[0].algorithm == "sft":
        yield "These runs had no held-out rows (--eval-data), so they are not ranked."
    elif task.measure is None:
        yield "These runs logged no return or accuracy, so they are not ranked."
    elif unscored := [run.name for run in task.runs if not run.is_scored_by(task.measure)]:
        yield f"Not ranked with the others, having logged no {MEASURES[task.measure]}: {', '.join(unscored)}."
    if task.measure not in (None, FINAL) and task.runs[0].has_env:
        yield (
            f"No run has a final evaluation, so they are ranked by their {task.score_name}. "
            "`canter resume DIR` evaluates a finished run or sweep."
        )
    if tied := [run.name for run in task.runs if run.is_all_tied]:
        yield f"Every group of completions was tied, so the rewards taught nothing: {', '.join(tied)}."
    if cut := [run.name for run in task.runs if run.last("final_cut_off")]:
        yield f"Episodes of the final evaluation were cut off before they ended: {', '.join(cut)}."
    if task.runs[0].task.variant is None and len(task.runs) > 1:
        yield "These runs are from before an env's arguments were recorded, and are compared by its name alone."
    if twice := [group.label for group in task.groups if len({run.seed for run in group.runs}) < len(group.runs)]:
        yield f"A seed is repeated, so the runs are not independent and the intervals too narrow: {', '.join(twice)}."
    if any(1 < len(scores[0]) < _FEW_RUNS for ranking in task.rankings for _, scores, _ in ranking.standings):
        yield f"With fewer than {_FEW_RUNS} runs in a group, a bootstrap interval is much narrower than it should be."


def _cautions_on_estimates(task: Task) -> Iterator[str]:
    if flagged := [run.name for run in task.runs if run.is_flagged]:
        yield f"Not ranked, being far from the data or having too few held-out episodes: {', '.join(flagged)}."
    if trusted := [run for run in task.runs if run.is_scored_by(ESTIMATE)]:
        widths = [(run.last("estimate_high") or 0) - (run.last("estimate_low") or 0) for run in trusted]
        margin = float(f"{np.median(widths) / 2:.2g}")
        yield (
            f"The log's own value is {trusted[0].last('estimate_logged_value') or 0:,.6g}. Groups are in order of "
            "their estimate less its standard error. The intervals show only the spread of seeds: the log leaves each "
            f"estimate uncertain by about {margin:,.7g} more, and the first of several is likely a little high."
        )


def _ranked(scores: dict[str, list[np.ndarray]]) -> list[Standing]:
    return sorted((Standing(label, own, iqm(own)) for label, own in scores.items()), key=lambda x: -x.iqm.value)


def _groups(runs: list[LoggedRun]) -> list[Group]:
    """Of one algorithm. A label names only the settings that it takes to tell the groups apart."""
    telling: list[str] = []

    def split(keys: list[str]) -> dict[tuple[str, ...], list[LoggedRun]]:
        return _by(runs, lambda run: tuple(f"{key}={run.settings.get(key, 'unset')}" for key in keys))

    # The length comes last: rounded up to whole iterations, it differs whenever n_steps or n_envs does.
    for key in sorted(dict.fromkeys(key for run in runs for key in run.settings), key=_LENGTHS.__contains__):
        if len(split([*telling, key])) > len(split(telling)):
            telling.append(key)
    return [
        Group(" ".join([runs[0].algorithm, *words]), sorted(seeds, key=lambda run: run.seed))
        for words, seeds in split(telling).items()
    ]


def _by(runs: Iterable[LoggedRun], key: Callable[[LoggedRun], Key]) -> dict[Key, list[LoggedRun]]:
    found = defaultdict(list)
    for run in runs:
        found[key(run)].append(run)
    return found


def _thinned(series: np.ndarray) -> np.ndarray:
    """A language model logs every batch, which is more, and noisier, than a plot can show."""
    if series.shape[1] <= _MOST_POINTS:
        return series
    return np.array([(part[0, -1], part[1].mean()) for part in np.array_split(series, _MOST_POINTS, axis=1)]).T

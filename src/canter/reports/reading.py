"""Finding run folders, and reading each one's metrics as series."""

import json
import math
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from canter.config.implied import IMPLIED_CONFIG
from canter.config.paths import user_path
from canter.errors import CheckpointError
from canter.llm.config import CONFIGS
from canter.reports.tasks import TaskKey, completed
from canter.runs.folder import METRICS, RUN, RunFolder
from canter.runs.samples import Sample, read_samples

FINAL_METRIC = re.compile(
    r"final_(?:mean_reward|mean_length|episodes|cut_off|success_rate|(?:info|team_return|agent_return)/.*)", re.DOTALL
)
ESTIMATE, LIKELIHOOD = "estimate_value", "eval_log_likelihood"
_ESTIMATED = re.compile(r"estimate_(?:value|low|high|gain.*|doubly_robust|score)")
# Sums and axes of larger values overflow.
_LARGEST_VALUE = 1e300


@dataclass(frozen=True, eq=False)
class LoggedRun:
    """One run as read from its folder.

    `settings` is the config, and how it was trained, as text. Each of `series` is `[step or value, row]`.
    """

    name: str
    algorithm: str
    task: TaskKey
    has_env: bool
    seed: int
    settings: dict[str, str]
    series: dict[str, np.ndarray]
    step_unit: str
    steps: int
    planned_steps: int | None
    evaluates_in_given_env: bool = False
    samples: Sequence[Sample] = ()

    def is_scored_by(self, metric: str) -> bool:
        """A return in another env is no score on this task, nor is an estimate that the log cannot vouch for."""
        if metric == ESTIMATE:
            return metric in self.series and bool(self.task.estimated_on) and not self.is_flagged
        return metric in self.series and not (metric == "eval_mean_reward" and self.evaluates_in_given_env)

    @property
    def is_flagged(self) -> bool:
        """Whether its last estimate had a doubt: it is far from the data, or the episodes are too few."""
        return bool(self.task.estimated_on) and not self.last("estimate_trusted")

    @property
    def is_all_tied(self) -> bool:
        return "tied_fraction" in self.series and bool(self.series["tied_fraction"][1].min() == 1)

    def last(self, metric: str) -> float | None:
        return float(self.series[metric][1, -1]) if metric in self.series else None


def read_runs(paths: Sequence[Path], leave_out: Callable[[str], object] = warnings.warn) -> list[LoggedRun]:
    """Find and read the run folders under these paths.

    Each path is a run folder, or has some at any depth under it. A run that is reached twice counts once.

    `leave_out` is told of each run that cannot be read, and each path that has none. If no run is left, that is raised.
    """
    folders, runs, problems = dict[Path, None](), list[LoggedRun](), list[str]()
    for path in (user_path(path) for path in paths):
        if not path.exists():
            raise CheckpointError(f"{path} is not a folder. Give run folders, or a folder that holds some.")
        # A hidden folder under it holds a write in progress, or an editor's copies.
        files = [file for name in (RUN, METRICS) for file in path.rglob(name)]
        found = [file for file in files if not any(x.startswith(".") for x in file.relative_to(path).parts)]
        if not found:
            problems.append(f"There is no run in {path}: neither it nor a folder under it has a {RUN}.")
        folders |= {file.parent.resolve(): None for file in sorted(found)}
    root = os.path.commonpath([folder.parent for folder in folders] or [Path()])
    for folder in folders:
        name = str(folder.relative_to(root))
        try:
            runs.append(_read(RunFolder(folder), name, problems))
        except (CheckpointError, OSError, OverflowError) as error:
            problems.append(f"{name} is left out: {error}")
    problems = [_printable(problem) for problem in problems]
    if not any(run.series for run in runs):
        raise CheckpointError(
            "\n".join(problems) or f"No run in {', '.join(map(str, paths))} has logged any metrics yet."
        )
    for problem in problems:
        leave_out(problem)
    _add_implied_keys(runs)
    _round_lengths(runs)
    return runs


def _add_implied_keys(runs: list[LoggedRun]) -> None:
    """A run from before a key existed equals a later one that has the value which it trained with."""
    keys = {(run.algorithm, key) for run in runs for key in run.settings}
    for run in runs:
        implied = CONFIGS[run.algorithm].all_implied() if run.algorithm in CONFIGS else IMPLIED_CONFIG
        for key, value in implied.items():
            if (run.algorithm, key) in keys:
                run.settings.setdefault(key, _as_text(value))


def _round_lengths(runs: list[LoggedRun]) -> None:
    """Older runs stored their length rounded up to whole iterations, which is what a finished run has reached."""
    keys = [(run.algorithm, frozenset(run.settings.items())) for run in runs]
    reached = {key: run.steps for key, run in zip(keys, runs, strict=True) if 0 < (run.planned_steps or 0) <= run.steps}
    for key, run in zip(keys, runs, strict=True):
        if key in reached and "total_timesteps" in run.settings:
            run.settings["total_timesteps"] = str(reached[key])


def _read(folder: RunFolder, name: str, problems: list[str]) -> LoggedRun:
    (facts, config), rows = folder.read_description(), folder.read_metrics()
    facts, steps = completed(facts, folder), int(max((row["step"] for row in rows), default=0))
    points: dict[str, dict[float, float]] = defaultdict(dict)
    for row in rows:
        for metric, value in row.items():
            if _LARGEST_VALUE < abs(value) < math.inf:
                raise OverflowError(f"its {metric} is over {_LARGEST_VALUE:g} in size.")
            if metric == "estimate_basis" or (_ESTIMATED.fullmatch(metric) and not row.get("estimate_trusted")):
                continue
            if facts.opposed and metric.endswith("mean_reward"):
                continue
            # A final evaluation says nothing of a run that has since been trained further.
            if (
                metric != "step"
                and math.isfinite(value)
                and (not FINAL_METRIC.fullmatch(metric) or row["step"] == steps)
            ):
                points[_printable(metric)][row["step"]] = value
    if facts.algorithm == "sft" and "eval_loss" in points:  # Runs are ranked by what should rise.
        points[LIKELIHOOD] = {step: -loss for step, loss in points["eval_loss"].items()}
    online = facts.online if facts.dataset else True
    how = {"online": online} if facts.dataset and online is not None else {}
    config |= {"total_timesteps": facts.planned_steps} if facts.planned_steps else {}
    settings = config | facts.inferred | how | ({"loop": facts.loop} if facts.loop and online else {})
    arguments = facts.env_setup.get("env_kwargs")
    settings |= {f"env.{key}": value for key, value in arguments.items()} if isinstance(arguments, dict) else {}
    if origin := facts.init_from:  # Not by its path, since each seed may start from a run of its own.
        settings["init_from"] = f"{origin.get('algorithm')} at step {origin.get('step')}"
    if teacher := facts.teacher:
        settings["teacher"] = f"{teacher.get('algorithm')} at step {teacher.get('step')}"
    planned = config.get("total_timesteps") or config.get("total_steps")
    task = TaskKey.of(facts)._replace(estimated_on=None if facts.env or facts.evaluated_in else _estimated_on(rows))
    if isinstance(config.get("teams"), dict):
        task = task._replace(sides=_sides(config["teams"], config.get("opponents")))
    return LoggedRun(
        name=_printable(name),
        algorithm=_printable(facts.algorithm),
        task=TaskKey(*(text and _printable(text) for text in task)),  # type: ignore[arg-type]
        has_env=bool(facts.env),
        seed=facts.seed,
        settings={_printable(key): _printable(_as_text(value)) for key, value in settings.items()},
        series={metric: np.array(sorted(values.items()), float).T for metric, values in points.items()},
        step_unit="env steps" if facts.env and not facts.dataset else "steps",
        steps=steps,
        planned_steps=planned if isinstance(planned, int) else None,
        evaluates_in_given_env=facts.evaluates_in_given_env,
        samples=() if facts.model is None else _samples(folder, name, problems),
    )


def _samples(folder: RunFolder, name: str, problems: list[str]) -> list[Sample]:
    try:
        return read_samples(folder)
    except CheckpointError as error:
        problems.append(f"The completions of {name} are left out: {error}")
        return []


def _sides(teams: Mapping[str, object], opponents: object) -> str:
    """One team's return says nothing of another's, or of its own against other opponents."""
    fixed = opponents if isinstance(opponents, dict) else {}
    learners = " and ".join(name for name in teams if name not in fixed)
    return learners + (f" against {', '.join(f'{name}={who}' for name, who in fixed.items())}" if fixed else "")


def _estimated_on(rows: Sequence[Mapping[str, float]]) -> str | None:
    """Of the run's last estimate."""
    keys = [f"estimate_{name}" for name in ("gamma", "episodes", "basis")]
    for row in reversed(rows):
        if all(key in row for key in keys):
            return "estimated at gamma {:g} on {:,.0f} held-out episodes (basis {:.0f})".format(*map(row.get, keys))
    return None


def _printable(text: str) -> str:
    """A file's name that is not UTF-8 is decoded to surrogates, which can be neither printed nor drawn."""
    return text.encode(errors="replace").decode()


def _as_text(value: object) -> str:
    if isinstance(value, dict) and value.keys() == {"start", "end", "fraction", "shape"}:
        over = "" if value["fraction"] == 1 else f" over {value['fraction']}"
        shape = "" if value["shape"] == "linear" else f" ({value['shape']})"
        return f"{value['start']} to {value['end']}{over}{shape}"
    value = int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e15 else value
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

"""Finding run folders, and reading each one's metrics as series."""

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from canter.config.paths import user_path
from canter.errors import CheckpointError
from canter.runs.folder import RUN, Facts, RunFolder


@dataclass(frozen=True, eq=False)
class LoggedRun:
    """`settings` is the config, and the kind of loop, as text. Each of `series` is `[step or value, row]`."""

    name: str
    algorithm: str
    task: str
    data_fingerprint: str | None
    seed: int
    settings: dict[str, str]
    series: dict[str, np.ndarray]
    step_unit: str
    steps: int
    planned_steps: int | None

    def last(self, metric: str) -> float | None:
        return float(self.series[metric][1, -1]) if metric in self.series else None


def read_runs(paths: Sequence[Path]) -> list[LoggedRun]:
    """Each path is a run folder, or has some at any depth under it. A run that is reached twice counts once."""
    folders: dict[Path, None] = {}
    for path in (user_path(path) for path in paths):
        if not path.is_dir():
            raise CheckpointError(f"{path} is not a folder. Give run folders, or a folder that holds some.")
        # A hidden folder under it holds a write in progress, or an editor's copies.
        found = [file for file in path.rglob(RUN) if not any(x.startswith(".") for x in file.relative_to(path).parts)]
        if not found:
            raise CheckpointError(f"There is no run in {path}: neither it nor a folder under it has a {RUN}.")
        folders |= {file.parent.resolve(): None for file in sorted(found)}
    root = os.path.commonpath([folder.parent for folder in folders])
    runs = [_read(RunFolder(folder), str(folder.relative_to(root))) for folder in folders]
    if not any(run.series for run in runs):
        raise CheckpointError(f"No run in {', '.join(map(str, paths))} has logged any metrics yet.")
    return _told_apart(runs)


def _told_apart(runs: list[LoggedRun]) -> list[LoggedRun]:
    """Runs on different data are on different tasks, even if the data's names are the same."""
    data = Counter(task for task, _ in {(run.task, run.data_fingerprint) for run in runs if run.data_fingerprint})
    return [
        replace(run, task=f"{run.task} (data {run.data_fingerprint or 'unknown'})") if data[run.task] > 1 else run
        for run in runs
    ]


def _read(folder: RunFolder, name: str) -> LoggedRun:
    (facts, config), rows = folder.read_description(), folder.read_metrics()
    points: dict[str, dict[float, float]] = defaultdict(dict)
    for row in rows:
        for metric, value in row.items():
            if metric != "step" and math.isfinite(value):
                points[metric][row["step"]] = value
    settings = config | ({"loop": facts.loop} if facts.loop and not facts.dataset else {})
    planned = config.get("total_timesteps") or config.get("total_steps")
    return LoggedRun(
        name=name,
        algorithm=facts.algorithm,
        task=_task_of(facts),
        data_fingerprint=facts.data_fingerprint,
        seed=facts.seed,
        settings={key: _as_text(value) for key, value in settings.items()},
        series={metric: np.array(sorted(values.items()), float).T for metric, values in points.items()},
        step_unit="env steps" if facts.env and not facts.dataset else "steps",
        steps=int(max((row["step"] for row in rows), default=0)),
        planned_steps=planned if isinstance(planned, int) else None,
    )


def _task_of(facts: Facts) -> str:
    if facts.model is not None:  # DPO and GRPO learn from different data, and share no score.
        return f"{facts.algorithm} of {facts.model or 'a model'}"
    return ", ".join(filter(None, [facts.env, facts.dataset and f"dataset {facts.dataset}"]))


def _as_text(value: object) -> str:
    if isinstance(value, dict) and value.keys() == {"start", "end", "fraction", "shape"}:
        over = "" if value["fraction"] == 1 else f" over {value['fraction']}"
        shape = "" if value["shape"] == "linear" else f" ({value['shape']})"
        return f"{value['start']} to {value['end']}{over}{shape}"
    value = int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e15 else value
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

"""Rewrites the tables in reference/evidence.md from the convergence records. The rest is written by hand."""

from canter.algorithms.registry import ALGORITHMS
from canter.runs.status import LANGUAGE_ALGORITHMS, TaskRecord, read_record, status_of
from docs.generate.markdown import table
from docs.generate.parts import with_parts

PAGE = "reference/evidence.md"


def _shown(task: TaskRecord, score: float) -> str:
    """A score, with a decimal where rounding to a whole number could hide a failure."""
    return f"{score:.1f}" if abs(task.score_to_reach) < 20 else str(round(score))


def _title(task: TaskRecord) -> str:
    return (
        "raw " * task.raw
        + task.env
        + (f", {task.dataset.partition(':')[0]} data" if task.dataset else "")
        + ", speeds hidden" * bool(task.config.get("teacher_obs"))
        + "".join(f", `{key}={task.config[key]}`" for key in task.shrunk)
    )


def _records(on_datasets: bool) -> str:
    rows = [
        [
            f"`{name}`",
            _title(task),
            f"{task.steps:,}",
            _shown(task, task.score_to_reach),
            _shown(task, task.mean),
            ", ".join(_shown(task, score) for score in task.scores),
            *(_shown(task, score) for score in task.controls.values()),
            "; ".join(f"{label}: {_shown(task, score)}" for label, score in task.ablations.items()),
            "yes" if task.passes and task.counts else "no",
        ]
        for name in ALGORITHMS
        for task in read_record(name)
        if bool(task.dataset) == on_datasets
    ]
    length = "Updates" if on_datasets else "Env steps"
    header = ["Algorithm", "Task", length, "To reach", "Mean", "Seeds", "Random", "Constant", "Ablation", "Passes"]
    return table(header, rows)


def in_envs() -> str:
    return _records(on_datasets=False)


def on_datasets() -> str:
    return _records(on_datasets=True)


def going_online() -> str:
    (task,) = (task for task in read_record("calql") if task.online)
    stages = [f"{task.online_steps * stage // (len(task.online) - 1):,}" for stage in range(len(task.online))]
    curves = {"calql": task.online} | task.online_beside
    rows = [[f"`{name}`", *(f"{x:.1f}" for x in curve)] for name, curve in curves.items()]
    return table(["Env steps online", *stages], rows)


def language_models() -> str:
    tasks = {name: task for name in LANGUAGE_ALGORITHMS for task in read_record(name)}
    rows = [
        [
            f"`{name}`",
            f"{task.steps:,}",
            f"{task.score_to_reach:.0%}",
            ", ".join(f"{score:.1%}" for score in task.scores),
            f"{task.standard_errors_clear:.1f}",
            status_of([task]),
        ]
        for name, task in tasks.items()
    ]
    controls = [task.ablations | task.controls for task in tasks.values()]
    by_control = [[label, *(f"{scores[label]:.1%}" for scores in controls)] for label in controls[0]]
    return "\n\n".join(
        [
            table(["Trainer", "Steps", "To reach", "Seeds", "Standard errors above the controls", "Status"], rows),
            table(["Control", *(f"`{name}`" for name in tasks)], by_control),
        ]
    )


def pages() -> dict[str, str]:
    return {PAGE: with_parts(PAGE, in_envs, on_datasets, going_online, language_models)}

"""Training each task's seeds with the shipped preset, and writing the record."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from canter.algorithms.registry import algorithm_named, configure, preset_timesteps
from canter.config.kinds import as_plain
from canter.runs.status import TaskRecord, interquartile_mean
from canter.trainer import Trainer
from canter.validation.datasets import ORIGINS, Datasets
from canter.validation.records import Result, fingerprint, kept_result, summarise, versions, write_record
from canter.validation.tasks import TASKS, Task

_EVALUATION_SEED = 1_000_000
_LIBRARIES = ("jax", "equinox", "optax", "numpy", "gymnasium")


def validate(
    algorithm: str, work: Path, report: Callable[[str], None], env_workers: int | None, data: Path | None = None
) -> list[TaskRecord]:
    """Finished seeds are kept in `work`, so a stopped run goes on, and processes that share it split the seeds.

    Without `data`, tasks on public datasets are left out, and so the record is not written.
    """
    name, datasets = algorithm_named(algorithm).name, Datasets(work, data)
    tasks = [task for task in TASKS[name] if task.dataset is None or datasets.can_get(task.dataset)]
    jobs = [(who, task, seed) for task in tasks for who in (name, *task.beside) for seed in range(task.seeds)]
    results: dict[tuple[str, Task, int], Any] = {}
    work.mkdir(parents=True, exist_ok=True)
    for waits in (False, True):
        for who, task, seed in (job for job in jobs if job not in results):
            facts = task, preset_config(who, task), preset_timesteps(who, task.env), _versions(task)
            path = work / f"{who}-{task.env.replace('/', '-')}-{seed}-{fingerprint(*facts)}.json"
            dataset = task.dataset and datasets.get(task.dataset)
            if result := kept_result(path, functools.partial(_run_seed, who, task, seed, dataset, env_workers), waits):
                results[who, task, seed] = result
                report(f"{who} on {task.title}, seed {seed}: {result['score']:.1f}")

    def summary(task: Task) -> TaskRecord:
        found = {who: [results[who, task, seed] for seed in range(task.seeds)] for who in (name, *task.beside)}
        return summarise(
            found[name],
            env=task.env,
            score_to_reach=task.score,
            episodes=task.episodes,
            config=preset_config(name, task),
            versions=_versions(task),
            dataset=task.dataset and f"{task.dataset}: {ORIGINS[task.dataset]}",
            beside={who: float(interquartile_mean([x["score"] for x in found[who]])) for who in task.beside},
        )

    record = [summary(task) for task in tasks]
    if len(record) == len(TASKS[name]):
        write_record(name, record)
    else:
        report("The record was not written: tasks on public datasets were left out. Give their folder as --data.")
    return record


def preset_config(name: str, task: Task) -> dict[str, Any]:
    return as_plain(configure(name, {}, task.env, None))


def _versions(task: Task) -> dict[str, str]:
    return versions([*_LIBRARIES, "ray"] if task.n_workers else _LIBRARIES)


def _run_seed(name: str, task: Task, seed: int, dataset: Any, env_workers: int | None) -> Result:
    workers: dict[str, Any] = {"n_workers": task.n_workers} if task.n_workers else {"env_workers": env_workers}
    with Trainer(name, task.env, seed=seed, dataset=dataset, **workers) as trainer:
        trainer.train()
        score = trainer.evaluate(task.episodes, _EVALUATION_SEED + seed * task.episodes).mean_reward
    return {"score": score, "steps": trainer.num_timesteps}

"""Training each task's seeds and controls, and writing the record."""

import contextlib
import functools
import statistics
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium import spaces

from canter.algorithms.registry import algorithm_named, configure, preset_timesteps
from canter.config.kinds import as_plain
from canter.envs.source import EnvSource
from canter.errors import LearningWarning, NonFiniteError
from canter.runs.status import TaskRecord
from canter.steps import Spec
from canter.trainer import Trainer
from canter.validation.behaviour import behaviour_of
from canter.validation.controls import RANDOM, untrained_scores
from canter.validation.datasets import ORIGINS, Datasets
from canter.validation.raw import REWARD_FACTOR, RawUnits
from canter.validation.records import Result, digest, kept_result, source_code, summarise, versions, write_record
from canter.validation.tasks import TASKS, Task
from canter.validation.teachers import students_env, teacher_of

_EVALUATION_SEED = 1_000_000
_ABLATION_SEEDS = 3
_LIBRARIES = ("jax", "equinox", "optax", "numpy", "gymnasium")


class _Arm(NamedTuple):
    """Runs that differ only in their seed. The algorithm's own have no `label`."""

    label: str
    algorithm: str
    config: Mapping[str, Any]
    seeds: int


def validate(
    algorithm: str, work: Path, report: Callable[[str], None], env_workers: int | None, data: Path | None = None
) -> list[TaskRecord]:
    """Finished seeds are kept in `work`, so a stopped run goes on, and processes that share it split the seeds.

    Without `data`, tasks on public datasets are left out, and so the record is not written.
    """
    name, datasets = algorithm_named(algorithm).name, Datasets(work, data)
    tasks = [task for task in TASKS[name] if task.dataset is None or datasets.can_get(task.dataset)]
    specs, behaviour = {task.title: _spec(task) for task in tasks}, functools.cache(behaviour_of)
    jobs = [(task, arm, seed) for task in tasks for arm in _arms(name, task) for seed in range(arm.seeds)]
    results: dict[tuple[str, str, int], Any] = {}
    work.mkdir(parents=True, exist_ok=True)

    def behaviour_in(task: Task, who: str) -> dict[str, float]:
        return behaviour(who, specs[task.title].action_kind == "discrete") if task.steps else {}

    for waits in (False, True):
        for task, arm, seed in (job for job in jobs if (job[0].title, job[1].label, job[2]) not in results):
            config = resolved_config(arm.algorithm, task, arm.config, specs[task.title])
            code = behaviour_in(task, arm.algorithm) or source_code()
            stamp = digest(task.title, task.episodes, _steps(arm.algorithm, task), config, code, _versions(task))
            path = work / f"{arm.algorithm}-{task.env.replace('/', '-')}-{seed}-{stamp}.json"
            sources: dict[str, Any] = {"dataset": task.dataset and datasets.get(task.dataset)}
            if task.sensors:
                sources["teacher"] = teacher_of(task, work)
            if result := kept_result(path, functools.partial(_run_seed, task, arm, seed, sources, env_workers), waits):
                results[task.title, arm.label, seed] = result
                score = "diverged" if result["score"] is None else f"{result['score']:.1f}"
                report(f"{arm.label or name} on {task.title}, seed {seed}: {score}")

    def summary(task: Task) -> TaskRecord:
        spec, arms = specs[task.title], _arms(name, task)
        controls = untrained_scores(task.env, task.episodes, _EVALUATION_SEED) if task.steps else {}
        own, *others = ([results[task.title, arm.label, seed] for seed in range(arm.seeds)] for arm in arms)
        beside = {
            arm.label: statistics.fmean(controls[RANDOM] if x["score"] is None else x["score"] for x in found)
            for arm, found in zip(arms[1:], others, strict=True)
        }
        return summarise(
            own,
            env=task.env,
            raw=task.raw,
            score_to_reach=task.score,
            episodes=task.episodes,
            config=resolved_config(name, task, task.shrunk, spec),
            shrunk=list(task.shrunk),
            sizes=(spaces.flatdim(spec.observation_space), spec.n_action_features) if task.steps else None,
            versions=_versions(task),
            behaviour=behaviour_in(task, name),
            controls=controls,
            ablations=beside if task.ablation else {},
            dataset=task.dataset and f"{task.dataset}: {ORIGINS[task.dataset]}",
            beside={} if task.ablation else beside,
        )

    record = [summary(task) for task in tasks]
    if len(record) == len(TASKS[name]):
        write_record(name, record)
    else:
        report("The record was not written: tasks on public datasets were left out. Give their folder as --data.")
    return record


def resolved_config(name: str, task: Task, config: Mapping[str, Any], spec: Spec) -> dict[str, Any]:
    return as_plain(configure(name, {**task.roles, **config}, "" if task.steps else task.env, None).sized_for(spec))


def _arms(name: str, task: Task) -> list[_Arm]:
    arms = [_Arm("", name, task.shrunk, task.seeds), *(_Arm(who, who, {}, task.seeds) for who in task.beside)]
    if ablation := task.ablation:
        config = ablation.config if ablation.algorithm else {**task.shrunk, **ablation.config}
        arms.append(_Arm(ablation.label, ablation.algorithm or name, config, min(task.seeds, _ABLATION_SEEDS)))
    return arms


def _spec(task: Task) -> Spec:
    with contextlib.closing(EnvSource(students_env(task) if task.sensors else task.env)) as source:
        return source.spec


def _steps(name: str, task: Task) -> int:
    return task.steps or preset_timesteps(name, task.env)


def _versions(task: Task) -> dict[str, str]:
    return versions([*_LIBRARIES, "ray"] if task.n_workers else _LIBRARIES)


def _run_seed(task: Task, arm: _Arm, seed: int, sources: Mapping[str, Any], env_workers: int | None) -> Result:
    """An ablation may diverge, and then has no score."""
    options: dict[str, Any] = {"n_workers": task.n_workers} if task.n_workers else {"env_workers": env_workers}
    env = students_env(task) if task.sensors else functools.partial(RawUnits, task.env) if task.raw else task.env
    config = {**task.roles, **arm.config}
    with (
        warnings.catch_warnings(action="ignore" if arm.label else "default", category=LearningWarning),
        Trainer(arm.algorithm, env, config, seed, preset=not task.steps, **sources, **options) as trainer,
    ):
        try:
            trainer.train(task.steps)
            score = trainer.evaluate(task.episodes, _EVALUATION_SEED + seed * task.episodes).mean_reward
        except NonFiniteError:
            if not (arm.label and task.ablation):
                raise
            return {"score": None, "steps": trainer.num_timesteps}
    return {"score": score / REWARD_FACTOR if task.raw else score, "steps": trainer.num_timesteps}

"""Training each task's seeds with the shipped preset, and writing the record."""

import functools
import hashlib
import json
import subprocess
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from filelock import FileLock

from canter.algorithms.registry import algorithm_named, configure, preset_timesteps
from canter.runs import status
from canter.runs.config import as_plain
from canter.runs.folder import replacing
from canter.runs.status import TaskRecord, interquartile_mean
from canter.trainer import Trainer
from canter.validation.tasks import TASKS, Task

N_SEEDS = 5
_EVALUATION_SEED = 1_000_000
_PACKAGE = Path(__file__).parents[1]


def validate(algorithm: str, work: Path, report: Callable[[str], None], env_workers: int | None) -> list[TaskRecord]:
    """Finished seeds are kept in `work`, so a stopped run goes on, and processes that share it split the seeds."""
    name = algorithm_named(algorithm).name
    jobs = [(task, seed) for task in TASKS[name] for seed in range(N_SEEDS)]
    results: dict[tuple[Task, int], dict[str, Any]] = {}
    work.mkdir(parents=True, exist_ok=True)
    for waits in (False, True):
        for task, seed in (job for job in jobs if job not in results):
            path = work / f"{name}-{task.env}-{seed}-{_fingerprint(name, task)}.json"
            try:
                lock = FileLock(path.with_suffix(".lock")).acquire(blocking=waits)
            except TimeoutError:
                continue
            with lock:
                if not path.exists():
                    result = _run_seed(name, task, seed, env_workers)
                    with replacing(path) as scratch:
                        scratch.write_text(json.dumps(result), encoding="utf-8")
            results[task, seed] = json.loads(path.read_bytes())
            report(f"{name} on {task.env}, seed {seed}: {results[task, seed]['score']:.1f}")
    record = [_summarise(name, task, [results[task, seed] for seed in range(N_SEEDS)]) for task in TASKS[name]]
    with replacing(status.RECORDS / f"{name}.json") as scratch:
        scratch.write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
    return record


def preset_config(name: str, task: Task) -> dict[str, Any]:
    return as_plain(configure(name, {}, task.env, None))


def _fingerprint(name: str, task: Task) -> str:
    """A kept seed counts only for the same config, library versions and code."""
    digest = hashlib.sha256(
        repr((task, preset_config(name, task), preset_timesteps(name, task.env), _versions())).encode()
    )
    digest.update(_source_digest())
    return digest.hexdigest()[:12]


@functools.cache
def _source_digest() -> bytes:
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(_PACKAGE.rglob("*.py")))).digest()


def _run_seed(name: str, task: Task, seed: int, env_workers: int | None) -> dict[str, Any]:
    commit, start = _commit(), time.monotonic()
    with Trainer(name, task.env, seed=seed, env_workers=env_workers) as trainer:
        trainer.train()
        score = trainer.evaluate(task.episodes, _EVALUATION_SEED + seed * task.episodes).mean_reward
    return {"score": score, "steps": trainer.num_timesteps, "seconds": time.monotonic() - start, "commit": commit}


def _summarise(name: str, task: Task, results: list[dict[str, Any]]) -> TaskRecord:
    scores = [result["score"] for result in results]
    resampled = interquartile_mean(np.random.default_rng(0).choice(scores, (10_000, len(scores))))
    low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
    return TaskRecord(
        env=task.env,
        score_to_reach=task.score,
        scores=scores,
        iqm=float(interquartile_mean(scores)),
        interval=(low, high),
        episodes=task.episodes,
        steps=results[0]["steps"],
        seconds=round(sum(result["seconds"] for result in results), 1),
        config=preset_config(name, task),
        commits=sorted({result["commit"] for result in results}),
        versions=_versions(),
    )


def _versions() -> dict[str, str]:
    return {package: version(package) for package in ("canter", "jax", "equinox", "optax", "numpy", "gymnasium")}


def _commit() -> str:
    """Marked with a plus if the package's code or presets differ from it."""

    def git(*words: str) -> str:
        return subprocess.run(["git", *words], cwd=_PACKAGE, capture_output=True, text=True, check=True).stdout.strip()

    try:
        changed = git("status", "--porcelain", "--", ".", ":!runs/records")
        return git("rev-parse", "--short=12", "HEAD") + ("+" if changed else "")
    except (OSError, subprocess.CalledProcessError):
        return "unknown"

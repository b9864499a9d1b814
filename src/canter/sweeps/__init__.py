"""`sweep`: a run for each seed at each point of a grid."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from canter.algorithms import Algorithm
from canter.data.dataset import Dataset
from canter.envs.setup import EnvSetup
from canter.runs.callback import Callback
from canter.runs.trackers.tracking import Trackers
from canter.sweeps.callbacks import Callbacks, evaluation_arguments
from canter.sweeps.plan import plan_sweep
from canter.sweeps.planner import Planner
from canter.sweeps.running import SweepMember, run_sweep, sweep_settings
from canter.trainer import Trainer


def sweep(
    algorithm: str | Algorithm | type[Algorithm],
    env: Any = None,
    config: Mapping[str, Any] | None = None,
    *,
    seeds: Iterable[int] = range(5),
    grid: Mapping[str, Iterable[Any]] | None = None,
    total_timesteps: int | None = None,
    dataset: Dataset | str | Path | None = None,
    init_from: str | Path | Trainer | None = None,
    teacher: str | Path | Trainer | None = None,
    preset: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    reset_options: Mapping[str, Any] | None = None,
    info_keys: Sequence[str] = (),
    eval_env: Any = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    eval_options: Mapping[str, Any] | None = None,
    eval_every: int | None = None,
    stop_at: float | None = None,
    callbacks: Callback | Iterable[Callback] | Callable[[], Any] = (),
    trackers: Trackers | None = None,
    log_dir: str | Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
    progress: bool | None = None,
    device: Any = None,
    checkpoint_seconds: float = 60.0,
    n_workers: int = 0,
    ray_address: str | None = None,
) -> list[SweepMember]:
    """Train each of `seeds` with each combination of the values in `grid`, and return the members in that order.

    On a JAX env or a dataset, members that differ only in seed and float hyperparameters train as one program.
    Others train one after another, or with `n_workers` as that many Ray tasks at a time. Each has a run folder in
    `log_dir`. One that fails gives a warning, and the rest go on. With `resume`, members that are already in `log_dir`
    go on from their checkpoints.

    A key "env.NAME" in `grid` varies an argument of the env. `eval_every` and `stop_at` add an `EvalCallback`. Each
    member has a copy of `callbacks`, or calls them if they are a function. The other arguments are the Trainer's.
    """
    setup = EnvSetup.of(locals())
    settings = sweep_settings(
        log_dir, overwrite, resume, progress, device, checkpoint_seconds, n_workers, ray_address, trackers
    )
    settings = dataclasses.replace(settings, callbacks=Callbacks(callbacks, evaluation_arguments(eval_every, stop_at)))
    planner = Planner(
        algorithm, env, dataset, config, total_timesteps, preset, setup, init_from, settings.members_device, teacher
    )
    return run_sweep(plan_sweep(planner, seeds, grid, bool(settings.n_workers)), settings)

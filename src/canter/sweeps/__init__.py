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
    """Train several seeds, and optionally a grid of hyperparameters, and return all the runs.

    The sweep has one run, called a member, for each seed at each combination of the grid's values. On a JAX env or a
    dataset, members that differ only in seed and float hyperparameters are vectorized into one program. Other members
    train one after another, or in parallel with `n_workers`. A member that fails gives a warning, and the rest
    continue.

    Args:
        algorithm: The algorithm's name, class or object, as for `Trainer`.
        env: The env to train in, as for `Trainer`.
        config: Hyperparameters that all members share.
        seeds: The seeds to train at each point of the grid.
        grid: The values to try for each config key, such as `{"gamma": [0.9, 0.99]}`. A key "env.NAME" varies the env's
            argument NAME. If that makes any member's env differ from the plain env, no member gets a preset.
        total_timesteps: The number of steps that each member trains. None is as for `Trainer.train`.
        dataset: Logged episodes to learn from. All members hold out the same episodes.
        init_from: A run folder, a checkpoint file or a Trainer whose weights every member starts from.
        teacher: A run folder, a checkpoint file or a Trainer whose policy "distill" imitates.
        preset: Whether to apply the env's preset hyperparameters.
        env_kwargs: Keyword arguments for making the env.
        wrappers: Wrappers to put around each env, innermost first.
        reset_options: The `options` to pass to every `reset` of the env.
        info_keys: Keys of the `info` of each episode's last step to log.
        eval_env: The env in which evaluations run. By default it is `env`.
        eval_env_kwargs: Overrides of `env_kwargs` for evaluations.
        eval_options: Overrides of `reset_options` for evaluations.
        eval_every: Give each member an `EvalCallback` that evaluates at this interval of steps.
        stop_at: Give each member an `EvalCallback` that stops it at this mean return.
        callbacks: Callbacks, of which each member gets a deep copy; or a function that makes them, which is called for
            each member.
        trackers: "mlflow", "wandb", a `Sink`, or a list of those. None keeps the trackers of a sweep that is resumed.
        log_dir: The sweep's folder, which gets a run folder for each member. With `n_workers` it is by default a new
            folder in `runs/`.
        overwrite: Whether to replace members that are already in `log_dir`.
        resume: Whether to finish the sweep in `log_dir`: finished members are loaded, and the others resume or start.
        progress: Whether to show progress, as for `Trainer`.
        device: Where to train, as for `Trainer`. It cannot be combined with `n_workers`.
        checkpoint_seconds: The time between each member's checkpoints.
        n_workers: The number of Ray tasks that train at a time, each on one CPU; 0 trains in this process.
        ray_address: The `HOST:PORT` of a Ray cluster, all of whose nodes must see `log_dir`.

    Returns:
        A `SweepMember` for each run, in the order of the grid's combinations, and within each in the order of `seeds`.

    Raises:
        InvalidHyperparameter: A key or a value is invalid, or `seeds` or `grid` repeats a value.
        CheckpointError: `log_dir` already holds these members and neither `resume` nor `overwrite` is set, or a resumed
            sweep was started with other settings.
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

"""`sweep`: a run for each seed at each point of a grid."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from canter.algorithms import Algorithm
from canter.data.dataset import Dataset
from canter.sweeps.plan import plan_sweep
from canter.sweeps.running import SweepMember, run_sweep, sweep_settings


def sweep(
    algorithm: str | Algorithm | type[Algorithm],
    env: Any = None,
    config: Mapping[str, Any] | None = None,
    *,
    seeds: Iterable[int] = range(5),
    grid: Mapping[str, Iterable[Any]] | None = None,
    total_timesteps: int | None = None,
    dataset: Dataset | str | Path | None = None,
    preset: bool = True,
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
    go on from their checkpoints. The other arguments are the Trainer's.
    """
    settings = sweep_settings(log_dir, overwrite, resume, progress, device, checkpoint_seconds, n_workers, ray_address)
    plan = plan_sweep(algorithm, env, dataset, config, seeds, grid, total_timesteps, bool(settings.n_workers), preset)
    return run_sweep(plan, settings)

"""`sweep`: a run for each seed at each point of a grid."""

import contextlib
import itertools
import json
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax

from canter.algorithms import Algorithm
from canter.algorithms.registry import algorithm_class, check_fit, check_sources
from canter.config.kinds import CountOrZero, LargeCount, NonNegative, Seed, as_plain, check_keys, field_kinds, parse
from canter.config.paths import user_path
from canter.data.dataset import Dataset
from canter.data.loading import as_dataset
from canter.envs.source import EnvSource
from canter.errors import CheckpointError, EnvError, InvalidHyperparameter, NonFiniteError, RlError
from canter.runs.folder import RunFolder, unused_folder
from canter.trainer import Trainer, configured_for
from canter.training.backend import find_device
from canter.training.driver import closing_metrics
from canter.training.ray.cluster import check_ray
from canter.training.ray.tasks import run_as_tasks
from canter.training.stack_driver import StackDriver

# Each member with a folder keeps two files open, and a process is usually allowed 1,024.
MOST_FOLDERS_AT_ONCE = 256
_LONGEST_LABEL = 32


@dataclass(frozen=True, kw_only=True)
class SweepMember:
    """One run of a sweep. `config` is resolved, with every key. If it failed, it has an `error` and no `trainer`."""

    seed: int
    config: dict[str, Any]
    metrics: dict[str, float]
    trainer: Trainer | None
    error: RlError | None
    log_dir: Path | None


class _Planned(NamedTuple):
    name: str
    algorithm: Algorithm
    budget: int | None
    seed: int
    folder: Path | None = None


class _Outcome(NamedTuple):
    metrics: dict[str, float]
    error: RlError | None
    trainer: Trainer | None = None


def sweep(
    algorithm: str | Algorithm | type[Algorithm],
    env: Any = None,
    config: Mapping[str, Any] | None = None,
    *,
    seeds: Iterable[int] = range(5),
    grid: Mapping[str, Iterable[Any]] | None = None,
    total_timesteps: int | None = None,
    dataset: Dataset | str | Path | None = None,
    log_dir: str | Path | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
    device: Any = None,
    checkpoint_seconds: float = 60.0,
    n_workers: int = 0,
    ray_address: str | None = None,
) -> list[SweepMember]:
    """Train each of `seeds` with each combination of the values in `grid`, and return the members in that order.

    On a JAX env or a dataset, members that differ only in seed and real-valued keys train as one compiled program.
    Others train one after another, or with `n_workers` as that many Ray tasks at a time. Each has a run folder in
    `log_dir`. One that fails gives a warning, and the rest go on. The other arguments are the Trainer's.
    """
    n_workers, ray_address = parse("n_workers", n_workers, CountOrZero), parse("ray_address", ray_address, str | None)
    if n_workers or ray_address is not None:
        check_ray(n_workers, ray_address)
    if n_workers and device is not None:
        raise InvalidHyperparameter("device was given with n_workers, but Ray tasks train on their CPUs.")
    find_device(device)
    dataset = None if dataset is None else as_dataset(dataset)
    with contextlib.nullcontext() if env is None else contextlib.closing(EnvSource(env)) as source:
        planned = _plan(algorithm, source, config, _seeds(seeds), grid, total_timesteps)
        for member in planned:
            check_sources(member.algorithm, source is not None, dataset is not None)
        if source:
            check_fit(planned[0].algorithm, source.spec)
        env = source.recipe() if source and n_workers and source.is_registered_here else env
        can_stack = dataset is not None or bool(source and source.jax_env)
    if n_workers and log_dir is None:  # Tasks hand their results over in their folders.
        log_dir = unused_folder("sweep", planned[0].algorithm.name)
    if log_dir is not None:
        planned = [member._replace(folder=user_path(log_dir).absolute() / member.name) for member in planned]
    for member in planned:
        if member.folder and not (overwrite and member.folder.is_dir()):  # What is taken is found before any training.
            RunFolder(member.folder).claim(overwrite=False)

    options = {
        "env": env,
        "dataset": dataset,
        "overwrite": overwrite,
        "progress": parse("progress", progress, bool | None),
        "device": device,
        "checkpoint_seconds": parse("checkpoint_seconds", checkpoint_seconds, NonNegative),
    }
    groups = _groups(planned, dataset is not None) if can_stack else [[member] for member in planned]
    found = (
        _train_on_ray(groups, options, n_workers, ray_address) if n_workers else (_train(g, options) for g in groups)
    )
    outcomes = dict(zip((x.name for x in itertools.chain(*groups)), itertools.chain(*found), strict=True))
    errors = {name: outcome.error for name, outcome in outcomes.items() if outcome.error}
    if len(errors) == len(planned) and not any(isinstance(x, EnvError | NonFiniteError) for x in errors.values()):
        raise errors[planned[0].name]  # It is the call that is at fault.
    for name, error in errors.items():
        warnings.warn(f"The sweep's member {name} failed: {error}", stacklevel=2)
    return [_record(member, outcomes[member.name]) for member in planned]


def _seeds(seeds: Any) -> list[int]:
    return [parse("Each seed", seed, Seed) for seed in _listed("seeds", seeds)]


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable) or not (listed := list(values)):
        raise InvalidHyperparameter(f"{name} must list one or more values, got {values!r}.")
    return listed


def _plan(
    algorithm: Any, source: EnvSource | None, config: Any, seeds: list[int], grid: Any, total_timesteps: int | None
) -> list[_Planned]:
    cls, config, grid = algorithm_class(algorithm), {} if config is None else config, {} if grid is None else grid
    if not isinstance(grid, Mapping):
        raise InvalidHyperparameter(f"grid must map config keys to lists of values, got {grid!r}.")
    for keys in (config, grid):
        check_keys(keys, [*field_kinds(cls), "total_timesteps"], cls.name)
    config = {**config} if total_timesteps is None else {**config, "total_timesteps": total_timesteps}
    planned = []
    for point in itertools.product(*(enumerate(_listed(f"The grid's {key}", grid[key])) for key in grid)):
        keys = config | {key: value for key, (_, value) in zip(grid, point, strict=True)}
        budget = parse("total_timesteps", keys.pop("total_timesteps", None), LargeCount | None)
        configured = configured_for(algorithm, keys, source)
        plain = as_plain(configured) | {"total_timesteps": budget}
        labels = [f"{key}={_label(plain[key], place)}" for key, (place, _) in zip(grid, point, strict=True)]
        planned += [_Planned(",".join([*labels, f"seed={seed}"]), configured, budget, seed) for seed in seeds]
    if repeated := [name for name, times in Counter(member.name for member in planned).items() if times > 1]:
        raise InvalidHyperparameter(f"seeds and grid must not repeat a value, but they give {repeated[0]} twice.")
    return planned


def _label(value: Any, place: int) -> str:
    """A value as part of a folder's name; or if it has no short form, its place in the grid."""
    text = re.sub(r"[^\w.+-]+", "_", json.dumps(value)).strip("_")
    return text if 0 < len(text) <= _LONGEST_LABEL and not isinstance(value, Mapping) else f"#{place}"


def _groups(planned: list[_Planned], has_dataset: bool) -> list[list[_Planned]]:
    """Those that one program can train. A dataset is stored with its discounted returns, which depend on gamma."""
    alike: dict[Any, list[_Planned]] = {}
    for member in planned:
        key = jax.tree.structure(member.algorithm), member.budget, has_dataset and member.algorithm.gamma
        alike.setdefault(key, []).append(member)
    most = MOST_FOLDERS_AT_ONCE if planned[0].folder else len(planned)
    return [group[start : start + most] for group in alike.values() for start in range(0, len(group), most)]


def _train(group: Sequence[_Planned], options: dict[str, Any]) -> list[_Outcome]:
    outcomes: list[_Outcome] = []
    while len(outcomes) < len(group):
        first, *rest = group[len(outcomes) :]
        stacks = False
        try:
            keys = {"total_timesteps": first.budget}
            with Trainer(first.algorithm, config=keys, seed=first.seed, log_dir=first.folder, **options) as trainer:
                stacks = bool(rest) and trainer._run.can_be_stacked
                if stacks:
                    twins = [trainer._twin(x.algorithm, x.seed, x.folder, options["overwrite"]) for x in rest]
                    results = zip(_train_together([trainer, *twins]), [trainer, *twins], strict=True)
                    outcomes += [_Outcome(*result, member) for result, member in results]
                else:
                    outcomes.append(_Outcome(trainer.train(), None, trainer))
        except RlError as error:
            outcomes += [_Outcome({}, error)] * (1 + stacks * len(rest))
    return outcomes


def _train_together(twins: Sequence[Trainer]) -> list[tuple[dict[str, float], RlError | None]]:
    """What `train()` does for each, as one program. Returns each one's metrics and error."""
    (n_iterations,) = {trainer._prepare(None, None) for trainer in twins}
    runs, folders = [x._run for x in twins], [x._options.folder for x in twins if x._options.folder]
    driver = StackDriver(runs, folders, twins[0]._options, n_iterations)
    return driver.drive(lambda index: closing_metrics(runs[index], twins[index]))


def _train_on_ray(
    groups: list[list[_Planned]], options: dict[str, Any], n_workers: int, address: str | None
) -> list[list[_Outcome]]:
    assert groups[0][0].folder
    parent = groups[0][0].folder.parent
    shared = options | {"progress": False, "env_workers": 0}
    try:
        found = run_as_tasks(_train_in_task, groups, shared, n_workers, address)
    except (KeyboardInterrupt, SystemExit):
        advice = "To go on with one: canter resume DIR, with --env for an env of your own and any --dataset"
        print(f"The runs that had started are in {parent}. {advice}", file=sys.stderr)
        raise
    return [
        [_Outcome({}, result)] * len(group)
        if isinstance(result, RlError)
        else [_loaded(member, outcome, options) for member, outcome in zip(group, result, strict=True)]
        for group, result in zip(groups, found, strict=True)
    ]


def _train_in_task(group: Sequence[_Planned], options: dict[str, Any]) -> list[_Outcome]:
    if not (group[0].folder and group[0].folder.is_dir()):
        raise CheckpointError(f"A Ray task cannot see {group[0].folder}. Give a log_dir that all nodes share.")
    return [outcome._replace(trainer=None) for outcome in _train(group, options)]


def _loaded(member: _Planned, outcome: _Outcome, options: dict[str, Any]) -> _Outcome:
    if outcome.error or not member.folder:
        return outcome
    trainer = Trainer.from_checkpoint(member.folder, options["env"], member.algorithm, options["dataset"])
    trainer.close()
    return outcome._replace(trainer=trainer)


def _record(member: _Planned, outcome: _Outcome) -> SweepMember:
    return SweepMember(
        seed=member.seed,
        config=outcome.trainer.config if outcome.trainer else as_plain(member.algorithm),
        metrics=outcome.metrics,
        trainer=None if outcome.error else outcome.trainer,
        error=outcome.error,
        log_dir=member.folder,
    )

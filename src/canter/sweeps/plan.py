"""A sweep's members, and `sweep.json`, which lists them so that one command can finish the sweep."""

import contextlib
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from canter.algorithms import Algorithm
from canter.algorithms.registry import algorithm_class, algorithm_named, check_fit, check_sources
from canter.config.implied import with_implied
from canter.config.kinds import LargeCount, Seed, as_plain, check_keys, field_kinds, own_keys, parse
from canter.data.dataset import Dataset, fingerprint
from canter.data.loading import as_dataset
from canter.envs.source import EnvSource
from canter.errors import CheckpointError, InvalidHyperparameter
from canter.runs.folder import SWEEP, shown
from canter.runs.writing import write_json
from canter.steps import Spec
from canter.training.configuring import configured_for, inferred_keys
from canter.training.member import env_to_go_on_in

SWEEP_VERSION = 1
_LONGEST_LABEL = 32


class Planned(NamedTuple):
    """One member. Its `name` is that of its folder. `inferred` are the keys that followed from the number of envs."""

    name: str
    algorithm: Algorithm
    budget: int | None
    seed: int
    inferred: Sequence[str] = ()


class _StoredMember(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(pattern=r"\A([\w.+#=-]+,)*seed=\d+\Z")]
    config: dict[str, Any]
    total_timesteps: int | None
    seed: int
    inferred: list[str] = []


class Subject(msgspec.Struct, kw_only=True):
    """What all members have in common. `episodes` are those that the command evaluates each on.

    `chosen` are the config keys that the user set. An older sweep has neither those nor an `env_variant`.
    """

    version: int = SWEEP_VERSION
    algorithm: str
    env: str | None
    env_id: str | None
    env_variant: str | None = None
    dataset: str | None
    data_fingerprint: str | None
    episodes: int | None = None
    chosen: list[str] = []
    preset: bool = True


class Plan(NamedTuple):
    """`can_stack` says whether members may be able to train as one program."""

    members: list[Planned]
    subject: Subject
    env: Any
    dataset: Dataset | None
    can_stack: bool

    def write(self, folder: Path) -> None:
        members = [_StoredMember(x.name, as_plain(x.algorithm), x.budget, x.seed, [*x.inferred]) for x in self.members]
        write_json(folder / SWEEP, msgspec.to_builtins(self.subject) | {"members": msgspec.to_builtins(members)})


def plan_sweep(
    algorithm: Any,
    env: Any,
    dataset: Any,
    config: Any,
    seeds: Any,
    grid: Any,
    budget: int | None,
    for_ray: bool,
    preset: bool,
) -> Plan:
    seeds = [parse("Each seed", seed, Seed) for seed in _listed("seeds", seeds)]
    plan = _checked(
        lambda source: _members(algorithm, source, config, seeds, grid, budget, preset), env, dataset, for_ray
    )
    plan.subject.preset = parse("preset", preset, bool)
    plan.subject.chosen = _chosen(algorithm, [*(config or ()), *(grid or ())])
    return plan


def read_plan(folder: Path, env: Any, dataset: Any, for_ray: bool) -> Plan:
    """The sweep that was started in `folder`. An env of the user's own, and a dataset, must be given again."""
    was, stored = read_sweep_file(folder)
    if any(own_keys(member.config) for member in stored):
        raise CheckpointError("This sweep has code of your own in its config. Call sweep again, with resume=True.")
    env = env_to_go_on_in("sweep", was, env, dataset)
    cls = algorithm_named(was.algorithm)
    for member in stored:
        check_keys(member.config, field_kinds(cls), cls.name)
    members = [
        Planned(x.name, cls(**with_implied(x.config, field_kinds(cls))), x.total_timesteps, x.seed, x.inferred)
        for x in stored
    ]
    plan = _checked(lambda _: members, env, dataset, for_ray)
    plan.subject.episodes, plan.subject.chosen, plan.subject.preset = was.episodes, was.chosen, was.preset
    return plan


def read_sweep_file(folder: Path) -> tuple[Subject, list[_StoredMember]]:
    try:
        stored = msgspec.json.decode((folder / SWEEP).read_text(encoding="utf-8-sig"), type=dict[str, Any])
        if (version := msgspec.convert(stored["version"], int)) > SWEEP_VERSION:
            raise CheckpointError(
                f"{shown(folder)} has version {version}, but this Canter reads up to {SWEEP_VERSION}. Upgrade it."
            )
        members = msgspec.convert(stored["members"], Annotated[list[_StoredMember], msgspec.Meta(min_length=1)])
        return msgspec.convert(stored, Subject), members
    except (OSError, ValueError, KeyError, RecursionError) as error:
        raise CheckpointError(f"{shown(folder / SWEEP)} does not describe a sweep of Canter's: {error}") from error


def _checked(members_for: Any, env: Any, dataset: Any, for_ray: bool) -> Plan:
    dataset = None if dataset is None else as_dataset(dataset)
    with contextlib.nullcontext() if env is None else contextlib.closing(EnvSource(env)) as source:
        members = members_for(source)
        for member in members:
            check_sources(member.algorithm, source is not None, dataset is not None)
        spec = source.spec if source else Spec(dataset.observation_space, dataset.action_space)
        members = [member._replace(algorithm=member.algorithm.sized_for(spec)) for member in members]
        if source:
            check_fit(members[0].algorithm, source.spec)
        subject = Subject(
            algorithm=members[0].algorithm.name,
            env=source.name if source else None,
            env_id=source.id if source else None,
            env_variant=source.variant if source else None,
            dataset=dataset.name if dataset else None,
            data_fingerprint=fingerprint(dataset) if dataset else None,
        )
        env = source.recipe() if source and for_ray and source.is_registered_here else env
        return Plan(members, subject, env, dataset, dataset is not None or bool(source and source.jax_env))


def _members(
    algorithm: Any,
    source: EnvSource | None,
    config: Any,
    seeds: list[int],
    grid: Any,
    total_timesteps: int | None,
    preset: bool,
) -> list[Planned]:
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
        configured = configured_for(algorithm, keys, source, preset)
        plain = as_plain(configured) | {"total_timesteps": budget}
        labels = [f"{key}={_label(plain[key], place)}" for key, (place, _) in zip(grid, point, strict=True)]
        inferred = inferred_keys(configured, _chosen(algorithm, keys), source)
        planned += [Planned(",".join([*labels, f"seed={seed}"]), configured, budget, seed, inferred) for seed in seeds]
    if repeated := [name for name, times in Counter(member.name for member in planned).items() if times > 1]:
        raise InvalidHyperparameter(f"seeds and grid must not repeat a value, but they give {repeated[0]} twice.")
    return planned


def _chosen(algorithm: Any, keys: Iterable[str]) -> list[str]:
    """An algorithm object sets every key."""
    return sorted({*keys, *(field_kinds(type(algorithm)) if isinstance(algorithm, Algorithm) else ())})


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable) or not (listed := list(values)):
        raise InvalidHyperparameter(f"{name} must list one or more values, got {values!r}.")
    return listed


def _label(value: Any, place: int) -> str:
    """A value as part of a folder's name; or if it has no short form, its place in the grid."""
    text = re.sub(r"[^\w.+-]+", "_", json.dumps(value)).strip("_")
    return text if 0 < len(text) <= _LONGEST_LABEL and not isinstance(value, Mapping) else f"#{place}"

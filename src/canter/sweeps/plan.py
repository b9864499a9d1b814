"""A sweep's members, and `sweep.json`, which lists them so that one command can finish the sweep."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from canter.algorithms.registry import algorithm_named
from canter.config.implied import with_implied
from canter.config.kinds import Seed, as_plain, check_keys, field_kinds, own_keys, parse
from canter.data.dataset import fingerprint
from canter.envs.setup import EnvSetup
from canter.errors import CheckpointError, InvalidHyperparameter
from canter.runs.folder import CHECKPOINT, SWEEP, shown
from canter.runs.writing import write_json
from canter.sweeps.planner import Common, Planned, Planner, stored_arguments
from canter.training.member import env_to_go_on_in
from canter.training.teaching.teacher import Teacher
from canter.training.warm_start.source import WarmStart

SWEEP_VERSION = 1
_LONGEST_LABEL = 32
_ENV_KEY = re.compile(r"env\.(\w+)")


class _StoredMember(msgspec.Struct, omit_defaults=True):
    name: Annotated[str, msgspec.Meta(pattern=r"\A([\w.+#=-]+,)*seed=\d+\Z")]
    config: dict[str, Any]
    total_timesteps: int | None
    seed: int
    inferred: list[str] = []
    env_kwargs: dict[str, Any] = {}
    env_variant: str | None = None


class Subject(msgspec.Struct, kw_only=True):
    """What all members have in common. `episodes` are those that the command evaluates each on.

    `chosen` are the config keys that the user set. An older sweep has neither those nor an `env_variant`, which is
    also None if the grid varies the env. `evaluations` are the arguments of each member's `EvalCallback`s.
    """

    version: int = SWEEP_VERSION
    algorithm: str
    env: str | None
    env_id: str | None
    env_variant: str | None = None
    env_setup: dict[str, Any] = {}
    dataset: str | None
    data_fingerprint: str | None
    init_from: dict[str, Any] | None = None
    teacher: dict[str, Any] | None = None
    episodes: int | None = None
    evaluations: list[dict[str, Any]] = []
    trackers: list[str] = []
    chosen: list[str] = []
    preset: bool = True


class Plan(NamedTuple):
    members: list[Planned]
    subject: Subject
    common: Common

    def write(self, folder: Path) -> None:
        members = [_stored(member) for member in self.members]
        write_json(folder / SWEEP, msgspec.to_builtins(self.subject) | {"members": msgspec.to_builtins(members)})


def plan_sweep(planner: Planner, seeds: Any, grid: Any, for_ray: bool) -> Plan:
    seeds = [parse("Each seed", seed, Seed) for seed in _listed("seeds", seeds)]
    if not isinstance(grid := {} if grid is None else grid, Mapping):
        raise InvalidHyperparameter(f"grid must map config keys to lists of values, got {grid!r}.")
    of_env = {key: found[1] for key in grid if (found := _ENV_KEY.fullmatch(str(key)))}
    planner.check_keys({key: None for key in grid if key not in of_env})
    points = list(itertools.product(*(enumerate(_listed(f"The grid's {key}", grid[key])) for key in grid)))
    settings = []
    for point in points:
        values = {key: value for key, (_, value) in zip(grid, point, strict=True)}
        settings.append((values, {argument: values.pop(key) for key, argument in of_env.items()}))
    # A preset is for the plain env alone, and would make its members unlike the others in more than the env.
    if of_env and any(source and source.variant for source in itertools.starmap(planner.source, settings)):
        planner.preset = False
    members = []
    for point, (keys, env_kwargs) in zip(points, settings, strict=True):
        member = planner.member(keys, env_kwargs)
        plain = as_plain(member.algorithm) | {"total_timesteps": member.budget}
        plain |= {f"env.{key}": value for key, value in stored_arguments(env_kwargs).items()}
        labels = [f"{key}={_label(plain[key], place)}" for key, (place, _) in zip(grid, point, strict=True)]
        members += [member._replace(name=",".join([*labels, f"seed={seed}"]), seed=seed) for seed in seeds]
    if repeated := [name for name, times in Counter(member.name for member in members).items() if times > 1]:
        raise InvalidHyperparameter(f"seeds and grid must not repeat a value, but they give {repeated[0]} twice.")
    # The default length follows n_envs, and members that trained for unlike lengths could not be compared.
    if len(lengths := {planner.timesteps_of(member) for member in members if not member.budget}) > 1:
        members = [member._replace(budget=member.budget or max(lengths)) for member in members]
    subject = subject_of(planner, members[0])
    subject.chosen = planner.chosen(grid.keys() - of_env)
    return Plan(members, subject, planner.common(members[0], for_ray))


def read_plan(folder: Path, env: Any, dataset: Any, for_ray: bool, setup: EnvSetup | None = None) -> Plan:
    """The sweep that was started in `folder`. The user's own env and wrappers, and a dataset, must be given again."""
    was, stored = read_sweep_file(folder)
    arguments = [EnvSetup.from_stored({"env_kwargs": member.env_kwargs}) for member in stored]
    if any(own_keys(member.config) for member in stored) or any(x.missing() for x in arguments):
        raise CheckpointError(
            "This sweep has code or objects of your own in its config or grid. Call sweep again, with resume=True."
        )
    env, cls = env_to_go_on_in("sweep", was, env, dataset), algorithm_named(was.algorithm)
    (setup := EnvSetup.from_stored(was.env_setup).updated(setup or EnvSetup())).require(*setup.missing())
    has_to_start = not all((folder / member.name / CHECKPOINT).exists() for member in stored)
    warm = WarmStart.read_again(was.init_from, was.algorithm) if was.init_from and has_to_start else None
    teacher = was.teacher and Teacher.of_sweep(was.teacher, [folder / member.name / CHECKPOINT for member in stored])
    planner, members = Planner(cls, env, dataset, None, None, was.preset, setup, warm, teacher=teacher), []
    for x, own in zip(stored, arguments, strict=True):
        check_keys(x.config, field_kinds(cls), cls.name)
        member = planner.fitted(cls(**with_implied(x.config, field_kinds(cls))), own.env_kwargs)
        members.append(member._replace(name=x.name, budget=x.total_timesteps, seed=x.seed, inferred=x.inferred))
    subject = subject_of(planner, members[0])
    subject.episodes, subject.chosen, subject.init_from = was.episodes, was.chosen, was.init_from
    subject.teacher = was.teacher
    return Plan(members, subject, planner.common(members[0], for_ray))


def subject_of(planner: Planner, member: Planned) -> Subject:
    source, dataset = planner.source_of(member), planner.dataset
    return Subject(
        algorithm=member.algorithm.name,
        env=source.name if source else None,
        env_id=source.id if source else None,
        env_variant=None if member.env_kwargs else member.env_variant,
        env_setup=planner.setup.stored(),
        dataset=dataset.name if dataset else None,
        data_fingerprint=fingerprint(dataset) if dataset else None,
        init_from=msgspec.to_builtins(planner.warm.origin) if planner.warm else None,
        teacher=msgspec.to_builtins(planner.teacher.origin) if planner.teacher else None,
        preset=planner.preset,
    )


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


def _stored(member: Planned) -> _StoredMember:
    stored = _StoredMember(member.name, as_plain(member.algorithm), member.budget, member.seed, [*member.inferred])
    if member.env_kwargs:
        stored.env_kwargs, stored.env_variant = stored_arguments(member.env_kwargs), member.env_variant
    return stored


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable) or not (listed := list(values)):
        raise InvalidHyperparameter(f"{name} must list one or more values, got {values!r}.")
    return listed


def _label(value: Any, place: int) -> str:
    """A value as part of a folder's name; or if it has no short form, its place in the grid."""
    text = re.sub(r"[^\w.+-]+", "_", json.dumps(value)).strip("_")
    return text if 0 < len(text) <= _LONGEST_LABEL and not isinstance(value, Mapping) else f"#{place}"

"""Training some of a sweep's members: as one program if they can be stacked, and otherwise one after another."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from canter.errors import CheckpointError
from canter.runs import signals
from canter.runs.driver import Driver
from canter.runs.folder import CHECKPOINT, RunFolder
from canter.runs.progress import say
from canter.sweeps.plan import Planned
from canter.trainer import Trainer
from canter.training.loops.choice import stackable_loop
from canter.training.loops.on_device import DeviceLoop
from canter.training.loops.stacked import Stack
from canter.training.member import RunMember


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How a sweep is run. `spare_folder` names the one that it is saved in if it has no `folder`."""

    folder: Path | None
    overwrite: bool
    resume: bool
    progress: bool | None
    device: Any
    checkpoint_seconds: float
    n_workers: int
    ray_address: str | None
    env: Any = None
    dataset: Any = None
    preset: bool = True
    env_workers: int | None = None
    spare_folder: Callable[[], Path] | None = None
    typed: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def folder_of(self, member: Planned) -> Path | None:
        return self.folder and self.folder / member.name

    def checkpoint_of(self, member: Planned) -> Path | None:
        """The one that it is to go on from."""
        path = self.folder and self.folder / member.name / CHECKPOINT
        return path if self.resume and path and path.exists() else None

    @property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("progress", "device", "checkpoint_seconds", "env_workers")}


class Outcome(NamedTuple):
    metrics: dict[str, float]
    error: Exception | None
    trainer: Trainer | None = None


def train_group(group: Sequence[Planned], settings: Settings, outcomes: dict[str, Outcome]) -> None:
    """Each member's result goes into `outcomes` as soon as it has one. A member's error ends no other."""
    while waiting := [member for member in group if member.name not in outcomes]:
        signals.raise_if_received()
        first, trainers = waiting[0], dict[str, Trainer]()
        try:
            with _open(first, settings) as lead:
                trainers[first.name] = lead
                loop = stackable_loop(lead._run) if waiting[1:] else None
                for member in waiting[1:] if loop else ():
                    try:
                        trainers[member.name] = _clone(lead, member, settings)
                    except Exception as error:
                        outcomes[member.name] = Outcome({}, error)
                outcomes |= _train(trainers, loop, settings)
        except Exception as error:
            if first.name in outcomes:
                warnings.warn(f"The env of the sweep's member {first.name} failed to close: {error}", stacklevel=4)
            else:
                outcomes |= dict.fromkeys(trainers or [first.name], Outcome({}, error))


def load_member(member: Planned, settings: Settings) -> Trainer:
    folder = settings.folder_of(member)
    assert folder
    return Trainer.from_checkpoint(folder, settings.env, member.algorithm, settings.dataset, **settings.options)


def save_finished(outcomes: Mapping[str, Outcome], parent: Path) -> None:
    """For a sweep that had no folder."""
    for name, (metrics, error, trainer) in outcomes.items():
        if trainer and not error:
            member = RunMember(trainer._run, trainer._options, trainer)
            member.folder, member.logged = RunFolder(parent / name), dict(metrics)
            try:
                member.open()
                member.checkpoint()
            except CheckpointError as failure:
                say(str(failure))
            finally:
                member.close()


def _open(member: Planned, settings: Settings) -> Trainer:
    with signals.interruptible():  # Making a user's env may hang.
        if settings.checkpoint_of(member):
            return load_member(member, settings)
        trainer = Trainer(
            member.algorithm,
            settings.env,
            {"total_timesteps": member.budget},
            member.seed,
            dataset=settings.dataset,
            preset=settings.preset,
            log_dir=settings.folder_of(member),
            overwrite=settings.resume,
            **settings.options,
        )
    trainer._run.record.inferred_keys = [*member.inferred]
    return trainer


def _clone(lead: Trainer, member: Planned, settings: Settings) -> Trainer:
    signals.raise_if_received()
    checkpoint = settings.checkpoint_of(member)
    trainer = lead._clone(lead._run.clone(member.algorithm, member.seed, checkpoint), settings.folder_of(member))
    if not checkpoint:
        trainer._run.record.inferred_keys = [*member.inferred]
        trainer._claim(overwrite=settings.resume)
    if trainer._run.record.online:
        trainer._run.saver.open_replay()  # If it is damaged, that is to end this member and not the stack.
    return trainer


def _train(trainers: Mapping[str, Trainer], loop: DeviceLoop | None, settings: Settings) -> dict[str, Outcome]:
    """What `train()` does for each. With a `loop`, as one program."""
    lead = next(iter(trainers.values()))
    if lead.num_timesteps and not lead.remaining_timesteps:
        return {name: _finished(trainer) for name, trainer in trainers.items()}
    for name, trainer in trainers.items():
        parent = settings.spare_folder or Path
        trainer._options.spare_folder = lambda name=name, parent=parent: parent() / name
    (n_iterations,) = {trainer._prepare(None, None) for trainer in trainers.values()}
    members = [RunMember(trainer._run, trainer._options, trainer) for trainer in trainers.values()]
    try:
        Driver(
            members=members,
            advance=_stacked(members, loop) if loop else members[0].advance,
            n_iterations=n_iterations,
            stride=lead._run.stride,
            checkpoint_seconds=settings.checkpoint_seconds,
            progress=settings.progress,
        ).drive()
    finally:
        for trainer in trainers.values():
            trainer._options.spare_folder = None
    errors = [member.error if isinstance(member.error, Exception) else None for member in members]
    return {name: Outcome(x.metrics, e, x.trainer) for name, x, e in zip(trainers, members, errors, strict=True)}


def _stacked(members: Sequence[RunMember], loop: DeviceLoop) -> Callable[[int], None]:
    """The stack is built once the driver is there to save its members."""
    stack = functools.cache(lambda: Stack([member.run for member in members], loop))

    def advance(n_iterations: int) -> None:
        stack().run(n_iterations)
        for index, member in enumerate(members):
            member.error = member.error or stack().errors.get(index)
            member.loop_metrics = functools.partial(stack().metrics, index)

    return advance


def _finished(trainer: Trainer) -> Outcome:
    try:
        return Outcome(RunMember(trainer._run, trainer._options, trainer).last_metrics(), None, trainer)
    except Exception as error:
        return Outcome({}, error)

"""Training some of a sweep's members: as one program if they can be stacked, and otherwise one after another."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax

from canter.errors import CheckpointError, RlError
from canter.runs import signals
from canter.runs.driver import ROWS_PER_CALL, Driver
from canter.runs.folder import CHECKPOINT, RunFolder
from canter.runs.progress import say
from canter.sweeps.callbacks import Callbacks
from canter.sweeps.planner import Common, Planned, identity_of
from canter.trainer import Trainer
from canter.training.backend import Stacked, side_by_side
from canter.training.checkpoint.file import CHECKPOINT_FILE, Header
from canter.training.loops.choice import stackable_loop
from canter.training.loops.stacked import Stack, StackProgram
from canter.training.member import RunMember

MOST_FOLDERS_AT_ONCE = 256
_STOPPED = "stopped_early"


class GroupMember(RunMember):
    """One run of a sweep during training.

    One that a callback stops has a row that says so, and a resumed sweep takes it as finished.
    """

    def checkpoint(self) -> None:
        if self.stopped and self.trainer.remaining_timesteps:
            self.logged[_STOPPED] = 1
            self._write({"step": self.step})
        super().checkpoint()

    def has_finished(self) -> bool:
        if not (self.step and self.trainer.remaining_timesteps and self.folder):
            return bool(self.step)
        return any(_STOPPED in row and row["step"] == self.step for row in self.folder.read_metrics())


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How a sweep is run. `spare_folder` names the one that it is saved in if it has no `folder`.

    `trackers` is None if a resumed sweep is to keep its own. With `until`, members pause once they reach that step.
    """

    folder: Path | None
    overwrite: bool
    resume: bool
    progress: bool | None
    device: Any
    checkpoint_seconds: float
    n_workers: int
    ray_address: str | None
    common: Common = field(default_factory=Common)
    callbacks: Callbacks = field(default_factory=Callbacks)
    trackers: Sequence[Any] | None = None
    env_workers: int | None = None
    spare_folder: Callable[[], Path] | None = None
    typed: Mapping[str, Sequence[str]] = field(default_factory=dict)
    until: int | None = None
    member_class: type[GroupMember] = GroupMember

    @property
    def members_device(self) -> Any:
        """Ray tasks train on their CPUs."""
        return "cpu" if self.n_workers else self.device

    def folder_of(self, member: Planned) -> Path | None:
        return self.folder and self.folder / member.name

    def checkpoint_of(self, member: Planned) -> Path | None:
        """The one that it is to go on from."""
        path = self.folder and self.folder / member.name / CHECKPOINT
        return path if self.resume and path and path.exists() else None

    def saved(self, member: Planned) -> Header | None:
        """A checkpoint that cannot be read fails its own member, once that is loaded."""
        with contextlib.suppress(CheckpointError):
            return CHECKPOINT_FILE.read_header(path) if (path := self.checkpoint_of(member)) else None
        return None

    def options_of(self, member: Planned) -> dict[str, Any]:
        names = "progress", "device", "checkpoint_seconds", "env_workers", "trackers"
        own = {"dataset": self.common.dataset, "callbacks": self.callbacks.make()}
        return {name: getattr(self, name) for name in names} | own | self.common.setup_of(member).arguments()


class Outcome(NamedTuple):
    metrics: dict[str, float]
    error: Exception | None
    trainer: Trainer | None = None
    no_estimate: str | None = None


def program_key(member: Planned, settings: Settings) -> Any:
    """A key that is equal for members that can train in one program.

    A dataset is stored with its returns, which depend on gamma.
    """
    if not member.can_stack:
        return member.name
    gamma = settings.common.dataset is not None and member.algorithm.gamma
    return jax.tree.structure(member.algorithm), member.budget, gamma, identity_of(member.env_kwargs)


def grouped(members: Sequence[Planned], settings: Settings) -> list[list[Planned]]:
    """The members, in groups that can train together from their current steps."""
    alike: dict[Any, list[Planned]] = {}
    for member in members:
        alike.setdefault((program_key(member, settings), _progress(member, settings)), []).append(member)
    most = _most_folders() if settings.folder else len(members)
    return [group[start : start + most] for group in alike.values() for start in range(0, len(group), most)]


def train_group(group: Sequence[Planned], settings: Settings, outcomes: dict[str, Outcome]) -> None:
    """Train a group of members.

    Each member's result goes into `outcomes` as soon as it has one. A member's error ends no other.
    """
    while waiting := [member for member in group if member.name not in outcomes]:
        signals.raise_if_received()
        first, trainers = waiting[0], dict[str, Trainer]()
        try:
            with open_member(first, settings, len(waiting)) as lead:
                trainers[first.name], program = lead, None
                if waiting[1:] and (loop := stackable_loop(lead._run)):
                    trainers |= clones_of(lead, waiting[1:], settings, outcomes)
                    devices = side_by_side(loop.learner.device, len(trainers))
                    program = StackProgram(loop, devices, -(-len(trainers) // len(devices)))
                train_together(trainers, program, settings, outcomes)
        except Exception as error:
            if first.name in outcomes:
                warnings.warn(f"The env of the sweep's member {first.name} failed to close: {error}", stacklevel=4)
            else:
                outcomes |= dict.fromkeys(trainers or [first.name], Outcome({}, error))


def load_member(member: Planned, settings: Settings) -> Trainer:
    folder = settings.folder_of(member)
    assert folder
    return Trainer.from_checkpoint(folder, settings.common.env, member.algorithm, **settings.options_of(member))


def save_finished(outcomes: Mapping[str, Outcome], parent: Path) -> None:
    """Save the finished members of an interrupted sweep that had no folder."""
    for name, (metrics, error, trainer, _) in outcomes.items():
        if trainer and not error:
            member = GroupMember(trainer._run, trainer._options, trainer)
            member.folder, member.logged, member.stopped = RunFolder(parent / name), dict(metrics), True
            try:
                member.open()
                member.checkpoint()
            except CheckpointError as failure:
                say(str(failure))
            finally:
                member.close()


def open_member(member: Planned, settings: Settings, n_stacked: int) -> Trainer:
    """`n_stacked` members, this one among them, are to train as one program if they can."""
    if settings.device is None and member.can_stack:
        settings = replace(settings, device=Stacked(n_stacked))
    with signals.interruptible():  # Making a user's env may hang.
        if settings.checkpoint_of(member):
            return load_member(member, settings)
        trainer = Trainer(
            member.algorithm,
            settings.common.env,
            {"total_timesteps": member.budget},
            member.seed,
            init_from=settings.common.warm,  # type: ignore[arg-type]
            teacher=settings.common.teacher,  # type: ignore[arg-type]
            preset=settings.common.preset,
            log_dir=settings.folder_of(member),
            overwrite=settings.resume,
            **settings.options_of(member),
        )
    trainer._run.record.inferred_keys = [*member.inferred]
    return trainer


def clones_of(
    lead: Trainer, members: Sequence[Planned], settings: Settings, outcomes: dict[str, Outcome]
) -> dict[str, Trainer]:
    """Their Trainers, which share what `lead` has traced. One that cannot start goes into `outcomes`."""
    clones = {}
    for member in members:
        try:
            clones[member.name] = _clone(lead, member, settings)
        except Exception as error:
            outcomes[member.name] = Outcome({}, error)
    return clones


def train_together(
    trainers: Mapping[str, Trainer], program: StackProgram | None, settings: Settings, outcomes: dict[str, Outcome]
) -> None:
    """What `train()` does for each. With a `program`, all at once."""
    members = {}
    for name, trainer in trainers.items():
        try:
            member = settings.member_class(trainer._run, trainer._options, trainer)
            if member.has_finished() or (settings.until and member.step >= settings.until):
                outcomes[name] = Outcome(member.last_metrics(), None, trainer)
            else:
                members[name] = member
        except Exception as error:
            outcomes[name] = Outcome({}, error)
    try:
        if members:
            _drive(members, program, settings)
    except Exception as error:  # Members that had ended before it keep their results.
        for member in (x for x in members.values() if x.error is error or not (x.error or x.stopped)):
            member.error, member.metrics = error, {}
    finally:
        for name, member in members.items():
            if isinstance(member.error, Exception | None) and (member.metrics or member.error):
                outcomes[name] = Outcome(member.metrics, member.error, member.trainer, member.no_estimate)


def as_own(error: Exception | None) -> RlError | None:
    """The error as an `RlError`, which unlike a user's exception can always be unpickled."""
    if error is None or isinstance(error, RlError):
        return error
    own = RlError(f"{type(error).__name__}: {error}")
    own.__cause__ = error
    return own


def _clone(lead: Trainer, member: Planned, settings: Settings) -> Trainer:
    signals.raise_if_received()
    checkpoint = settings.checkpoint_of(member)
    trainer = lead._clone(lead._run.clone(member.algorithm, member.seed, checkpoint), settings.folder_of(member))
    trainer._options.callbacks = settings.callbacks.make()
    if checkpoint:
        trainer._options.tracking.continue_from(trainer._options.folder)
    else:
        trainer._run.record.inferred_keys = [*member.inferred]
        trainer._claim(overwrite=settings.resume)
    if trainer._run.record.online:
        trainer._run.saver.open_replay()  # If it is damaged, that is to end this member and not the stack.
    return trainer


def _drive(named: Mapping[str, GroupMember], program: StackProgram | None, settings: Settings) -> None:
    members, parent = list(named.values()), settings.spare_folder or Path
    (n_iterations,), stride = {member.trainer._prepare(None, None) for member in members}, members[0].run.stride
    per_row = max(1, n_iterations // ROWS_PER_CALL)
    if settings.until:
        n_iterations = min(n_iterations, -((members[0].step - settings.until) // stride))
    for name, member in named.items():
        member.trainer._member = member
        member.trainer._options.spare_folder = lambda name=name: parent() / name
    try:
        Driver(
            members=members,
            advance=_stacked(members, program) if program else members[0].advance,
            n_iterations=n_iterations,
            stride=stride,
            iterations_per_row=per_row,
            checkpoint_seconds=settings.checkpoint_seconds,
            progress=settings.progress,
            title=f"{members[0].title}, {next(iter(named))}",
        ).drive()
    finally:
        for member in members:
            member.trainer._member = member.trainer._options.spare_folder = None
            if member.run.best.serves:  # A stack gives one that has ended its latest state again.
                member.run.best.serve()


def _stacked(members: Sequence[RunMember], program: StackProgram) -> Callable[[int], None]:
    """The stack is built once the driver is there to save its members."""
    stack = functools.cache(lambda: Stack([member.run for member in members], program))

    def advance(n_iterations: int) -> None:
        for index, member in enumerate(members):
            if member.stopped or member.error:
                stack().release(index)
        stack().run(n_iterations)
        for index, member in enumerate(members):
            member.error = member.error or stack().errors.get(index)
            member.loop_metrics = functools.partial(stack().metrics, index)

    return advance


def _progress(member: Planned, settings: Settings) -> Any:
    """Equal for members that can go on together."""
    if (saved := settings.saved(member)) is None:
        return settings.checkpoint_of(member)
    return saved.iterations, saved.updates, saved.target_timesteps, saved.online, saved.dataset and saved.split_seed


def _most_folders() -> int:
    """Each member with a folder keeps two files open."""
    with contextlib.suppress(ImportError):
        import resource

        if (allowed := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) > 0:
            return max(1, min(MOST_FOLDERS_AT_ONCE, allowed // 4))
    return MOST_FOLDERS_AT_ONCE

"""A whole sweep: its folder, its groups of members, and what is saved if it is interrupted."""

import dataclasses
import functools
import itertools
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from canter.config.implied import with_implied
from canter.config.kinds import CountOrZero, NonNegative, as_plain, field_kinds, own_keys, parse
from canter.config.paths import user_path
from canter.errors import CheckpointError, EnvError, InvalidHyperparameter, NonFiniteError, RlError
from canter.runs import signals
from canter.runs.callback import Callback
from canter.runs.folder import CHECKPOINT, SWEEP, RunFolder, shown, unused_folder
from canter.runs.progress import say
from canter.runs.trackers.courier import drain_trackers
from canter.runs.trackers.tracking import as_trackers
from canter.sweeps.callbacks import Callbacks
from canter.sweeps.group import Outcome, Settings, as_own, grouped, load_member, save_finished, train_group
from canter.sweeps.plan import Plan, Planned, Subject, read_sweep_file
from canter.trainer import Trainer
from canter.training.backend import find_device
from canter.training.checkpoint.file import Header
from canter.training.member import not_stored, resume_command
from canter.training.ray.cluster import check_ray
from canter.training.ray.tasks import run_as_tasks


@dataclass(frozen=True, kw_only=True)
class SweepMember:
    """One run of a sweep, as `sweep` returns it.

    Attributes:
        seed: The run's seed.
        config: Its resolved config, with every hyperparameter.
        env_kwargs: The arguments of its env, including those that the grid set.
        metrics: Its last row of metrics. `steps_per_second` counts its own steps only, while members that trained in
            one program each count the whole time in `seconds`.
        trainer: A Trainer with which to evaluate it or train it further, or None if it failed.
        callbacks: Its own copies of the callbacks. The list is empty if it trained in a Ray task, where a callback must
            report through `trainer.log`.
        error: The `RlError` that ended it, or None.
        log_dir: Its run folder, such as `gamma=0.9,seed=1` in the sweep's folder, or None if the sweep has no folder.
    """

    seed: int
    config: dict[str, Any]
    env_kwargs: dict[str, Any]
    metrics: dict[str, float]
    trainer: Trainer | None
    callbacks: list[Callback]
    error: RlError | None
    log_dir: Path | None


def sweep_settings(
    log_dir: str | Path | None,
    overwrite: bool,
    resume: bool,
    progress: bool | None,
    device: Any,
    checkpoint_seconds: float,
    n_workers: int,
    ray_address: str | None,
    trackers: Any = None,
) -> Settings:
    n_workers, ray_address = parse("n_workers", n_workers, CountOrZero), parse("ray_address", ray_address, str | None)
    if n_workers or ray_address is not None:
        check_ray(n_workers, ray_address)
    if n_workers and device is not None:
        raise InvalidHyperparameter("device was given with n_workers, but Ray tasks train on their CPUs.")
    if resume and (log_dir is None or overwrite):
        raise InvalidHyperparameter("resume needs the sweep's folder (--out, or log_dir=), and not overwrite.")
    find_device(device)
    return Settings(
        folder=None if log_dir is None else user_path(log_dir).absolute(),
        overwrite=overwrite,
        resume=resume,
        progress=parse("progress", progress, bool | None),
        device=device,
        checkpoint_seconds=parse("checkpoint_seconds", checkpoint_seconds, NonNegative),
        n_workers=n_workers,
        ray_address=ray_address,
        trackers=None if trackers is None else as_trackers(trackers),
    )


def run_sweep(plan: Plan, settings: Settings) -> list[SweepMember]:
    spare = functools.cache(lambda: unused_folder("sweep", plan.subject.algorithm).absolute())
    folder = settings.folder or (spare() if settings.n_workers else None)  # Tasks hand over their results in folders.
    settings = _settled(plan, dataclasses.replace(settings, folder=folder, common=plan.common))
    outcomes: dict[str, Outcome] = {}
    with signals.held():
        if folder:
            plan = _as_started(plan, settings, folder) if settings.resume else plan
            _claim(plan, settings, folder)
        groups = grouped(plan.members, settings)
        try:
            if settings.n_workers:
                outcomes |= _train_on_ray(groups, settings)
            for group in () if settings.n_workers else groups:
                train_group(group, dataclasses.replace(settings, spare_folder=spare), outcomes)
            signals.raise_if_received()
        except (KeyboardInterrupt, SystemExit):
            if not folder:
                plan.write(folder := spare())
                save_finished(outcomes, folder)
            subject = plan.subject
            own_env = bool(subject.env and not subject.env_id)
            needed = not_stored(own_env, bool(subject.dataset), settings.ray_address, subject.env_setup)
            needed |= {"n_workers": str(settings.n_workers)} if settings.n_workers else {}
            say(f"Saved the sweep in {shown(folder)}. To go on: {resume_command(folder, needed, settings.typed)}")
            raise
    errors = {name: outcome.error for name, outcome in outcomes.items() if outcome.error}
    if len(errors) == len(outcomes) and not any(isinstance(x, EnvError | NonFiniteError) for x in errors.values()):
        raise errors[plan.members[0].name]  # It is the call that is at fault.
    for name, error in errors.items():
        warnings.warn(f"The sweep's member {name} failed: {error}", stacklevel=3)
    if origins := [x.trainer._run.record.init_from for x in outcomes.values() if x.trainer and plan.common.warm]:
        say(str(origins[0]))
    for reason in dict.fromkeys(x.no_estimate for x in outcomes.values() if x.no_estimate):
        say(f"There is no estimate of the members' values. {reason}")
    return [_record(member, outcomes[member.name], settings) for member in plan.members]


def _settled(plan: Plan, settings: Settings) -> Settings:
    """With the evaluations and trackers of a sweep that is resumed, unless others are given. The plan records them."""
    callbacks, trackers, subject = settings.callbacks, settings.trackers, plan.subject
    if settings.resume and settings.folder and (settings.folder / SWEEP).exists():
        was = read_sweep_file(settings.folder)[0]
        callbacks = callbacks.resumed(was.evaluations)
        trackers = as_trackers(was.trackers) if trackers is None else trackers
    if callbacks.stored and not subject.env and plan.common.setup.eval_env is None:
        raise InvalidHyperparameter("Evaluating during training needs an env, and this sweep has only a dataset.")
    subject.evaluations, subject.trackers = callbacks.stored, [x for x in trackers or () if isinstance(x, str)]
    return dataclasses.replace(settings, callbacks=callbacks, trackers=trackers)


def _claim(plan: Plan, settings: Settings, folder: Path) -> None:
    """All that is in the way is found before anything is deleted or trained."""
    if (folder / SWEEP).exists():
        was, stored = read_sweep_file(folder)
        if settings.resume:
            _check_subject(plan, was, {member.name: member.env_variant for member in stored}, folder)
    for planned in plan.members:
        if plan.common.warm:
            plan.common.warm.check_outside(folder / planned.name)
        if plan.common.teacher:
            plan.common.teacher.check_outside(folder / planned.name)
        if saved := settings.saved(planned):
            _check_resumes(planned, saved, folder)
    found = [RunFolder(folder / member.name) for member in plan.members if (folder / member.name).exists()]
    for member in found:
        if (member.path / CHECKPOINT).exists() and not (settings.overwrite or settings.resume):
            raise CheckpointError(
                f"{shown(member.path)} already holds {CHECKPOINT}. Finish that sweep (--resume, or resume=True), "
                "choose another folder, or ask to overwrite it (--overwrite, or overwrite=True)."
            )
        if not settings.resume:
            member.check_free(settings.overwrite or member.has_no_weights())
    if settings.overwrite:  # An old run that stayed until its turn would look finished to a resume.
        (folder / SWEEP).unlink(missing_ok=True)
        for member in found:
            member.claim(overwrite=True)
    plan.write(folder)


def _check_subject(plan: Plan, was: Subject, variants: dict[str, str | None], folder: Path) -> None:
    now = plan.subject
    pairs = [(was.env_variant, now.env_variant), *((variants.get(x.name), x.env_variant) for x in plan.members)]
    changed = [before for before, after in pairs if before not in (None, after)]
    if changed or (was.env, was.data_fingerprint) != (now.env, now.data_fingerprint):
        variant = changed[0] if changed else was.env_variant
        env = f"{was.env} with {variant}" if variant else was.env
        raise CheckpointError(
            f"The sweep in {shown(folder)} was on another env or dataset "
            f"({', '.join(filter(None, [env, was.dataset]))}). Choose a new folder."
        )
    before, after = (_comparable(subject) for subject in (was, now))
    if other := [name for name in sorted(before | after) if before.get(name) != after.get(name)]:
        raise CheckpointError(
            f"The sweep in {shown(folder)} was started with another {other[0]}. Resume it as it was started, or "
            "choose another folder."
        )


def _comparable(subject: Subject) -> dict[str, Any]:
    """Code is not stored, and has one name in Python and another on a command line. A variant shows the wrappers."""
    setup = subject.env_setup | ({"eval_env": "own"} if isinstance(subject.env_setup.get("eval_env"), dict) else {})
    checksums = {name: (getattr(subject, name) or {}).get("checksum") for name in ("init_from", "teacher")}
    return setup | {"wrappers": None} | checksums


def _as_started(plan: Plan, settings: Settings, folder: Path) -> Plan:
    """Keys that the user never set keep the values that they had, whatever the defaults and presets are by now."""
    was, stored = read_sweep_file(folder) if (folder / SWEEP).exists() else (plan.subject, [])
    configs = {member.name: member.config for member in stored if was.algorithm == plan.subject.algorithm}
    chosen = {*was.chosen, *plan.subject.chosen, "schedule_steps"}
    free = field_kinds(type(plan.members[0].algorithm)).keys() - chosen

    def restored(member: Planned) -> Planned:
        saved = settings.saved(member)
        config = saved.config if saved and saved.algorithm == member.algorithm.name else configs.get(member.name, {})
        config = config and with_implied(config, free)
        kept = {key: config[key] for key in free.intersection(config).difference(own_keys(config))}
        budget = None if saved and not saved.budget and "total_timesteps" not in chosen else member.budget
        return member._replace(algorithm=dataclasses.replace(member.algorithm, **kept), budget=budget)

    return plan._replace(members=[restored(member) for member in plan.members])


def _check_resumes(member: Planned, saved: Header, folder: Path) -> None:
    was = {**saved.config, "algorithm": saved.algorithm, "total_timesteps": saved.budget}
    now = {**as_plain(member.algorithm), "algorithm": member.algorithm.name, "total_timesteps": member.budget}
    now["schedule_steps"] = now["schedule_steps"] or was["schedule_steps"]
    if changed := [key for key in sorted(was.keys() & now.keys()) if was[key] != now[key]]:
        raise CheckpointError(
            f"{shown(folder / member.name)} holds a run whose {changed[0]} is {was[changed[0]]}, not "
            f"{now[changed[0]]}. Resume the sweep as it was started, or choose another folder."
        )


def _train_on_ray(groups: list[list[Planned]], settings: Settings) -> dict[str, Outcome]:
    in_task = dataclasses.replace(settings, progress=False, env_workers=0)
    found = run_as_tasks(_train_in_task, groups, in_task, settings.n_workers, settings.ray_address)
    outcomes, settings = {}, dataclasses.replace(settings, callbacks=Callbacks())
    for member, result in itertools.chain(*(zip(g, itertools.repeat(x)) for g, x in zip(groups, found, strict=True))):
        outcome = Outcome({}, result) if isinstance(result, RlError) else result[member.name]
        if not outcome.error:
            try:
                with signals.interruptible(), load_member(member, settings) as trainer:
                    outcome = outcome._replace(trainer=trainer)
            except Exception as error:
                outcome = outcome._replace(error=error)
        outcomes[member.name] = outcome
    return outcomes


def _train_in_task(group: list[Planned], settings: Settings) -> dict[str, Outcome]:
    if not (settings.folder and (settings.folder / SWEEP).exists()):
        raise CheckpointError(f"A Ray task cannot see {settings.folder}. Give a log_dir that all nodes share.")
    outcomes: dict[str, Outcome] = {}
    train_group(group, settings, outcomes)
    drain_trackers()
    return {name: x._replace(error=as_own(x.error), trainer=None) for name, x in outcomes.items()}


def _record(member: Planned, outcome: Outcome, settings: Settings) -> SweepMember:
    return SweepMember(
        seed=member.seed,
        config=outcome.trainer.config if outcome.trainer else as_plain(member.algorithm),
        env_kwargs=dict(settings.common.setup_of(member).env_kwargs),
        metrics=outcome.metrics,
        trainer=None if outcome.error else outcome.trainer,
        callbacks=list(outcome.trainer._options.callbacks) if outcome.trainer else [],
        error=as_own(outcome.error),
        log_dir=settings.folder_of(member),
    )

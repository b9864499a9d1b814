"""`canter resume`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from canter.cli.options import (
    EnvArgs,
    EvalEnv,
    EvalEnvArgs,
    InfoKeys,
    ResetOptions,
    TrainResetOptions,
    Wrappers,
    env_setup,
    typed_setup,
)
from canter.cli.reading import DatasetOptions, Datasets, read_dataset
from canter.cli.sweep import run_and_report
from canter.cli.teams import Opponents, typed_scripts, with_opponents
from canter.cli.training import (
    Assignments,
    CheckpointSeconds,
    Devices,
    EvalEvery,
    Online,
    Overwrite,
    OwnEnv,
    RayAddress,
    RayWorkers,
    StopAt,
    Track,
    Workers,
    evaluation_callbacks,
    report_results,
    step_count,
    tracker_names,
    train_and_report,
    typed_words,
)
from canter.errors import CheckpointError, InvalidHyperparameter


def resume(
    path: Annotated[
        Path,
        Argument(metavar="DIR", help="The folder of a run or a sweep. With `--out`, it may also be a checkpoint file."),
    ],
    steps: Annotated[
        str | None,
        Option(metavar="N", help="How many more steps to train. By default the steps that the run has left."),
    ] = None,
    assignments: Assignments = None,
    opponents: Opponents = None,
    datasets: Datasets = None,
    dataset_options: DatasetOptions = None,
    online: Online = None,
    env: OwnEnv = None,
    env_args: EnvArgs = None,
    wrappers: Wrappers = None,
    train_reset_options: TrainResetOptions = None,
    info_keys: InfoKeys = None,
    eval_env: EvalEnv = None,
    eval_env_args: EvalEnvArgs = None,
    reset_options: ResetOptions = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Continue in this new run folder, and leave the original run unchanged."),
    ] = None,
    overwrite: Overwrite = False,
    device: Devices = None,
    episodes: Annotated[
        int | None,
        Option(min=0, metavar="N", help="The number of episodes in each evaluation. By default the run's own."),
    ] = None,
    eval_every: EvalEvery = None,
    stop_at: StopAt = None,
    track: Track = None,
    checkpoint_seconds: CheckpointSeconds = 60,
    env_workers: Workers = None,
    n_workers: RayWorkers = None,
    ray_address: RayAddress = None,
) -> None:
    """Resume a run or a sweep, or train a finished run further.

    The run keeps the config and the evaluation settings that it was started with, unless you override them. A
    checkpoint stores neither your code nor a dataset, so give your own env, your own wrappers and `--dataset` again.
    A run that was killed before its first checkpoint starts from the beginning.
    """
    from canter.config.files import parse_assignments
    from canter.config.paths import user_path
    from canter.runs.folder import CHECKPOINT, SWEEP, RunFolder

    path, count, keys = user_path(path), step_count("--steps", steps), parse_assignments(assignments or [])
    if path.is_file() and out is None:
        raise InvalidHyperparameter(
            f"resume takes a run folder, such as {path.parent}, and not the file {path}. To start a new run from that "
            "file, give --out."
        )
    dataset, typed = read_dataset(datasets, dataset_options, path), typed_words(env, datasets, dataset_options)
    setup = env_setup(env_args, wrappers, train_reset_options, info_keys, eval_env, eval_env_args, reset_options)
    typed |= typed_setup(setup) | typed_scripts(opponents)
    if (path / "study.json").is_file() and not (path / CHECKPOINT).exists():
        raise InvalidHyperparameter(f"{path} holds a study. To resume it, repeat its `canter tune` with --out {path}.")
    if (path / SWEEP).is_file() and not (path / CHECKPOINT).exists():
        from canter.sweeps.plan import read_plan
        from canter.sweeps.running import sweep_settings

        if keys or opponents or any(x is not None for x in (count, online, out, eval_every, stop_at, env_workers)):
            raise InvalidHyperparameter(
                "A sweep is finished as it was started. To change a run, resume its own folder."
            )
        how = device, checkpoint_seconds, n_workers or 0, ray_address, tracker_names(track)
        settings = sweep_settings(path, False, True, True, *how)
        plan = read_plan(path, env, dataset, for_ray=bool(n_workers), setup=setup)
        plan.subject.episodes = plan.subject.episodes if episodes is None else episodes
        return run_and_report(plan, settings, typed)
    from canter.envs.setup import EnvSetup
    from canter.trainer import Trainer
    from canter.training.member import RunMember

    facts = (folder := RunFolder(path.parent if path.is_file() else path)).facts()
    keys = with_opponents(
        keys, opponents, folder.read_description()[1].get("opponents") if facts and opponents else None
    )
    options: dict[str, Any] = {"device": device, "checkpoint_seconds": checkpoint_seconds, "env_workers": env_workers}
    options |= {"n_workers": n_workers, "ray_address": ray_address, "progress": True, "dataset": dataset}
    options["trackers"] = tracker_names(track)
    options["callbacks"] = evaluation_callbacks(episodes, eval_every, stop_at, facts)
    if episodes is None:
        episodes = facts.episodes if facts and facts.episodes is not None else 20
    if starts_again := bool(facts and not facts.model and path.is_dir() and not (path / CHECKPOINT).exists()):
        assert facts
        options |= EnvSetup.from_stored(facts.env_setup).updated(setup).arguments()
        trainer = _started_again(path, env, keys, options | {"log_dir": out or path, "overwrite": overwrite or not out})
        online, count = facts.online if online is None else online, count or facts.planned_steps
    else:
        options |= setup.arguments()
        trainer = Trainer.from_checkpoint(path, env, config=keys, log_dir=out, overwrite=overwrite, **options)
    with trainer:
        if count or starts_again or trainer.remaining_timesteps:
            return train_and_report(trainer, count, online, episodes, typed)
        print(f"This run finished at step {trainer.num_timesteps:,}. To train it further, give --steps.")
        trainer._options.episodes = episodes
        RunMember(trainer._run, trainer._options, trainer).last_metrics()
        return report_results(trainer, episodes)


def _started_again(path: Path, env: str | None, keys: dict[str, Any], options: dict[str, Any]) -> Any:
    """A new Trainer for a run that was killed before its first checkpoint, made from the folder's description."""
    from canter.algorithms.registry import algorithm_named
    from canter.config.implied import with_implied
    from canter.config.kinds import field_kinds
    from canter.data.dataset import fingerprint
    from canter.runs.folder import RunFolder
    from canter.runs.progress import say
    from canter.trainer import Trainer
    from canter.training.member import env_to_go_on_in
    from canter.training.teaching.teacher import Teacher
    from canter.training.warm_start.source import WarmStart

    folder = RunFolder(path)
    facts, config = folder.read_description()
    if options["log_dir"] == path and not folder.has_no_weights():
        raise CheckpointError(
            f"There is no checkpoint in {path}, and starting its run again would delete its other weights. Start it "
            "in a new folder with --out, or resume one of its .safetensors files."
        )
    env = env_to_go_on_in("run", facts, env, options["dataset"])
    if facts.data_fingerprint and facts.data_fingerprint != fingerprint(options["dataset"]):
        raise InvalidHyperparameter(f"This run was on other data ({facts.dataset}). Use `canter train` for a new one.")
    if facts.init_from is not None:
        options["init_from"] = WarmStart.read_again(facts.init_from, facts.algorithm)
    if facts.teacher is not None:
        options["teacher"] = Teacher.read_again(facts.teacher)
    say(f"{path} has no checkpoint, so its run starts again.")
    options |= {"loop": "host" if facts.loop == "host" else "auto", "n_workers": options["n_workers"] or 0}
    options["trackers"] = facts.trackers if options["trackers"] is None else options["trackers"]
    inferred = {key: value for key, value in facts.inferred.items() if key not in keys}
    horizon = inferred.pop("schedule_steps", None)
    config = with_implied(config, field_kinds(algorithm_named(facts.algorithm)))
    trainer = Trainer(facts.algorithm, env, config | inferred | keys, facts.seed, **options)
    record = trainer._run.record
    record.inferred_keys, record.horizon, record.first_horizon = sorted(inferred), horizon, horizon
    return trainer

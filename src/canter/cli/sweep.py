"""`canter sweep`."""

import dataclasses
import itertools
import re
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from canter.cli.estimates import estimate_line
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
from canter.cli.results import print_rankings
from canter.cli.teams import brief_returns
from canter.cli.training import (
    Assignments,
    CheckpointSeconds,
    ConfigFile,
    Device,
    EvalEvery,
    InitFrom,
    Preset,
    RayAddress,
    StopAt,
    TeacherPath,
    Track,
    config_keys,
    step_count,
    subject_of,
    tracker_names,
    typed_words,
)
from canter.errors import InvalidHyperparameter, RlError

if TYPE_CHECKING:
    from canter.sweeps.group import Settings
    from canter.sweeps.plan import Plan
    from canter.sweeps.running import SweepMember

_MOST_SEEDS = 1_000_000


def sweep(
    algorithm: Annotated[str, Argument(help="The algorithm's name, as in `canter list`.")],
    env: Annotated[
        str | None, Argument(help="A Gymnasium id, or your own env as `FILE.py:NAME`. Optional with `--dataset`.")
    ] = None,
    seeds: Annotated[str, Option(metavar="LIST", help="The seeds to train, such as `0-7` or `1,5,9`.")] = "0-4",
    grid: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=A,B",
            help="The values to try for a config key, or for an env argument as `env.NAME`. Repeat it to train every "
            "combination.",
        ),
    ] = None,
    steps: Annotated[
        str | None, Option(metavar="N", help="How long to train each run: env steps, or gradient updates when offline.")
    ] = None,
    config: ConfigFile = None,
    assignments: Assignments = None,
    preset: Preset = True,
    init_from: InitFrom = None,
    teacher: TeacherPath = None,
    env_args: EnvArgs = None,
    wrappers: Wrappers = None,
    train_reset_options: TrainResetOptions = None,
    info_keys: InfoKeys = None,
    eval_env: EvalEnv = None,
    eval_env_args: EvalEnvArgs = None,
    reset_options: ResetOptions = None,
    datasets: Datasets = None,
    dataset_options: DatasetOptions = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="The sweep's folder, which holds a folder for each run. By default a new folder in `runs/`.",
        ),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace runs that are already in `--out`.")] = False,
    resume: Annotated[bool, Option("--resume", help="Resume the runs that are already in `--out`.")] = False,
    device: Device = None,
    episodes: Annotated[
        int,
        Option(
            min=0, metavar="N", help="The number of episodes to evaluate each run on. 0 skips the final evaluation."
        ),
    ] = 20,
    eval_every: EvalEvery = None,
    stop_at: StopAt = None,
    track: Track = None,
    checkpoint_seconds: CheckpointSeconds = 60,
    n_workers: Annotated[
        int, Option(metavar="N", help="Train the runs as Ray tasks, N at a time. 0 does not use Ray.")
    ] = 0,
    ray_address: RayAddress = None,
) -> None:
    """Train several seeds, over a grid of hyperparameters.

    The exit status is 1 if any run fails.
    """
    from canter.config.files import parse_assignments
    from canter.runs.folder import unused_folder

    chosen, values, budget = _seeds(seeds), parse_assignments(_as_lists(grid or [])), step_count("--steps", steps)
    keys = config_keys(config, assignments, budget)
    from canter.sweeps.callbacks import Callbacks, evaluation_arguments
    from canter.sweeps.plan import plan_sweep
    from canter.sweeps.planner import Planner
    from canter.sweeps.running import sweep_settings

    dataset = read_dataset(datasets, dataset_options, init_from)
    folder = out or (None if resume else unused_folder("sweep", algorithm.lower(), subject_of(env, dataset)))
    setup = env_setup(env_args, wrappers, train_reset_options, info_keys, eval_env, eval_env_args, reset_options)
    settings = sweep_settings(
        folder, overwrite, resume, True, device, checkpoint_seconds, n_workers, ray_address, tracker_names(track)
    )
    evaluations = evaluation_arguments(step_count("--eval-every", eval_every), stop_at, episodes or 20)
    settings = dataclasses.replace(settings, callbacks=Callbacks((), evaluations))
    planner = Planner(algorithm, env, dataset, keys, budget, preset, setup, init_from, settings.members_device, teacher)
    plan = plan_sweep(planner, chosen, values, for_ray=bool(n_workers))
    plan.subject.episodes = episodes
    run_and_report(plan, settings, typed_words(env, datasets, dataset_options) | typed_setup(setup))


def run_and_report(plan: "Plan", settings: "Settings", typed: dict[str, list[str]]) -> None:
    from canter.runs.folder import shown
    from canter.sweeps.running import run_sweep

    assert settings.folder
    members = run_sweep(plan, dataclasses.replace(settings, typed=typed))
    episodes = 20 if plan.subject.episodes is None else plan.subject.episodes
    points = itertools.groupby(members, lambda member: str(member.log_dir).rpartition("seed=")[0])
    n_failed = sum(_report(list(point), episodes) for _, point in points)
    if estimated := [x.log_dir for x in members if x.log_dir and "estimate_value" in x.metrics]:
        from canter.reports.comparison import sort_into_tasks
        from canter.reports.reading import read_runs

        print_rankings(sort_into_tasks(read_runs(estimated)))
    print(f"Run folders: {shown(settings.folder)}")
    raise Exit(1 if n_failed else 0)


def _seeds(text: str) -> list[int]:
    seeds: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part.strip())
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
        if not 0 < len(span) <= _MOST_SEEDS:
            raise InvalidHyperparameter(f"--seeds needs seeds or ranges of them, such as 0-7 or 1,5,9; got {text!r}.")
        seeds += span
    return seeds


def _as_lists(grid: list[str]) -> list[str]:
    lists = {}
    for assignment in grid:
        key, _, values = (part.strip() for part in assignment.partition("="))
        if not key or not values or key in lists:
            raise InvalidHyperparameter(f"--grid needs KEY=A,B, once for each key; got {assignment!r}.")
        lists[key] = f"{key}=[{values}]"
    return list(lists.values())


def _report(members: list["SweepMember"], episodes: int) -> int:
    """Evaluate the seeds of one point of the grid. Returns how many have failed."""
    scores, n_failed = [], 0
    for member in members:
        assert member.log_dir
        if member.trainer is None:
            result, n_failed = f"failed: {member.error}", n_failed + 1
        elif episodes and member.trainer.has_env:
            try:
                played = member.trainer._final_evaluation(episodes)
                scores += [played.mean_reward] if "mean_reward" in played else []
                own = [f"{name} {x:.4g}" for name, x in played.items() if name.startswith(("info/", "success_rate"))]
                stopped = [f"stopped at step {member.trainer.num_timesteps:,}"] * bool(
                    member.trainer.remaining_timesteps
                )
                result = ", ".join([f"evaluated return {brief_returns(played, played.mean_reward)}", *own, *stopped])
            except RlError as error:
                result, n_failed = f"trained, but its evaluation failed: {error}", n_failed + 1
        elif "estimate_value" in member.metrics:
            result = estimate_line(member.metrics)
        else:
            result = f"trained for {member.trainer.num_timesteps:,} steps"
        print(f"{member.log_dir.name}  {result}", flush=True)
    if len(scores) > 1:
        print(f"  mean of {len(scores)} seeds: {statistics.mean(scores):.1f} +/- {statistics.stdev(scores):.1f}")
    return n_failed

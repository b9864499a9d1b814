"""`canter tune`."""

import re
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
)
from canter.cli.reading import DatasetOptions, Datasets, read_dataset
from canter.cli.training import (
    Assignments,
    CheckpointSeconds,
    ConfigFile,
    Device,
    InitFrom,
    Preset,
    RayAddress,
    TeacherPath,
    Track,
    config_keys,
    step_count,
    subject_of,
    tracker_names,
)
from canter.errors import InvalidHyperparameter

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_RANGE = re.compile(r"([-+.\w]+):([-+.\w]+)(?::(\w+))?")


def tune(
    algorithm: Annotated[str, Argument(help="The algorithm's name, as in `canter list`.")],
    env: Annotated[
        str | None, Argument(help="A Gymnasium id, or your own env as `FILE.py:NAME`. Optional with `--dataset`.")
    ] = None,
    trials: Annotated[
        int | None, Option(metavar="N", help="The total number of trials. By default 32, unless `--time` is given.")
    ] = None,
    time: Annotated[
        str | None, Option(metavar="T", help="A time budget for the whole study, such as `90s`, `20m` or `8h`.")
    ] = None,
    steps: Annotated[
        str | None, Option(metavar="N", help="How long to train each run: env steps, or gradient updates when offline.")
    ] = None,
    space: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=LOW:HIGH",
            help="A config key to search: a range, with an optional `:log` or `:linear`, or choices, as `KEY=A,B`. "
            "Replaces the algorithm's default search space. Repeatable.",
        ),
    ] = None,
    metric: Annotated[
        str,
        Option(
            metavar="NAME", help="The metric to optimize: `mean_reward`, `mean_length`, `success_rate` or `info/KEY`."
        ),
    ] = "mean_reward",
    minimize: Annotated[bool, Option("--minimize", help="Minimize the metric instead of maximizing it.")] = False,
    episodes: Annotated[int, Option(metavar="N", help="The number of episodes in each evaluation of a trial.")] = 10,
    prune: Annotated[bool, Option(help="Whether to stop unpromising trials early.")] = True,
    final_seeds: Annotated[
        int,
        Option(metavar="N", help="The number of fresh seeds on which the best trial is compared with the defaults."),
    ] = 8,
    trials_at_once: Annotated[
        int | None, Option(metavar="N", help="The number of trials that train together. Fewer need less memory.")
    ] = None,
    seed: Annotated[int, Option(metavar="S", help="The random seed of the whole study.")] = 0,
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
            help="The study's folder. A study that is already there is resumed. By default a new folder in `runs/`.",
        ),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a study that is already in `--out`.")] = False,
    track: Track = None,
    device: Device = None,
    checkpoint_seconds: CheckpointSeconds = 60,
    n_workers: Annotated[
        int, Option(metavar="N", help="Train the runs as Ray tasks, N at a time. 0 does not use Ray.")
    ] = 0,
    ray_address: RayAddress = None,
) -> None:
    """Search for hyperparameters that beat the defaults.

    The best trial is then compared with the defaults on seeds that the search never used. The study's folder gets the
    resulting config, which `--config` reads, and a report.
    """
    from canter.runs.folder import CONFIG, shown, unused_folder

    keys = config_keys(config, assignments, budget := step_count("--steps", steps))
    options: dict[str, Any] = {"space": _space(space) if space else None, "trials": trials, "seconds": _seconds(time)}
    from canter import tuning
    from canter.tuning.study import REPORT

    dataset = read_dataset(datasets, dataset_options, init_from)
    setup = env_setup(env_args, wrappers, train_reset_options, info_keys, eval_env, eval_env_args, reset_options)
    options |= {"total_timesteps": budget, "metric": metric, "minimize": minimize, "episodes": episodes, "prune": prune}
    options |= {"final_seeds": final_seeds, "trials_at_once": trials_at_once, "seed": seed, "dataset": dataset}
    options |= {"init_from": init_from, "teacher": teacher}
    options |= {"preset": preset, "trackers": tracker_names(track) or (), "device": device}
    options |= {"log_dir": out or unused_folder("tune", algorithm.lower(), subject_of(env, dataset))}
    options |= {"overwrite": overwrite, "checkpoint_seconds": checkpoint_seconds}
    found = tuning.tune(
        algorithm, env, keys, n_workers=n_workers, ray_address=ray_address, **options, **setup.arguments()
    )
    verdict = "Tuned config" if found.beats_defaults else "Default config"
    print(f"{verdict}: {shown(found.log_dir / CONFIG)}\nReport: {shown(found.log_dir / REPORT)}")


def _seconds(text: str | None) -> float | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d+\.?\d*) *([smhd]?)", text.strip())):
        raise InvalidHyperparameter(f"--time needs a number and a unit, such as 90s, 20m or 8h; got {text!r}.")
    return float(found[1]) * _SECONDS[found[2]]


def _space(assignments: list[str]) -> dict[str, Any]:
    from canter.config.files import parse_assignments

    space: dict[str, Any] = {}
    for assignment in assignments:
        key, _, text = (part.strip() for part in assignment.partition("="))
        if not key or not text or key in space:
            raise InvalidHyperparameter(
                f"--space needs KEY=LOW:HIGH or KEY=A,B, once for each key; got {assignment!r}."
            )
        found = _RANGE.fullmatch(text.replace(" ", ""))
        values = parse_assignments([f"{key}=[{', '.join(filter(None, found.groups())) if found else text}]"])[key]
        space[key] = tuple(values) if found else values
    return space

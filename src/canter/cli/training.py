"""`canter train` and `eval`."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from canter.cli.estimates import estimate_from, report_estimate, report_kept_weights
from canter.cli.games import OpeningMoves, Rivals, by_seat, game_summary, opponent_in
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
from canter.cli.teams import Opponents, return_lines, typed_scripts, with_opponents
from canter.errors import InvalidHyperparameter

if TYPE_CHECKING:
    from canter.inference.evaluation import Evaluation
    from canter.runs.folder import Facts
    from canter.trainer import Trainer

Assignments = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Set a config key, such as `learning_rate=1e-3`. Overrides any config file. Repeatable.",
    ),
]
ConfigFile = Annotated[Path | None, Option(metavar="FILE", help="A YAML, TOML or JSON file of config keys.")]
Preset = Annotated[
    bool, Option(help="Whether to apply the algorithm's tuned hyperparameters for this env, if there are any.")
]
InitFrom = Annotated[Path | None, Option(metavar="DIR", help="A run folder or checkpoint whose weights to fine-tune.")]
TeacherPath = Annotated[
    Path | None, Option(metavar="DIR", help="For `distill`: the run folder or checkpoint of the teacher policy.")
]
Seed = Annotated[int, Option(metavar="S", help="The random seed.")]
Out = Annotated[
    Path | None,
    Option(metavar="DIR", help="The run folder, for checkpoints and metrics. By default a new folder in `runs/`."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a run that is already in `--out`.")]
OwnEnv = Annotated[
    str | None,
    Option(
        "--env",
        metavar="ENV",
        help="The env. Needed if the run trained in your own env (`FILE.py:NAME`) or without an env.",
    ),
]
Online = Annotated[
    bool | None,
    Option(
        "--online/--offline",
        help="For a run with a dataset: whether to collect experience in the env, or train on the dataset alone.",
        show_default=False,
    ),
]
Device = Annotated[str | None, Option(metavar="NAME", help="`cpu`, `cuda` or `cuda:N`. By default Canter chooses.")]
Devices = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="`cpu`, `cuda` or `cuda:N`; several, separated by commas; or `all`. By default the device that "
        "should be faster for the run.",
    ),
]
Episodes = Annotated[
    int, Option(min=0, metavar="N", help="The number of episodes in each evaluation. 0 skips the final evaluation.")
]
EvalEvery = Annotated[
    str | None, Option(metavar="N", help="Evaluate every N steps, and keep the best policy in `best.safetensors`.")
]
StopAt = Annotated[
    float | None, Option(metavar="RETURN", help="Stop training once an evaluation reaches this mean return.")
]
CheckpointSeconds = Annotated[float, Option(metavar="S", help="The number of seconds between checkpoints.")]
Workers = Annotated[
    int | None,
    Option(
        metavar="N",
        help="The number of worker processes that step Python envs beside the main process. 0 uses none. By "
        "default Canter chooses.",
    ),
]
Track = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="Log to an experiment tracker: `mlflow` or `wandb`. `none` turns tracking off for a resumed run. "
        "Repeatable.",
    ),
]
RayWorkers = Annotated[int | None, Option(metavar="N", help="The number of Ray actors that collect rollouts.")]
RayAddress = Annotated[
    str | None,
    Option(metavar="HOST:PORT", help="The Ray cluster for `--n-workers`. By default Canter starts a local one."),
]


def train(
    algorithm: Annotated[str, Argument(help="The algorithm's name, as in `canter list`.")],
    env: Annotated[
        str | None, Argument(help="A Gymnasium id, or your own env as `FILE.py:NAME`. Optional with `--dataset`.")
    ] = None,
    steps: Annotated[
        str | None,
        Option(
            metavar="N",
            help="How long to train, such as `1e6`: env steps, or gradient updates when offline. Overrides the "
            "config's `total_timesteps`.",
        ),
    ] = None,
    seed: Seed = 0,
    config: ConfigFile = None,
    assignments: Assignments = None,
    preset: Preset = True,
    env_args: EnvArgs = None,
    wrappers: Wrappers = None,
    train_reset_options: TrainResetOptions = None,
    info_keys: InfoKeys = None,
    eval_env: EvalEnv = None,
    eval_env_args: EvalEnvArgs = None,
    reset_options: ResetOptions = None,
    init_from: InitFrom = None,
    teacher: TeacherPath = None,
    opponents: Opponents = None,
    datasets: Datasets = None,
    dataset_options: DatasetOptions = None,
    online: Online = None,
    out: Out = None,
    overwrite: Overwrite = False,
    loop: Annotated[
        str,
        Option(
            metavar="KIND",
            help="How envs are stepped: `compiled` inside the JAX program, which needs a JAX env; `host` from Python;"
            " or `auto`, which compiles where it can.",
        ),
    ] = "auto",
    device: Devices = None,
    episodes: Episodes = 20,
    eval_every: EvalEvery = None,
    stop_at: StopAt = None,
    track: Track = None,
    checkpoint_seconds: CheckpointSeconds = 60,
    env_workers: Workers = None,
    n_workers: RayWorkers = None,
    ray_address: RayAddress = None,
) -> None:
    """Train a new agent, then evaluate it.

    Checkpoints, metrics and a learning curve are written to the run folder. Ctrl-C saves a checkpoint, from which
    `canter resume` continues.
    """
    from canter.runs.folder import unused_folder

    keys = with_opponents(config_keys(config, assignments, step_count("--steps", steps)), opponents)
    if steps is not None:
        keys["total_timesteps"] = step_count("--steps", steps)
    from canter.trainer import Trainer

    dataset = read_dataset(datasets, dataset_options, init_from)
    setup = env_setup(env_args, wrappers, train_reset_options, info_keys, eval_env, eval_env_args, reset_options)
    _check_phase(algorithm, env, dataset, online, evaluates=not eval_env and (eval_every, stop_at) != (None, None))
    folder = out or unused_folder(algorithm.lower(), subject_of(env, dataset))
    options: dict[str, Any] = {"callbacks": evaluation_callbacks(episodes, eval_every, stop_at), "progress": True}
    options |= {"device": device, "checkpoint_seconds": checkpoint_seconds, "env_workers": env_workers}
    options |= {"loop": loop, "n_workers": n_workers or 0, "ray_address": ray_address, "overwrite": overwrite}
    options |= {"init_from": init_from, "teacher": teacher, "trackers": tracker_names(track), **setup.arguments()}
    typed = typed_words(env, datasets, dataset_options) | typed_setup(setup) | typed_scripts(opponents)
    with Trainer(algorithm, env, keys, seed, dataset=dataset, preset=preset, log_dir=folder, **options) as trainer:
        train_and_report(trainer, None, online, episodes, typed)


def evaluate(
    path: Annotated[Path, Argument(metavar="DIR", help="A run folder, or a checkpoint file.")],
    episodes: Annotated[int, Option(min=1, metavar="N", help="The number of episodes to run.")] = 20,
    seed: Annotated[
        int, Option(metavar="S", help="The seed of the first episode. Episode i uses this seed plus i.")
    ] = 0,
    max_steps: Annotated[
        int | None, Option(min=1, metavar="N", help="Cut off an episode after N steps. By default 100,000.")
    ] = None,
    env: Annotated[
        str | None,
        Option(
            "--env",
            "--eval-env",
            metavar="ENV",
            help="The env to evaluate in. Needed if the run trained in your own env (`FILE.py:NAME`) or without an "
            "env.",
        ),
    ] = None,
    env_args: EnvArgs = None,
    wrappers: Wrappers = None,
    reset_options: ResetOptions = None,
    info_keys: InfoKeys = None,
    datasets: Datasets = None,
    dataset_options: DatasetOptions = None,
    opponents: Rivals = None,
    opening_moves: OpeningMoves = None,
    stochastic: Annotated[
        bool, Option("--stochastic", help="Sample actions, as in training, instead of acting deterministically.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    per_episode: Annotated[bool, Option("--per-episode", help="Also print each episode's results.")] = False,
    device: Device = None,
) -> None:
    """Evaluate a trained agent in an env, or on a dataset.

    With `--dataset`, no episodes are run: the policy's value is estimated from the logged episodes (off-policy
    evaluation).
    """
    of_episodes = env, env_args, wrappers, reset_options, info_keys, per_episode, max_steps, opponents, opening_moves
    if datasets and any(of_episodes):
        raise InvalidHyperparameter("--dataset plays no episodes, so it takes none of an env's options. Give one kind.")
    if (dataset := read_dataset(datasets, dataset_options, path)) is not None:
        estimate_from(path, dataset, device, stochastic, as_json)
        return
    from canter.trainer import Trainer

    setup = env_setup(env_args, wrappers, info_keys=info_keys, reset_options=reset_options)
    with Trainer.from_checkpoint(path, info_keys=setup.info_keys, device=device, progress=True) as trainer:
        trained_in = _training_env(trainer)
        trainer._run.envs.use(trainer._run.envs.setup.updated(env_setup(wrappers=wrappers)))
        where: dict[str, Any] = {"env": env, "env_kwargs": setup.env_kwargs, "options": setup.eval_options or None}
        where |= {"opponent": opponent_in(path, opponents), "opening_moves": opening_moves}
        result = trainer.evaluate(episodes, seed, deterministic=not stochastic, max_steps=max_steps, **where)
    columns = {"return": result.returns, "length": result.lengths, **{f"info/{k}": x for k, x in result.infos.items()}}
    columns |= {f"team_return/{name}": x for name, x in result.team_returns.items()}
    columns |= {f"agent_return/{name}": x for name, x in result.agent_returns.items()}
    rows = [
        {"episode": i} | {name: x[i].item() for name, x in columns.items() if math.isfinite(x[i])}
        for i in range(result.n_episodes if per_episode else 0)
    ]
    if as_json:
        print(json.dumps(dict(result) | by_seat(result) | ({"episodes": rows} if rows else {})))
    else:
        print(
            *("  ".join(f"{name} {x:.6g}" for name, x in row.items()) for row in rows),
            _summary(result, trainer, trained_in),
            sep="\n",
        )


def config_keys(config: Path | None, assignments: list[str] | None, steps: int | None = None) -> dict[str, Any]:
    """The config from `--config` and `--set`. `steps` is the run's length, if a flag gives one."""
    from canter.config.files import parse_assignments, read_config
    from canter.runs.horizon import outgrows

    stored, assigned = read_config(config) if config else {}, parse_assignments(assignments or [])
    if outgrows(stored, steps or assigned.get("total_timesteps")):
        del stored["schedule_steps"]
    return stored | assigned


def tracker_names(track: list[str] | None) -> list[str] | None:
    """The trackers that `--track` names. None without the flag, so that a resumed run keeps its trackers."""
    return [name for name in track if name != "none"] if track else None


def subject_of(env: str | None, dataset: Any) -> str:
    """What a new run's folder is named after."""
    return env.rpartition(":")[2] if env else getattr(dataset, "name", "")


def step_count(flag: str, text: str | None) -> int | None:
    from canter.config.kinds import LargeCount, parse

    return None if text is None else parse(flag, text.replace("_", ""), LargeCount)


def evaluation_callbacks(
    episodes: int | None, eval_every: str | None, stop_at: float | None, facts: "Facts | None" = None
) -> list[Any]:
    """The run's `EvalCallback`s. For a resumed run, the flags override the settings of the first."""
    from canter.config.kinds import check_keys
    from canter.training.callbacks import EvalCallback

    first, further = (facts.evaluation or {}, facts.further_evaluations) if facts else ({}, [])
    if eval_every is None and stop_at is None and not first:
        return []
    for stored in (first, *further):
        keys = ("every", "n_episodes", "seed", "stop_at", "patience", "max_steps", "name")
        check_keys(stored, keys, "run.json's evaluation")
    given = {"every": step_count("--eval-every", eval_every), "n_episodes": episodes or None, "stop_at": stop_at}
    first = {"n_episodes": 20, **first, **{key: value for key, value in given.items() if value is not None}}
    return [EvalCallback(**arguments) for arguments in (first, *further)]


def _check_phase(algorithm: str, env: str | None, dataset: Any, online: bool | None, evaluates: bool) -> None:
    """Check `--online` and `--offline` early: `Trainer.train` would only after `--overwrite` emptied the folder."""
    from canter.algorithms.registry import algorithm_class
    from canter.training.run import check_learns_online

    if online is False and dataset is None:
        raise InvalidHyperparameter("--offline needs a --dataset.")
    if online:
        check_learns_online(algorithm_class(algorithm)())
    if env is None and (online or evaluates):
        flag = "--online" if online else "--eval-every or --stop-at"
        raise InvalidHyperparameter(f"{flag} needs an env, as in `canter train {algorithm} ENV`.")


def typed_words(env: str | None, datasets: list[str] | None, options: list[str] | None) -> dict[str, list[str]]:
    """The flags that `canter resume` must be given again: a checkpoint stores neither a user's env nor a dataset."""
    from canter.envs.by_name import names_code

    typed = {"env": [env] if env and names_code(env) else None, "dataset": datasets, "dataset-option": options}
    return {flag: words for flag, words in typed.items() if words}


def train_and_report(
    trainer: "Trainer", steps: int | None, online: bool | None, episodes: int, typed: dict[str, list[str]]
) -> None:
    trainer._options.typed, trainer._options.episodes = typed, episodes
    if episodes:
        trainer._run.envs.check_evaluation_is_stored()
    trainer.train(steps, online=online)
    print(f"Trained for {trainer.num_timesteps:,} steps in all.")
    report_results(trainer, episodes)


def report_results(trainer: "Trainer", episodes: int) -> None:
    from canter.runs.folder import BEST, CHECKPOINT, CURVE, RunFolder, shown

    report_kept_weights(trainer)
    if episodes and trainer.has_env:
        print(_summary(trainer._final_evaluation(episodes), trainer, _training_env(trainer)))
    elif episodes and (name := trainer._run.record.env_name):
        print(f"It is not evaluated, since its env ({name}) is not stored. Pass that again, with --env.")
    assert trainer.log_dir
    bests = [("Best policy", name) for name in (BEST, *RunFolder(trainer.log_dir).named_bests())]
    for label, name in (("Checkpoint", CHECKPOINT), *bests, ("Learning curve", CURVE)):
        if (trainer.log_dir / name).exists():
            print(f"{label}: {shown(trainer.log_dir / name)}")
    if not (trainer.has_env or trainer._run.record.online):
        report_estimate(trainer)


def _training_env(trainer: "Trainer") -> str:
    from canter.training.run_envs import env_label

    record = trainer._run.record
    return env_label(record.env_name, record.env_variant)


def _summary(result: "Evaluation", trainer: "Trainer", trained_in: str) -> str:
    is_elsewhere = trained_in and trainer._evaluated_in != trained_in
    lines = [f"Evaluated in {trainer._evaluated_in}"] if is_elsewhere else []
    own = [f"Mean {name}: {value:.6g}" for name, value in result.items() if name.startswith("info/")]
    own += [] if result.success_rate is None else [f"Success rate: {result.success_rate:.1%}"]
    cut_off = f"; {result.n_cut_off} cut off before their end" if result.n_cut_off else ""
    lines.append(
        f"Evaluated return: {result.mean_reward:.1f} +/- {result.std_reward:.1f} over {result.n_episodes} episodes "
        f"(from {result.min_reward:.1f} to {result.max_reward:.1f}, mean length {result.mean_length:.0f}{cut_off})"
        if "mean_reward" in result
        else f"Evaluated {result.n_episodes} episodes (mean length {result.mean_length:.0f}{cut_off})"
    )
    return "\n".join([*lines, *return_lines(result), *own, *game_summary(result)])

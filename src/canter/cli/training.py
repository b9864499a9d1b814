"""`canter train`, `resume` and `eval`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from canter.errors import InvalidHyperparameter

if TYPE_CHECKING:
    from canter.trainer import Trainer
    from canter.training.evaluation import Evaluation

Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a config key; may repeat.")]
RunPath = Annotated[Path, Argument(metavar="DIR", help="A run folder.")]
OwnEnv = Annotated[str | None, Option("--env", metavar="ENV", help="The env again, if it was your own.")]
Device = Annotated[str | None, Option(metavar="NAME", help="cpu, cuda or cuda:N. By default a GPU if there is one.")]
Episodes = Annotated[int, Option(min=0, metavar="N", help="Episodes in each evaluation; 0 skips the one at the end.")]
EvalEvery = Annotated[str | None, Option(metavar="N", help="Evaluate every N steps, and keep best.safetensors.")]
StopAt = Annotated[float | None, Option(metavar="RETURN", help="Stop once an evaluation reaches this mean return.")]
CheckpointSeconds = Annotated[float, Option(metavar="S", help="Seconds between checkpoints.")]
Workers = Annotated[int | None, Option(metavar="N", help="Further processes that step Python envs.")]


def train(
    algorithm: Annotated[str, Argument(help="A name from `canter list`.")],
    env: Annotated[str, Argument(help="A Gymnasium id, or FILE.py:NAME.")],
    steps: Annotated[str | None, Option(metavar="N", help="Env steps, such as 1e6. By default the preset's.")] = None,
    seed: Annotated[int, Option(metavar="S")] = 0,
    config: Annotated[Path | None, Option(metavar="FILE", help="A YAML, TOML or JSON file of config keys.")] = None,
    assignments: Assignments = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The run folder. By default a new one in runs/.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a run that is already in --out.")] = False,
    loop: Annotated[str, Option(metavar="KIND", help="auto, compiled or host.")] = "auto",
    device: Device = None,
    episodes: Episodes = 20,
    eval_every: EvalEvery = None,
    stop_at: StopAt = None,
    checkpoint_seconds: CheckpointSeconds = 60,
    env_workers: Workers = None,
) -> None:
    """Train a new agent, then evaluate it."""
    from canter.runs.config_files import parse_assignments, read_config
    from canter.runs.folder import unused_folder

    keys = (read_config(config) if config else {}) | parse_assignments(assignments or [])
    if steps is not None:
        keys["total_timesteps"] = _step_count("--steps", steps)
    from canter.trainer import Trainer

    folder = out or unused_folder(algorithm.lower(), env.rpartition(":")[2])
    options = _options(device, episodes, eval_every, stop_at, checkpoint_seconds, env_workers)
    with Trainer(algorithm, env, keys, seed, log_dir=folder, overwrite=overwrite, loop=loop, **options) as trainer:  # type: ignore[arg-type]
        _train_and_report(trainer, None, episodes)


def resume(
    folder: RunPath,
    steps: Annotated[str | None, Option(metavar="N", help="Further env steps. By default what is left.")] = None,
    assignments: Assignments = None,
    env: OwnEnv = None,
    device: Device = None,
    episodes: Episodes = 20,
    eval_every: EvalEvery = None,
    stop_at: StopAt = None,
    checkpoint_seconds: CheckpointSeconds = 60,
    env_workers: Workers = None,
) -> None:
    """Go on training from a run's checkpoint."""
    from canter.runs.config_files import parse_assignments

    count, keys = _step_count("--steps", steps), parse_assignments(assignments or [])
    if folder.is_file():
        raise InvalidHyperparameter(f"resume takes a run folder, such as {folder.parent}, and not the file {folder}.")
    from canter.trainer import Trainer

    options = _options(device, episodes, eval_every, stop_at, checkpoint_seconds, env_workers)
    with Trainer.from_checkpoint(folder, env, config=keys, **options) as trainer:
        if count or trainer.remaining_timesteps:
            _train_and_report(trainer, count, episodes)
        else:
            print(f"This run finished at step {trainer.num_timesteps:,}. To train it further, give --steps.")


def evaluate(
    path: Annotated[Path, Argument(metavar="DIR", help="A run folder, or a checkpoint file.")],
    episodes: Annotated[int, Option(min=1, metavar="N")] = 20,
    seed: Annotated[int, Option(metavar="S", help="Episode i starts from this seed plus i.")] = 0,
    env: OwnEnv = None,
    stochastic: Annotated[bool, Option("--stochastic", help="Sample actions, as training does.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    device: Device = None,
) -> None:
    """Score a trained agent in the real env."""
    from canter.trainer import Trainer

    with Trainer.from_checkpoint(path, env, device=device) as trainer:
        result = trainer.evaluate(episodes, seed, deterministic=not stochastic)
    print(json.dumps(dict(result)) if as_json else _summary(result))


def _step_count(flag: str, text: str | None) -> int | None:
    from canter.runs.config import LargeCount, parse

    return None if text is None else parse(flag, text.replace("_", ""), LargeCount)


def _options(
    device: str | None,
    episodes: int,
    eval_every: str | None,
    stop_at: float | None,
    checkpoint_seconds: float,
    env_workers: int | None,
) -> dict[str, Any]:
    from canter.training.callbacks import EvalCallback

    callbacks = []
    if eval_every is not None or stop_at is not None:
        every = _step_count("--eval-every", eval_every) or 10_000
        callbacks.append(EvalCallback(every, n_episodes=episodes or 20, stop_at=stop_at))
    return {
        "callbacks": callbacks,
        "device": device,
        "progress": True,
        "checkpoint_seconds": checkpoint_seconds,
        "env_workers": env_workers,
    }


def _train_and_report(trainer: "Trainer", steps: int | None, episodes: int) -> None:
    from canter.runs.folder import BEST, CHECKPOINT, CURVE

    trainer.train(steps)
    print(f"Trained for {trainer.num_timesteps:,} steps.")
    if episodes:
        print(_summary(trainer.evaluate(episodes)))
    assert trainer.log_dir
    for label, name in (("Checkpoint", CHECKPOINT), ("Best policy", BEST), ("Learning curve", CURVE)):
        if (trainer.log_dir / name).exists():
            print(f"{label}: {trainer.log_dir / name}")


def _summary(result: "Evaluation") -> str:
    return (
        f"Evaluated return: {result.mean_reward:.1f} +/- {result.std_reward:.1f} over {result.n_episodes} episodes "
        f"(from {result.min_reward:.1f} to {result.max_reward:.1f}, mean length {result.mean_length:.0f})"
    )

"""How far a cloned policy falls once `ppo` or `sac` trains it further with `init_from`, all at their defaults.

`python -m benchmarks.warm_start [ALGORITHM ENV [DATASET]]` runs one row, with your own demonstrations if you name some.
"""

import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import ROOT, print_table

KEPT = ROOT / "runs" / "warm_start"
CLONING_UPDATES, DEMONSTRATIONS, EPISODES = 3_000, 30, 10


class Task(NamedTuple):
    """The teacher is `ppo` after `teacher_steps`, which is less than it could use."""

    teacher_steps: int
    steps: int
    evaluate_every: int


TASKS = {
    ("ppo", "CartPole-v1"): Task(10_000, 100_000, 2_048),
    ("ppo", "Pendulum-v1"): Task(60_000, 100_000, 2_048),
    ("ppo", "Hopper-v5"): Task(1_000_000, 100_000, 4_096),
    ("sac", "Pendulum-v1"): Task(60_000, 20_000, 500),
    ("sac", "Hopper-v5"): Task(1_000_000, 20_000, 1_000),
}


def demonstrations(env: str, teacher_steps: int) -> Path:
    from canter import Trainer
    from canter.inference.collecting import collect

    if not (data := KEPT / f"{env}-data").exists():
        with Trainer("ppo", env, log_dir=KEPT / f"{env}-teacher", overwrite=True, progress=False) as teacher:
            teacher.train(teacher_steps)
        collect(teacher.log_dir, None, data, DEMONSTRATIONS, seed=1_000)
    return data


def scores(algorithm: str, env: str, dataset: Path, seed: int) -> tuple[float, list[float]]:
    """The clone's mean return, and those of the run that starts from it, all on the same starts."""
    from canter import EvalCallback, Trainer

    task, folder = TASKS[algorithm, env], KEPT / f"{env}-{dataset.stem}-clone-{seed}"
    if not (folder / "checkpoint.safetensors").exists():
        options = {"dataset": dataset, "preset": False, "log_dir": folder, "overwrite": True, "progress": False}
        with Trainer("bc", env, {}, seed, **options) as cloning:
            cloning.train(CLONING_UPDATES)
    watching = EvalCallback(task.evaluate_every, n_episodes=EPISODES)
    with Trainer.from_checkpoint(folder) as clone:
        before = clone.evaluate(EPISODES).mean_reward
    config = {"total_timesteps": task.steps}
    with Trainer(algorithm, env, config, seed, init_from=folder, callbacks=watching, progress=False) as trainer:
        trainer.train()
    return before, [result.mean_reward for _, result in watching.history]


def row(algorithm: str, env: str, dataset: Path | None, n_seeds: int) -> list[str]:
    """Returns may be negative, so a share is of what the clone gains over random play."""
    from canter.validation.controls import RANDOM, untrained_scores

    task, random = TASKS[algorithm, env], untrained_scores(env, EPISODES, 0)[RANDOM]
    runs = [scores(algorithm, env, dataset or demonstrations(env, task.teacher_steps), s) for s in range(n_seeds)]
    figures = [
        [
            f"{before:,.0f}",
            f"{min(after):,.0f}",
            f"{(min(after) - random) / (before - random):.0%}",
            f"{after[-1]:,.0f}",
        ]
        for before, after in runs
    ]
    return [algorithm, env, f"{task.steps:,}", f"{random:,.0f}", *map(" / ".join, zip(*figures, strict=True))]


def main(rounds: int = 3, only: tuple[str, str] | None = None, dataset: Path | None = None) -> None:
    """`rounds` are seeds, each with a clone of its own."""
    rows = [row(*task, dataset, rounds) for task in ([only] if only else TASKS)]
    print_table(
        "Mean return, for each seed",
        ["Algorithm", "Env", "Steps", "Random", "Clone", "Lowest", "Lowest share", "Last"],
        rows,
    )


if __name__ == "__main__":
    words = sys.argv[1:]
    main(3, (words[0], words[1]) if words else None, Path(words[2]) if words[2:] else None)

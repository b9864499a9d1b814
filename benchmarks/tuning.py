"""Whether `tune` beats defaults that fall short, and its time beside that of its trials run one after another."""

import statistics
import tempfile
import time
import warnings
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.harness import print_table

TRIALS, EPISODES = 32, 10
STEPS, TOO_FEW_STEPS = 100_000, 40_000  # The defaults solve the task in the first, and not in the second.
TASK = "ppo", "Pendulum-v1"  # It trains in the JAX port, with no preset, and is scored in Gymnasium's env.
FURTHER_SEEDS = range(8)


def clocks() -> np.ndarray:
    """Wall seconds and CPU seconds."""
    return np.array([time.perf_counter(), time.process_time()])


def tuned(seed: int, trials: int = TRIALS, steps: int = STEPS) -> Any:
    from canter import tune

    with tempfile.TemporaryDirectory() as folder:
        return tune(
            *TASK, preset=False, trials=trials, total_timesteps=steps, seed=seed, log_dir=folder, progress=False
        )


def one_after_another(trials: list[Any], steps: int = STEPS) -> None:
    """What a tuner that knows nothing of Canter would do, in one process, with no pruning and no files."""
    from canter import Trainer
    from canter.config.schedule import falling

    for trial in trials:
        config = trial.values | {"learning_rate": falling(trial.values["learning_rate"])}
        with Trainer(*TASK, config, trial.number, preset=False, progress=False) as trainer:
            trainer.train(steps)
            trainer.evaluate(EPISODES)


def checked(config: dict[str, Any], steps: int) -> float:
    """The mean return on further seeds, apart from `tune`."""
    from canter import sweep

    members = sweep(*TASK, config, preset=False, seeds=FURTHER_SEEDS, total_timesteps=steps, progress=False)
    return statistics.mean(member.trainer.evaluate(EPISODES).mean_reward for member in members)


def main(rounds: int = 3) -> None:
    """One study is timed, and each round has a further one where the defaults fall short."""
    from canter.tuning.search import Search

    warnings.simplefilter("ignore")
    one_after_another(tuned(0, trials=2, steps=1).trials[:1], steps=1)  # Fills the compile cache.
    close, searched, began = Search._close, [], clocks()
    with mock.patch.object(Search, "_close", lambda search: searched.append(clocks()) or close(search)):
        first = tuned(0)
    ended = clocks()
    one_after_another(first.trials)
    runs = clocks() - ended
    times = {f"{TRIALS} runs, one after another": runs, f"{TRIALS} trials": searched[0] - began}
    times["The whole study, with its 22 runs on fresh seeds"] = ended - began
    rows = [[name, f"{x[0]:.0f}", f"{x[1]:.0f}", f"{x[0] / runs[0]:.2f}"] for name, x in times.items()]
    print_table(f"Time, at {STEPS:,} steps", ["Work", "Seconds", "CPU seconds", "Share of the time"], rows)

    studies = [(STEPS, 0, first), *((TOO_FEW_STEPS, seed, tuned(seed, steps=TOO_FEW_STEPS)) for seed in range(rounds))]
    rows, defaults = [], {steps: checked({}, steps) for steps in {x[0] for x in studies}}
    for steps, seed, found in studies:
        again = checked(found.config, steps) if found.beats_defaults else defaults[steps]
        scores = found.default_score, found.score, defaults[steps], again
        rows.append([f"{steps:,}", seed, "yes" if found.beats_defaults else "no", *(f"{x:,.0f}" for x in scores)])
    header = [
        "Steps",
        "Seed",
        "Beats the defaults",
        "`default_score`",
        "`score`",
        "Defaults, checked",
        "Tuned, checked",
    ]
    print_table("Mean return", header, rows)

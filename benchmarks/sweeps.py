"""A sweep of 8 seeds beside one seed."""

import time
import warnings
from functools import partial

from benchmarks.harness import print_table, take_turns, times

SEEDS = 8
_REPLAY = {"n_envs": 1, "gradient_steps": 1, "buffer_size": 100_000, "learning_starts": 16}
# The env, the config of the training benchmark's row, and each seed's steps.
ROWS = {
    "ppo": ("CartPole-v1", {"n_envs": 8, "n_steps": 128, "n_epochs": 4, "batch_size": 256}, 102_400),
    "dqn": ("CartPole-v1", _REPLAY | {"train_freq": 4, "batch_size": 64, "hidden_sizes": (64, 64)}, 20_000),
    "sac": ("Pendulum-v1", _REPLAY | {"train_freq": 1, "batch_size": 256, "hidden_sizes": (256, 256)}, 200),
}


def timed_sweep(algorithm: object, env: str, n_seeds: int, steps: int) -> dict[str, float]:
    """Steps a second over all seeds: once compiled, and over the whole call. One seed is an ordinary Trainer."""
    from canter import sweep

    start = time.perf_counter()
    members = sweep(algorithm, env, seeds=range(n_seeds), total_timesteps=steps, progress=False)
    seconds = time.perf_counter() - start
    assert not any(member.error for member in members)
    done = sum(member.metrics["step"] for member in members)
    return {"training": n_seeds * members[0].metrics["steps_per_second"], "whole": done / seconds}


def main(rounds: int = 3) -> None:
    from canter.algorithms.registry import ALGORITHMS

    warnings.filterwarnings("ignore", message=".* is experimental")
    table = []
    for name, (env, config, steps) in ROWS.items():
        algorithm = ALGORITHMS[name](**config)
        for n_seeds in (1, SEEDS):  # Fills the compile cache.
            timed_sweep(algorithm, env, n_seeds, 1)
        one, many = take_turns({n: partial(timed_sweep, algorithm, env, n, steps) for n in (1, SEEDS)}, rounds).values()
        training, whole = (many[key].median / one[key].median for key in ("training", "whole"))
        table.append([f"`{name}`", times(training), times(whole)])
    header = ["Algorithm", "While training", "Over the whole call"]
    print_table(f"Env steps a second of {SEEDS} seeds together, over those of one", header, table)

"""Whether time per step, and memory, stay flat as a run grows."""

import json
import sys
import time
from dataclasses import replace

import psutil

from benchmarks.harness import Contender, print_table, take_turns

_DQN = {"train_freq": 4, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 256}
_PPO = {"n_steps": 128, "n_epochs": 4, "batch_size": 256}
# The algorithm, its config and steps, what is made ten times as large, and the further bytes of data that this holds.
CASES = {
    "DQN, replay capacity": ("dqn", _DQN, 100_000, {"buffer_size": 1_000_000}, 43 * 900_000),
    "Prioritized DQN, replay capacity": (
        "dqn",
        _DQN | {"prioritized": True},
        50_000,
        {"buffer_size": 1_000_000},
        47 * 900_000,
    ),
    "DQN, run length (replay full)": ("dqn", _DQN | {"buffer_size": 10_000}, 50_000, {"steps": 500_000}, 0),
    "PPO, number of envs": ("ppo", _PPO | {"n_envs": 8}, 409_600, {"n_envs": 80}, 47 * 128 * 72),
}


def measure(case: str, grown: bool) -> dict[str, float]:
    from canter import Trainer
    from canter.algorithms.registry import ALGORITHMS

    name, config, steps, growth, _ = CASES[case]
    config = config | {"steps": steps} | (growth if grown else {})
    steps = config.pop("steps")
    trainer = Trainer(ALGORITHMS[name](**config), "CartPole-v1", progress=False)
    trainer.train(20_480)
    start = time.perf_counter()
    trainer.train(steps)
    return {"us": (time.perf_counter() - start) / steps * 1e6, "mb": psutil.Process().memory_info().rss / 1e6}


def main(rounds: int = 3) -> None:
    rows = []
    for case, (*_, data_bytes) in CASES.items():
        base = Contender("benchmarks.scaling", [case, "base"])
        contenders = {"base": base.measure, "grown": replace(base, arguments=[case, "grown"]).measure}
        take_turns(contenders, 1)  # Compiling leaves memory behind, so all that count start from the cache.
        small, large = take_turns(contenders, rounds).values()
        ratio, growth = large["us"].median / small["us"].median, large["mb"].median - small["mb"].median
        rows.append([case, small["us"], large["us"], f"{ratio:.2f}x", f"{growth:+.0f}", f"{data_bytes / 1e6:+.0f}"])
    header = ["Ten times the", "µs a step before", "after", "Ratio", "Memory, MB", "of which data"]
    print_table("Growth, on CartPole", header, rows)


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], sys.argv[2] == "grown")))

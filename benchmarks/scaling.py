"""Whether time per step, and memory, stay flat as a run grows."""

import json
import sys
import time

import psutil

from benchmarks.harness import Contender, print_table
from benchmarks.timing import time_in_turns

_DQN = {"buffer_size": 100_000, "learning_starts": 256, "age": 1_000, "turn": 10_000}
_PPO = {"n_envs": 8, "n_steps": 128, "n_epochs": 4, "batch_size": 256, "age": 1, "turn": 51_200}
# The algorithm; its config, with the steps before timing and in each turn; what grows; and the further bytes it holds.
CASES = {
    "replay capacity, DQN": ("dqn", _DQN, "buffer_size", 43 * 900_000),
    "replay capacity, prioritized DQN": ("dqn", _DQN | {"prioritized": True}, "buffer_size", 47 * 900_000),
    "run length, DQN with replay full": ("dqn", _DQN | {"buffer_size": 10_000, "age": 50_000}, "age", 0),
    "number of envs, PPO": ("ppo", _PPO, "n_envs", 47 * 128 * 72),
}


def serve(case: str, factor: int) -> None:
    from canter import Trainer
    from canter.algorithms.registry import ALGORITHMS

    name, config, grows, _ = CASES[case]
    config = config | {grows: config[grows] * factor}
    age, turn = config.pop("age"), config.pop("turn")
    trainer = Trainer(ALGORITHMS[name](**config), "CartPole-v1", progress=False)
    trainer.train(age)
    print("{}", flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        trainer.train(turn)
        seconds, memory = time.perf_counter() - start, psutil.Process().memory_info().rss
        print(json.dumps({"us": seconds / turn * 1e6, "mb": memory / 1e6}), flush=True)


def main(rounds: int = 3) -> None:
    rows = []
    for case, (*_, data_bytes) in CASES.items():
        sizes = {
            n: Contender("benchmarks.scaling", [case, n], environment={"CANTER_CACHE_DIR": ""}) for n in ("1", "10")
        }
        small, large = time_in_turns(sizes, max(1, rounds // 2)).values()
        ratio, growth = large["us"].median / small["us"].median, large["mb"].median - small["mb"].median
        rows.append([case, f"{ratio:.2f}x", f"{growth:+.0f}", f"{data_bytes / 1e6:+.0f}"])
    header = ["Ten times the", "Time a step", "Memory, MB", "Size of the further data, MB"]
    print_table("Growth, on CartPole", header, rows)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))

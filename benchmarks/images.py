"""The memory and the speed of DQN on Pong, with its preset but a small replay. It learns nothing in that time."""

import importlib.util
import json
import sys
import time

import psutil

from benchmarks.harness import Contender, number, print_table, take_turns

CAPACITY, WARM_UP, LEARNING_STARTS, TURN = 8_000, 1_000, 12_000, 300


def serve() -> None:
    from canter import Trainer

    config = {"buffer_size": CAPACITY, "learning_starts": LEARNING_STARTS + 1}
    trainer, process = Trainer("dqn", "ALE/Pong-v5", config, progress=False), psutil.Process()

    def train(steps: int) -> dict[str, float]:
        before, start = process.memory_info().rss, time.perf_counter()
        trainer.train(steps)
        after = process.memory_info().rss
        return {"steps": steps, "speed": steps / (time.perf_counter() - start), "growth": after - before, "rss": after}

    print(json.dumps(train(WARM_UP)), flush=True)
    for line in sys.stdin:
        print(json.dumps(train(int(line))), flush=True)


def main(rounds: int = 3) -> None:
    if importlib.util.find_spec("ale_py") is None:
        print('\nSkipping images, which needs ale_py: pip install ".[atari]"')
        return
    with Contender("benchmarks.images", []).running() as (_, train):
        filling, full = train(f"{CAPACITY - WARM_UP}\n"), train(f"{LEARNING_STARTS - CAPACITY}\n")
        train(f"{TURN}\n")  # It compiles the update.
        turns = take_turns({"dqn": lambda: train(f"{TURN}\n")}, rounds)["dqn"]
    learning = {key: sum(turns[key].values) for key in ("steps", "growth")}
    learning |= {"speed": turns["speed"].median, "rss": turns["rss"].values[-1]}
    phases = {"filling replay": filling, "replay full": full, "replay full, learning": learning}
    rows = [
        [name, number(x["steps"]), number(x["speed"]), f"{x['growth'] / 1e6:+.1f}", number(x["rss"] / 1e6)]
        for name, x in phases.items()
    ]
    print_table("DQN on ALE/Pong-v5", ["Phase", "Steps", "Steps a second", "Growth, MB", "Resident after, MB"], rows)
    per_step = filling["growth"] / filling["steps"]
    print_table("Replay's resident memory", ["Bytes for a stored step"], [[number(per_step)]])


if __name__ == "__main__":
    serve()

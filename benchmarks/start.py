"""What a short command spends on things other than training."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Figure, print_table, take_turns
from benchmarks.processes import CANTER, seconds


def timed_run(folder: str) -> dict[str, float]:
    """The time in training follows from the run's own last `steps_per_second`, which leaves out compiling."""
    run = Path(folder, "run")
    whole = seconds([CANTER, "train", "ppo", "CartPole-v1", "--out", str(run)], folder)
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    *_, training = (row["step"] / row["steps_per_second"] for row in rows if "steps_per_second" in row)
    shutil.rmtree(run)
    return {"share": training / whole}


def main(rounds: int = 3) -> None:
    commands = {
        "import numpy": [sys.executable, "-c", "import numpy"],
        "import canter": [sys.executable, "-c", "import canter"],
        "canter --help": [CANTER, "--help"],
        "import jax": [sys.executable, "-c", "import jax"],
    }
    with tempfile.TemporaryDirectory() as folder:
        cold = {key: Figure([value]) for key, value in timed_run(folder).items()}
        warm = take_turns({"warm": lambda: timed_run(folder)}, 2 * rounds - 1)["warm"]
        turns = [[1e3 * seconds(command, folder) for command in commands.values()] for _ in range(3 * rounds)]
    rows = [[cache, f"{found['share'].median:.0%}"] for cache, found in (("cold", cold), ("warm", warm))]
    print_table("`canter train ppo CartPole-v1`", ["Compile cache", "Share of the time in training"], rows)
    figures = [Figure(values) for values in zip(*turns, strict=True)]
    rows = [[f"`{name}`", f, f"{f.median / figures[0].median:.2f}x"] for name, f in zip(commands, figures, strict=True)]
    print_table("Starting, in milliseconds", ["Command", "Time", "Against NumPy"], rows)

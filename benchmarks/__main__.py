"""`python -m benchmarks [PART]...` prints the tables of those parts, by default all."""

import argparse
import importlib
import subprocess
import sys

from benchmarks import chart, pages, training
from benchmarks.harness import PRINTED, ROOT
from benchmarks.workloads import WORKLOADS

SPEED = (
    *("score", "training", "slow_env", "acting", "processes", "start", "algorithms", "large_algorithms", "images"),
    *("offline", "language", "sweeps", "workers", "playground", "datasets", "tables", "scaling"),
    *("estimators", "replay"),
)
EXPERIMENTS = (
    *("defaults", "tuning", "warm_start", "hindsight", "privileged", "distillation", "estimating", "games", "teams"),
    *("playground_score", "zoo"),
)
GROUPS = {"speed": SPEED, "experiments": EXPERIMENTS}


def run(part: str, rounds: int, quick: bool, write: bool) -> None:
    if part == "training":
        picture = ROOT / ("docs/images" if write else "runs") / "speed.png"
        chart.draw(training.main(rounds, tuple(WORKLOADS), quick), picture)
    elif part in WORKLOADS:
        training.main(rounds, (part,), quick)
    else:
        importlib.import_module(f"benchmarks.{part}").main(rounds)
    if write:
        pages.write(part, "\n\n".join(PRINTED))


def main() -> int:
    names = [*GROUPS, *SPEED, *EXPERIMENTS, *WORKLOADS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(names)}")
    parser.add_argument("--rounds", type=int, default=3, help="turns or seeds; more give steadier figures")
    parser.add_argument("--quick", action="store_true", help="start peers side by side, and leave their starts untimed")
    parser.add_argument("--write", action="store_true", help="put the tables into the manual")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(names):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    parts = [part for name in given.parts or GROUPS for part in GROUPS.get(name, [name])]
    if given.write and set(parts) & set(WORKLOADS):
        parser.error("the manual's table has every training row: name the part `training`")
    if given.write and not given.parts:
        pages.write("machine", pages.machine())
    if given.write and not pages.are_of_this_machine():
        parser.error("the manual's figures are from another machine or version: name no parts, to replace them all")
    if len(parts) == 1:
        run(*parts, given.rounds, given.quick, given.write)
        return 0
    # A process each, so that no part inherits another's threads, memory or compiled programs.
    options = [f"--rounds={given.rounds}", *["--quick"] * given.quick, *["--write"] * given.write]
    failed = [part for part in parts if subprocess.call([sys.executable, "-m", "benchmarks", part, *options])]
    if failed:
        print(f"These parts failed: {', '.join(failed)}", file=sys.stderr)
    return len(failed)


if __name__ == "__main__":
    sys.exit(main())

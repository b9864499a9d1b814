"""How much of a slow simulator's own pace is left once SAC learns from it."""

from benchmarks.harness import number, print_table
from benchmarks.training import measure_row, simulator_seconds
from benchmarks.workloads import SLOW_ENV


def main(rounds: int = 3) -> None:
    pace = 1 / simulator_seconds(SLOW_ENV.env, n_steps=40)
    results = measure_row("slow_env", SLOW_ENV.peers, rounds, quick=True)
    rows = [[name, speed, f"{speed.median / pace:.0%}"] for name, (speed, _) in results.items()]
    header = ["Library", "Env steps a second", f"Share of the simulator's own {number(pace)}"]
    print_table(SLOW_ENV.title, header, rows)

"""The training rows beside the peers, each with its share of the floor."""

import contextlib
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import CORES, Contender, Figure, number, print_table, take_turns, times
from benchmarks.trainers import LIBRARIES, TRIALS
from benchmarks.workloads import WORKLOADS, Workload


class Result(NamedTuple):
    speed: Figure
    startup_seconds: str


def matmul_flops() -> float:
    """The best rate of large float32 products, on all cores."""
    import jax

    a, product, taken = jax.numpy.ones((2048, 2048)), jax.jit(lambda a: a @ a), []
    for _ in range(8):
        start = time.perf_counter()
        product(a).block_until_ready()
        taken.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(taken)


def simulator_seconds(made: str | Callable[[], Any], n_steps: int = 1000) -> float:
    """For a step of one env, with nothing else to do."""
    import gymnasium

    env, taken = made() if callable(made) else gymnasium.make(made), []
    for seed in range(5):
        env.reset(seed=seed)
        actions, start = [env.action_space.sample() for _ in range(n_steps)], time.perf_counter()
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()
        taken.append((time.perf_counter() - start) / n_steps)
    return float(np.median(taken))


def floor(work: Workload, flops: float) -> float:
    """Steps a second if only the matrix products, and a Python simulator spread over the cores, took any time."""
    in_python = callable(work.env) or work.env.startswith("HalfCheetah")
    simulated = simulator_seconds(work.env) / min(CORES, work.n_envs) if in_python else 0
    return 1 / (work.flops_per_step() / flops + simulated)


def measure_row(row: str, peers: Sequence[str], rounds: int, quick: bool) -> dict[str, Result]:
    """Contenders stay alive and take short turns. Each peer is tried on all cores and on one, and keeps the better.

    If `quick`, those two start at once, and so neither start is timed.
    """
    chosen, startups, began = {}, {}, time.perf_counter()
    with contextlib.ExitStack() as stack:
        # RLtools keeps its build there. So it compiles once for the row, in the start that is timed.
        environment = {"TMPDIR": stack.enter_context(tempfile.TemporaryDirectory())}
        for name in ("Canter", *peers):
            settings = [[]] if name == "Canter" else [[str(n)] for n in sorted({CORES, 1}, reverse=True)]
            ways = [Contender("benchmarks.trainers", [name, row, *x], name != "Canter", environment) for x in settings]
            at_once = len(ways) if quick and name != "RLtools" else 1
            with ThreadPoolExecutor(at_once) as pool:
                started, answers = zip(*pool.map(lambda way: stack.enter_context(way.running()), ways), strict=True)
            startups[name] = number(started[0]["startup_seconds"]) if at_once == 1 else "-"
            trial = take_turns(dict(enumerate(answers)), TRIALS)
            chosen[name] = answers[max(trial, key=lambda way: max(trial[way]["steps_per_second"].values))]
        found = take_turns(chosen, 2 * rounds - 1)
    results = {name: Result(found[name]["steps_per_second"], startups[name]) for name in chosen}
    so_far = ", ".join(f"{name} {result.speed}" for name, result in results.items())
    print(f"{row}, in {time.perf_counter() - began:.0f} s: {so_far}", file=sys.stderr, flush=True)
    return results


def ratios(speeds: dict[str, float]) -> str:
    """Canter against Stable-Baselines3, and against the fastest peer."""
    fastest = max((name for name in speeds if name != "Canter"), key=speeds.__getitem__)
    rivals = [name for name in speeds if name in ("SB3", fastest)]
    return "; ".join(f"{name}: {times(speeds['Canter'] / speeds[name])}" for name in rivals)


def main(rounds: int, rows: Sequence[str], quick: bool) -> dict[str, dict[str, float]]:
    """Returns the median speeds, by row title and library."""
    flops, speeds, startups, medians = matmul_flops(), [], [], {}
    for row in rows:
        work = WORKLOADS[row]
        results, limit = measure_row(row, work.peers, rounds, quick), floor(work, flops)
        medians[work.title] = median = {name: result.speed.median for name, result in results.items()}
        found = [results.get(name) for name in LIBRARIES]
        share = f"{median['Canter'] / limit:.0%} of {number(limit)}"
        speeds.append([work.title, *(result.speed if result else "-" for result in found), ratios(median), share])
        startups.append([work.title, *(result.startup_seconds if result else "-" for result in found)])
    header = ["Work", *LIBRARIES]
    title = f"Training, in env steps a second ({CORES} cores, {flops / 1e9:.0f} GFLOP/s)"
    print_table(title, [*header, "Canter against", "Share of floor"], speeds)
    print_table(
        "Start-up with nothing cached, in seconds: importing, compiling and a first short call", header, startups
    )
    return medians

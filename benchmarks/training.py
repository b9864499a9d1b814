"""The training rows beside the peers, each with its share of the floor."""

import contextlib
import itertools
import os
import time

import numpy as np

from benchmarks.harness import Contender, Figure, number, print_table, take_turns, verdict
from benchmarks.trainers import LIBRARIES
from benchmarks.workloads import WORKLOADS, Workload

PEERS = [name for name in LIBRARIES if name != "Canter"]
TARGETS = {
    "ppo": {"SB3": 25, "rejax": 1.5},
    "dqn": {"SB3": 12, "best peer": 5},
    "sac": {"SB3": 2.3, "best peer": 1.3},
    "cheetah": {"SB3": 3, "best peer": 3.5},
}
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def matmul_flops() -> float:
    """The best rate of large float32 products, on all cores."""
    import jax

    a, product, times = jax.numpy.ones((2048, 2048)), jax.jit(lambda a: a @ a), []
    for _ in range(8):
        start = time.perf_counter()
        product(a).block_until_ready()
        times.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(times)


def simulator_seconds(env_id: str) -> float:
    import gymnasium

    env, times = gymnasium.make(env_id), []
    for seed in range(5):
        env.reset(seed=seed)
        actions, start = [env.action_space.sample() for _ in range(1000)], time.perf_counter()
        for action in actions:
            env.step(action)
        times.append((time.perf_counter() - start) / len(actions))
    return float(np.median(times))


def floor(work: Workload, flops: float) -> float:
    """Steps a second if only the matrix products, and a simulator spread over all cores, took any time."""
    simulated = simulator_seconds(work.env) / CORES if work.env.startswith("HalfCheetah") else 0
    return 1 / (work.flops_per_step() / flops + simulated)


def measure_row(row: str, turns: int) -> dict[str, dict[str, Figure | str]]:
    """Contenders stay alive and take short turns. Each peer is tried on one core and on all, and keeps the better."""
    contenders = {("Canter", CORES): Contender("benchmarks.trainers", ["Canter", row])}
    for peer, cores in itertools.product(PEERS, {1, CORES}):
        if (peer, row) != ("rejax", "cheetah"):
            contenders[peer, cores] = Contender("benchmarks.trainers", [peer, row, str(cores)], is_peer=True)
    with contextlib.ExitStack() as stack:
        started = {key: stack.enter_context(contender.running()) for key, contender in contenders.items()}
        trial = take_turns({key: answer for key, (_, answer) in started.items() if key[0] != "Canter"}, 2)
        ranked = sorted(trial, key=lambda key: trial[key]["steps_per_second"].median)
        chosen = {key[0]: started[key] for key in [("Canter", CORES), *ranked]}
        found = take_turns({name: answer for name, (_, answer) in chosen.items()}, turns)
    return {name: found[name] | {"startup_seconds": number(chosen[name][0]["startup_seconds"])} for name in chosen}


def main(rounds: int = 3, rows: tuple[str, ...] = tuple(WORKLOADS)) -> dict[str, dict[str, float]]:
    """Returns the median speeds, by row title and library."""
    flops, speeds, startups, medians = matmul_flops(), [], [], {}
    for row in rows:
        work, results = WORKLOADS[row], measure_row(row, 2 * rounds - 1)
        medians[work.title] = median = {name: found["steps_per_second"].median for name, found in results.items()}
        rivals = median | {"best peer": max(speed for name, speed in median.items() if name != "Canter")}
        ratios = [f"{name}: {verdict(median['Canter'] / rivals[name], goal)}" for name, goal in TARGETS[row].items()]
        limit = floor(work, flops)
        for table, key in ((speeds, "steps_per_second"), (startups, "startup_seconds")):
            table.append([work.title, *(results[name][key] if name in results else "cannot" for name in LIBRARIES)])
        speeds[-1] += ["; ".join(ratios), f"{median['Canter'] / limit:.0%} of {number(limit)}"]
    header = ["Work", *LIBRARIES]
    title = f"Training, in env steps a second ({CORES} cores, {flops / 1e9:.0f} GFLOP/s)"
    print_table(title, [*header, "Canter against", "Share of floor"], speeds)
    print_table(
        "Start-up with nothing cached, in seconds: importing, compiling and a first short call", header, startups
    )
    return medians

"""A sweep of 256 seeds on a GPU: `python -m benchmarks.gpu_sweep`. It needs JAX with CUDA.

`--tiny` runs the same code at toy sizes on the CPU, to check it. Those figures say nothing about a GPU.
"""

import argparse
from functools import partial

import jax

from benchmarks.harness import print_table, take_turns
from benchmarks.sweeps import ROWS, timed_sweep
from canter.algorithms import PPO


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_sweep")
    parser.add_argument("--tiny", action="store_true")
    tiny = parser.parse_args().tiny
    if not tiny and jax.default_backend() != "gpu":
        parser.error("JAX has no GPU")
    env, config, _ = ROWS["ppo"]
    counts, steps, rounds = ((2,), 4_096, 1) if tiny else ((1, 8, 256), 512_000, 3)
    sweeps = {n: partial(timed_sweep, PPO(**config), env, n) for n in counts}
    for timed in sweeps.values():  # Fills the compile cache.
        timed(1)
    found = take_turns({n: partial(timed, steps) for n, timed in sweeps.items()}, rounds)
    rows = [[n, x["training"], x["whole"]] for n, x in found.items()]
    title = f"PPO on CartPole, {steps:,} steps a seed, in env steps a second, on {jax.devices()[0].device_kind}"
    print_table(title, ["Seeds", "Training", "The whole call"], rows)


if __name__ == "__main__":
    main()

"""Ray actors: what a second one gains, what a step and a broadcast cost, and the learner's memory over a long run."""

import contextlib
import time
import warnings
from functools import partial

import gymnasium
import numpy as np
import psutil

from benchmarks.harness import Figure, print_table, take_turns, times

BUSY_SECONDS = 1e-3
N_ENVS, N_STEPS = 16, 32
BATCH = N_ENVS * N_STEPS
# The weights of a policy of 64x64, and about those of the Atari network.
WEIGHTS = {"18 kB": [384] * 12, "6.7 MB": [140_000] * 12}


class Busy(gymnasium.Wrapper):
    """CartPole, with each step padded to `BUSY_SECONDS` of CPU time."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        until, result = time.thread_time() + BUSY_SECONDS, self.env.step(action)
        while time.thread_time() < until:
            pass
        return result


class Receiver:
    def take(self, weights: list[np.ndarray]) -> None:
        import jax

        jax.block_until_ready(jax.device_put(weights, jax.devices("cpu")[0]))


def impala(env: object, n_workers: int, n_steps: int = N_STEPS):
    from canter import Trainer
    from canter.algorithms import IMPALA

    options = {"n_workers": n_workers} if n_workers else {"loop": "host", "env_workers": 0}
    return Trainer(IMPALA(n_envs=N_ENVS, n_steps=n_steps), env, progress=False, **options)


def turn(trainer, batches: int) -> dict[str, float]:
    trainer.train(4 * BATCH)  # Uses up what the actors played ahead while they waited.
    wall, cpu = time.perf_counter(), time.process_time()
    metrics = trainer.train(batches * BATCH)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    time.sleep(2 * wall / batches)  # Until their queues are full again.
    return {
        "speed": batches * BATCH / wall,
        "learner": 1e6 * cpu / (batches * BATCH),
        "actor": 1e6 / metrics.get("actor_steps_per_second", np.inf),
    }


def speeds(env: object, counts: tuple[int, ...], batches: int, rounds: int) -> dict[int, dict[str, Figure]]:
    with contextlib.ExitStack() as stack:
        turns = {n: partial(turn, stack.enter_context(impala(env, n)), batches) for n in counts}
        take_turns(turns, 1)
        return take_turns(turns, rounds)


def broadcasts(cluster, rounds: int) -> None:
    ray, receiver, rows = cluster.ray, cluster.remote(Receiver).remote(), []

    def send(weights: list[np.ndarray]) -> dict[str, float]:
        start = time.perf_counter()
        stored = ray.put(weights)
        put = time.perf_counter()
        ray.get(receiver.take.remote(stored))
        return {"put": 1e6 * (put - start), "call": 1e6 * (time.perf_counter() - put)}

    for label, sizes in WEIGHTS.items():
        sending = {label: partial(send, [np.ones(size, np.float32) for size in sizes])}
        take_turns(sending, 10)
        found = take_turns(sending, 50 * rounds)[label]
        rows.append([label, found["put"], found["call"]])
    print_table("A broadcast of weights, in µs", ["Weights", "Storing them once", "A round trip to an actor"], rows)


def memory(updates: int = 10_000) -> None:
    with impala("CartPole-v1", 2, n_steps=4) as trainer:
        sizes = []
        for _ in range(5):
            trainer.train(updates // 5 * N_ENVS * 4)
            sizes.append(f"{psutil.Process().memory_info().rss / 1e6:.0f}")
    header = ["Updates", *(f"{updates // 5 * (n + 1):,}" for n in range(5))]
    print_table("The learner's memory, with two actors", header, [["Resident, MB", *sizes]])


def main(rounds: int = 3) -> None:
    from canter.training.ray.cluster import Cluster

    warnings.filterwarnings("ignore", message=".* is experimental")
    with Cluster(None, 2) as cluster:
        busy = speeds(Busy, (0, 1, 2), 8, rounds)
        gain = times(busy[2]["speed"].median / busy[1]["speed"].median)
        header = ["No Ray", "One actor", "Two actors", "Two over one"]
        print_table("IMPALA, steps a second at 1 ms a step", header, [[*(x["speed"] for x in busy.values()), gain]])

        cheap = speeds("CartPole-v1", (2,), 150, rounds)[2]
        rows = [["an actor, with the env", cheap["actor"]], ["the learner, with all messages", cheap["learner"]]]
        print_table("IMPALA on CartPole, µs an env step", ["In", "Time"], rows)
        memory()  # Before the large broadcasts, whose pages in Ray's store would count as this process's.
        broadcasts(cluster, rounds)

"""Canter on a GPU: `python -m benchmarks.gpu`. It needs PyTorch, Triton, and JAX with CUDA.

`--tiny` runs the same code at toy sizes on the CPU, to check it. Those figures say nothing about a GPU.
"""

import argparse
import os
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile, record_function

import canter
from benchmarks.estimators import ESTIMATORS, Call, Shape, bytes_moved, label, trajectory
from benchmarks.harness import Figure, number, print_table, times

SHAPES = [(128, 64), (128, 4_096), (2_048, 64), (2_048, 4_096), (1_000_000, 1)]


def in_turns(calls: Mapping[str, Call], device: str, repeats: int, rounds: int = 5) -> dict[str, Figure]:
    """Microseconds per call, by the host's clock, so launch overhead counts. The first round is a warm-up."""
    wait = torch.get_device_module(device).synchronize
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            wait()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            wait()
            times[name].append(1e6 * (time.perf_counter() - start) / repeats)
    return {name: Figure(found[1:]) for name, found in times.items()}


def compiled_scan(estimator: Callable[..., object], device: str) -> Callable[..., object]:
    """While PyTorch compiles, an estimator is its array formula, a log-depth scan, and not the Triton kernel."""
    torch.compiler.reset()
    return torch.compile(estimator, fullgraph=True, dynamic=False, backend="eager" if device == "cpu" else "inductor")


def estimator_rows(device: str, shapes: list[Shape], repeats: int) -> None:
    rows = []
    for name, (n_reals, _) in ESTIMATORS.items():
        estimator = getattr(canter, f"compute_{name}")
        for shape in shapes:
            arrays = [torch.tensor(x, device=device) for x in trajectory(shape, n_reals)]
            target, source = (torch.ones(bytes_moved(name, shape) // 8, device=device) for _ in range(2))
            ours, scan = partial(estimator, *arrays), partial(compiled_scan(estimator, device), *arrays)
            torch.testing.assert_close(ours(), scan(), rtol=1e-3, atol=1e-3)
            found = in_turns({"ours": ours, "scan": scan, "copy": partial(target.copy_, source)}, device, repeats)
            ratio, share = (found[other].median / found["ours"].median for other in ("scan", "copy"))
            speeds = [number(bytes_moved(name, shape) / found[key].median / 1e3) for key in ("ours", "copy")]
            rows.append([f"{name}, {label(shape)}", found["ours"], found["scan"], times(ratio), *speeds, times(share)])
    header = ["Work", "Canter", "Compiled scan", "Against the scan", "GB/s", "A copy's GB/s", "Against the copy"]
    print_table("Estimators, in microseconds per call", header, rows)


def launches_and_waits(call: Call, device: str) -> tuple[int, int]:
    """The kernels and copies that one call queues, and the times that it waits for the GPU, from the profiler."""
    activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (device != "cpu")
    with profile(activities=activities) as profiler, record_function("measured"):
        call()
    # The profiler synchronises as it stops, so only what began inside the call counts.
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CPU]
    span = next(event.time_range for event in events if event.name == "measured")
    names = [event.name for event in events if span.start <= event.time_range.start <= span.end]
    on_gpu = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sum(event.name != "measured" for event in on_gpu), sum("Synchronize" in name for name in names)


def append_rows(device: str, n_envs: int, repeats: int) -> None:
    rollout = canter.RolloutBuffer(7 * repeats, n_envs, 17, 6, handle=canter.RlHandle(device, backend="torch"))
    names = ("obs", "action", "reward", "value", "next_value", "log_prob", "terminated", "truncated")
    step = {name: torch.ones_like(getattr(rollout.batch, name)[0]) for name in names}
    stores, steps = {name: getattr(rollout.batch, name).clone() for name in names}, iter(range(rollout.capacity))

    def copy_each_field() -> None:
        t = next(steps)
        for name, store in stores.items():
            store[t] = step[name]

    calls = {"RolloutBuffer.append": partial(rollout.append, **step), "A copy per field": copy_each_field}
    found = in_turns(calls, device, repeats)
    ratio = found["A copy per field"].median / found["RolloutBuffer.append"].median
    rows = [[name, found[name], *launches_and_waits(call, device)] for name, call in calls.items()]
    header = ["Work", "Microseconds", "Launches", "Synchronisations", "Against the copies"]
    print_table(f"Appending a step of {n_envs:,} envs", header, [[*rows[0], times(ratio)], [*rows[1], "-"]])


def training_row(device: str, n_envs: int, n_steps: int, iterations: int) -> None:
    config = {"n_envs": n_envs, "n_steps": n_steps, "n_epochs": 4, "batch_size": n_envs * n_steps // 4}
    trainer = canter.Trainer("ppo", "CartPole-v1", config, device=device, progress=False)
    steps, seconds = iterations * n_envs * n_steps, []
    for _ in range(6):  # The first turn compiles.
        start = time.perf_counter()
        metrics = trainer.train(steps)
        seconds.append(time.perf_counter() - start)
    speed = Figure([steps / taken for taken in seconds[1:]])
    row = [f"PPO CartPole, {n_envs:,} envs x {n_steps} steps, 4 epochs of 4 minibatches", speed]
    row += [number(seconds[0] - steps / speed.median), number(metrics["mean_reward"])]
    print_table("Training", ["Work", "Steps per second", "Seconds to compile", "Mean return"], [row])


def main(tiny: bool = False) -> None:
    if not tiny and not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no CUDA device. --tiny checks this benchmark on the CPU.")
    device = "cpu" if tiny else "cuda"
    print(f"Device: {canter.RlHandle(device).device_name} ({device}), PyTorch {torch.__version__}")
    estimator_rows(device, [(5, 3)] if tiny else SHAPES, repeats=1 if tiny else 100)
    append_rows(device, *((3, 1) if tiny else (4_096, 50)))
    training_row(device, *((4, 32, 4) if tiny else (4_096, 128, 40)))


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the card with PyTorch here.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="toy sizes, on the CPU")
    main(parser.parse_args().tiny)

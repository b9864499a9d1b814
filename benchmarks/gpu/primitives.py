"""The Triton kernels, through their public functions, on PyTorch tensors."""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np

import canter
from benchmarks.estimators import ESTIMATORS, Call, Shape, bytes_moved, label, trajectory
from benchmarks.gpu.rows import Rows, Skipped, Values, need
from benchmarks.gpu.timing import beside_a_copy, microseconds

USUAL, LARGEST = (128, 4_096), (2_048, 4_096)
OTHER_SHAPES = [(1_000_000, 1), (128, 64), (2_048, 64)]
TINY = (5, 3)


def pytorch(rows: Rows, *also: str) -> Any:
    need("torch", *also)
    import torch

    if not rows.tiny and not torch.cuda.is_available():
        raise Skipped(f"PyTorch {torch.__version__} finds no CUDA device")
    return torch


def check_against_float64(name: str, arrays: list[np.ndarray], found: Any) -> None:
    """`found` is on the host."""
    expected = getattr(canter, f"compute_{name}")(*(x if x.dtype == bool else x.astype(np.float64) for x in arrays))
    np.testing.assert_allclose(np.asarray(found), np.asarray(expected), rtol=1e-3, atol=1e-3)


def _timed(calls: dict[str, Call], rows: Rows, repeats: int) -> dict[str, list[float]]:
    wait = pytorch(rows).get_device_module(rows.device).synchronize
    return microseconds(calls, lambda _: wait(), repeats)


def estimator_row(rows: Rows, name: str, shape: Shape, with_scan: bool) -> Values:
    torch, estimator, arrays = pytorch(rows), getattr(canter, f"compute_{name}"), trajectory(shape, ESTIMATORS[name][0])
    tensors = [torch.tensor(x, device=rows.device) for x in arrays]
    calls = {"ours": partial(estimator, *tensors)}
    if with_scan:  # While PyTorch compiles, an estimator is its array formula, a log-depth scan, and not the kernel.
        torch.compiler.reset()
        scan = torch.compile(estimator, fullgraph=True, dynamic=False, backend="eager" if rows.tiny else "inductor")
        calls["scan"] = partial(scan, *tensors)
    for call in calls.values():
        result = call()
        check_against_float64(name, arrays, (torch.stack(result) if isinstance(result, tuple) else result).cpu())
    target, source = torch.rand(2, bytes_moved(name, shape) // 8, device=rows.device)
    found = _timed(calls | {"copy": partial(target.copy_, source)}, rows, 1 if rows.tiny else 100)
    row = beside_a_copy(found, bytes_moved(name, shape))
    if with_scan:
        row |= {"The scan's": found["scan"], "Against the scan": median(found["scan"]) / median(found["ours"])}
    return row


def _estimator_rows(rows: Rows, *groups: list[tuple[Shape, bool]]) -> None:
    """Every estimator goes through one group of shapes, each with or without a scan, before the next group begins."""
    pytorch(rows, "triton")
    cases = [(name, *case) for group in groups for name in ESTIMATORS for case in group]
    rows.measure({f"{case[0]}, {label(case[1])}": partial(estimator_row, rows, *case) for case in cases})


def estimators(rows: Rows) -> None:
    """A scan takes far longer to compile than a kernel, so it is timed at one shape."""
    groups = [(LARGEST, False), (USUAL, True)], [(shape, False) for shape in OTHER_SHAPES]
    _estimator_rows(rows, *([[(TINY, False)]] if rows.tiny else groups))


def scans(rows: Rows) -> None:
    _estimator_rows(rows, *([(shape, True)] for shape in ([TINY] if rows.tiny else [LARGEST, *OTHER_SHAPES])))


def launches_and_waits(call: Callable[[], object], rows: Rows) -> Values:
    """The kernels and copies that one call queues, and the times that it waits for the GPU, from the profiler."""
    torch = pytorch(rows)
    kinds, places = torch.profiler.ProfilerActivity, torch.autograd.DeviceType
    activities = [kinds.CPU] + [kinds.CUDA] * (not rows.tiny)
    with torch.profiler.profile(activities=activities) as profiler, torch.profiler.record_function("measured"):
        call()
    # The profiler synchronises as it stops, so only what began inside the call counts.
    events = [event for event in profiler.events() if event.device_type == places.CPU]
    span = next(event.time_range for event in events if event.name == "measured")
    names = [event.name for event in events if span.start <= event.time_range.start <= span.end]
    launches = sum(event.name != "measured" for event in profiler.events() if event.device_type == places.CUDA)
    if not launches and not rows.tiny:
        raise Skipped("PyTorch's profiler sees nothing of this card")
    return {"Launches": launches, "Synchronisations": sum("Synchronize" in name for name in names)}


def append(rows: Rows) -> None:
    torch, (n_envs, repeats) = pytorch(rows, "triton"), (3, 1) if rows.tiny else (4_096, 50)
    rollout = canter.RolloutBuffer(7 * repeats, n_envs, 17, 6, handle=canter.RlHandle(rows.device, backend="torch"))
    names = ("obs", "action", "reward", "value", "next_value", "log_prob", "terminated", "truncated")
    step = {name: torch.ones_like(getattr(rollout.batch, name)[0]) for name in names}
    stores, steps = {name: getattr(rollout.batch, name).clone() for name in names}, iter(range(rollout.capacity))

    def copy_each_field() -> None:
        t = next(steps)
        for name, store in stores.items():
            store[t] = step[name]

    calls = {"append": partial(rollout.append, **step), "the copies": copy_each_field}

    def timed() -> Values:
        ours, copies = _timed(calls, rows, repeats).values()
        for name, store in stores.items():
            torch.testing.assert_close(getattr(rollout.batch, name)[: 6 * repeats], store[: 6 * repeats])
        return {"Microseconds": ours, "The copies'": copies, "Against the copies": median(copies) / median(ours)}

    profiled = {f"One call of {name}": partial(launches_and_waits, call, rows) for name, call in calls.items()}
    rows.measure({f"A step of {n_envs:,} envs": timed} | profiled)

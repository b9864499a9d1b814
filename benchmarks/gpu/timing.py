"""Timing a Trainer's public `train`, and short calls, by the host's clock."""

import time
from collections.abc import Callable, Mapping
from statistics import median

from benchmarks.gpu.rows import Values
from benchmarks.harness import take_turns
from canter import Trainer


def platform_of(trainer: Trainer) -> str:
    """Where it trains, as `device` names it."""
    platform = trainer._run.learner.device.platform
    return "cuda" if platform == "gpu" else platform


class Timed:
    """A Trainer that has compiled and begun to update. A call trains it for about `seconds`, or one iteration."""

    def __init__(self, make: Callable[[], Trainer], seconds: float) -> None:
        started = time.perf_counter()
        self.trainer, self._seconds, self._steps = make(), seconds, 1
        self.metrics = self.trainer.train(1)
        self.seconds_to_start = time.perf_counter() - started
        if warm_up := self.trainer._run.record.online and self.trainer._run.learner.rule.data.learning_starts:
            self.trainer.train(warm_up)
        while self()["seconds"] < seconds / 4:
            pass

    def __call__(self) -> dict[str, float]:
        before, started = self.trainer.num_timesteps, time.perf_counter()
        self.metrics = self.trainer.train(self._steps)
        seconds, steps = time.perf_counter() - started, self.trainer.num_timesteps - before
        self._steps = max(1, min(30 * steps, round(steps * self._seconds / seconds)))
        return {"speed": steps / seconds, "seconds": seconds}

    def row(self, rounds: int) -> Values:
        speeds = take_turns({"": self}, rounds)[""]["speed"].values
        done = {"Steps done": self.trainer.num_timesteps, "Mean return": self.metrics.get("mean_reward", "-")}
        return {"Steps a second": speeds, "Seconds to start": self.seconds_to_start, **done}


def microseconds(
    calls: Mapping[str, Callable[[], object]], wait: Callable[[object], object], repeats: int
) -> dict[str, list[float]]:
    """Of each call, with its launch, in six rounds of which the first is left out. `wait` is given the last result."""

    def burst(call: Callable[[], object]) -> dict[str, float]:
        started = time.perf_counter()
        for _ in range(repeats):
            result = call()
        wait(result)
        return {"time": 1e6 * (time.perf_counter() - started) / repeats}

    found = take_turns({name: lambda call=call: burst(call) for name, call in calls.items()}, 6)
    return {name: figures["time"].values[1:] for name, figures in found.items()}


def beside_a_copy(found: dict[str, list[float]], n_bytes: int) -> Values:
    ours, copy = (n_bytes / median(found[name]) / 1e3 for name in ("ours", "copy"))
    return {"Microseconds": found["ours"], "GB/s": ours, "A copy's GB/s": copy, "Against the copy": ours / copy}

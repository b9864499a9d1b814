"""The parts, with the most telling first."""

from typing import NamedTuple


class Part(NamedTuple):
    """`function`, as "module:name", is called with a `Rows`. `seconds` is its share of a deadline."""

    name: str
    function: str
    seconds: float
    title: str


def _part(name: str, module: str, seconds: float, title: str) -> Part:
    return Part(name, f"benchmarks.gpu.{module}:{name}", seconds, title)


FIRST = [
    _part("checks", "checks", 100, "True values, learning, resuming on the CPU and back, and sharing the card"),
    _part("ppo", "training", 45, "PPO on thousands of CartPoles"),
    _part("devices", "devices", 185, "Steps a second on the GPU, on the CPU, and on the device that Canter picks"),
    _part("estimators", "primitives", 70, "Estimators on PyTorch tensors, beside a copy and a compiled scan"),
    _part("append", "primitives", 20, "RolloutBuffer.append, beside a copy for each field"),
    _part("sweep", "training", 50, "Sweeps of PPO on CartPole"),
]
FURTHER = [
    _part("sizes", "devices", 470, "As `devices`, at more sizes and with more kinds of network"),
    _part("tests", "suite", 470, "The GPU tests, but for `learning`"),
    _part("algorithms", "training", 470, "Every algorithm at its defaults, for a few iterations"),
    _part("tensors", "simulators", 90, "PPO on a simulator that steps PyTorch tensors"),
    _part("playground", "simulators", 240, "PPO on MuJoCo Playground"),
    _part("jax_estimators", "jax_estimators", 120, "Estimators on JAX arrays, beside a copy"),
    _part("scans", "primitives", 470, "As `estimators`, with a compiled scan at the other shapes"),
    _part("learning", "suite", 1200, "The GPU tests in which every algorithm learns, in each loop"),
]
PARTS = {part.name: part for part in FIRST + FURTHER}

"""Running contenders in turns, each in a process and an environment of its own, and printing what they measured."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PEERS_PYTHON = ROOT / ".venv-peers" / "bin" / "python"
# In a folder of their own, so that both Canter and its peers can import them. The Makefile installs them.
ENV_PACKAGES = ROOT / ".venv-peers" / "envs"
PRINTED: list[str] = []
"""The tables that this process has printed."""
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Contender:
    """`python -m module *arguments`, which answers in lines that are each a JSON object of numbers."""

    module: str
    arguments: Sequence[str]
    is_peer: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)

    @contextlib.contextmanager
    def running(self) -> Iterator[tuple[dict[str, float], Callable[[], dict[str, float]]]]:
        """Its first answer, and a function that sends it a line and waits for the next. Between those it is idle."""
        command = [str(PEERS_PYTHON) if self.is_peer else sys.executable, "-m", self.module, *self.arguments]
        options = {"cwd": ROOT, "env": os.environ | self.environment, "text": True, "bufsize": 1}
        with (
            tempfile.TemporaryFile("w+") as errors,
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, **options) as child,
        ):

            def answer(prompt: str = "\n") -> dict[str, float]:
                child.stdin.write(prompt)
                if line := child.stdout.readline():
                    return json.loads(line)
                errors.seek(0)
                raise RuntimeError(f"{' '.join(command)} failed:\n{errors.read()[-3000:]}")

            yield answer(""), answer


@dataclass(frozen=True)
class Figure:
    """Repeated measurements of one thing."""

    values: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __str__(self) -> str:
        """The median, and half the distance between the quartiles."""
        low, _, high = statistics.quantiles([*self.values] * 2, method="inclusive")
        spread = (high - low) / 2 / self.median if self.median else 0
        return f"{number(self.median)} ±{spread:.0%}"


def take_turns(contenders: Mapping[Any, Callable[[], dict[str, float]]], rounds: int) -> dict[Any, dict[str, Figure]]:
    """Each contender's figures by name. Turns alternate, so that a drift in the machine's speed falls on all alike."""
    runs: dict[Any, list[dict[str, float]]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            runs[name].append(measure())
    return {name: {key: Figure([run[key] for run in found]) for key in found[0]} for name, found in runs.items()}


def keep_to(n_cores: int) -> None:
    """Call it before importing JAX, PyTorch or MKL, which size their thread pools by these."""
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(n_cores)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:n_cores])


def with_env_packages() -> dict[str, str]:
    """The environment of a contender that needs `ENV_PACKAGES`."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ENV_PACKAGES)]))}


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def times(ratio: float) -> str:
    return f"{number(ratio)}x"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, which is what the docs hold."""
    lines = [header, ["---"] * len(header), *rows]
    PRINTED.append(f"{title}:\n\n" + "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines))
    print(f"\n{PRINTED[-1]}", flush=True)

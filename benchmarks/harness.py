"""Running contenders in turns, each in a process and an environment of its own, and printing what they measured."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PEERS_PYTHON = ROOT / ".venv-peers" / "bin" / "python"


@dataclass(frozen=True)
class Contender:
    """`python -m module *arguments`, whose last line of output is a JSON object of numbers."""

    module: str
    arguments: Sequence[str]
    is_peer: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)

    def measure(self) -> dict[str, float]:
        command = [str(PEERS_PYTHON) if self.is_peer else sys.executable, "-m", self.module, *self.arguments]
        result = subprocess.run(command, cwd=ROOT, env=os.environ | self.environment, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"{' '.join(command)} failed:\n{result.stderr[-3000:]}")
        return json.loads(result.stdout.splitlines()[-1])


@dataclass(frozen=True)
class Figure:
    """Repeated measurements of one thing."""

    values: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __str__(self) -> str:
        spread = (max(self.values) - min(self.values)) / 2 / self.median if self.median else 0
        return f"{number(self.median)} ±{spread:.0%}"


def take_turns(contenders: Mapping[str, Contender], rounds: int) -> dict[str, dict[str, Figure]]:
    """Each contender's figures by name. Turns alternate, so that a drift in the machine's speed falls on all alike."""
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            runs[name].append(contender.measure())
    return {name: {key: Figure([run[key] for run in found]) for key in found[0]} for name, found in runs.items()}


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def verdict(ratio: float, target: float) -> str:
    return f"{number(ratio)}x (target {target:g}x{'' if ratio >= target else ', missed'})"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, which is what the docs hold."""
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n### {title}\n\n" + "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines), flush=True)

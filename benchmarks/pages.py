"""Putting a part's tables into the manual, between the lines `<!-- PART -->` and `<!-- /PART -->`."""

import platform
from importlib.metadata import version

from llvmlite.binding import get_host_cpu_name

import canter
from benchmarks.harness import CORES, ROOT
from docs.generate.parts import with_part

BENCHMARKS = ROOT / "docs" / "reference" / "benchmarks.md"
PAGES = (BENCHMARKS, BENCHMARKS.with_name("experiments.md"), ROOT / "README.md")


def write(name: str, text: str) -> None:
    for path in PAGES:
        page = path.read_text(encoding="utf-8")
        if text and f"<!-- {name} -->" in page:  # A part that was skipped has printed no table.
            path.write_text(with_part(page, name, text), encoding="utf-8")


def machine() -> str:
    processor = canter.RlHandle("cpu").device_name
    return (
        f"Canter {canter.__version__} on {CORES} cores of {processor} ({get_host_cpu_name()}), with Python "
        f"{platform.python_version()} and JAX {version('jax')}."
    )


def are_of_this_machine() -> bool:
    return machine() in BENCHMARKS.read_text(encoding="utf-8")

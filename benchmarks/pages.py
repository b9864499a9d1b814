"""Putting a part's tables into the manual, between the lines `<!-- PART -->` and `<!-- /PART -->`."""

import platform
import re
from importlib.metadata import version

from llvmlite.binding import get_host_cpu_name

import canter
from benchmarks.harness import CORES, ROOT

BENCHMARKS = ROOT / "docs" / "reference" / "benchmarks.md"
PAGES = (BENCHMARKS, BENCHMARKS.with_name("experiments.md"), ROOT / "README.md")


def with_block(page: str, name: str, text: str) -> str:
    block = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", re.DOTALL)
    return block.sub(lambda _: f"\n{text}\n\n", page)


def write(name: str, text: str) -> None:
    if text:  # A part that was skipped has printed no table.
        for page in PAGES:
            page.write_text(with_block(page.read_text(encoding="utf-8"), name, text), encoding="utf-8")


def machine() -> str:
    processor = canter.RlHandle("cpu").device_name
    return (
        f"Canter {canter.__version__} on {CORES} cores of {processor} ({get_host_cpu_name()}), with Python "
        f"{platform.python_version()} and JAX {version('jax')}."
    )


def are_of_this_machine() -> bool:
    return machine() in BENCHMARKS.read_text(encoding="utf-8")

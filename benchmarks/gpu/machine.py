"""What a report says of the machine."""

import contextlib
import os
import platform
import subprocess
from importlib import metadata

from benchmarks.gpu.rows import Rows, Skipped
from benchmarks.harness import ROOT

_PACKAGES = "jax jaxlib jax-cuda13-plugin jax-cuda12-plugin equinox optax numpy numba gymnasium torch triton playground"


def output_of(*command: str) -> str:
    """Empty if the program is not there, or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20, cwd=ROOT, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def ask_driver(fields: str) -> list[str]:
    """A line for each card."""
    return output_of("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits").splitlines()


def describe(rows: Rows) -> None:
    import jax

    import canter.trainer  # So that a missing dependency is named once, before any part.
    from canter.machine import usable_cores

    cards = [device.device_kind for device in jax.local_devices() if device.platform == "gpu"]
    if not cards and not rows.tiny:
        raise Skipped('JAX finds no GPU. pip install ".[cuda]" adds one, and --tiny checks this code on the CPU.')
    versions = {"canter": canter.__version__, "python": platform.python_version()}
    for name in _PACKAGES.split():
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    facts = {
        "Card": ", ".join(cards) or "none: these are toy sizes on the CPU, and say nothing of a GPU",
        "Card's memory in MiB": ", ".join(ask_driver("memory.total")),
        "Driver": ", ".join(ask_driver("driver_version")[:1]),
        "CPU": f"{canter.RlHandle('cpu').device_name}, {usable_cores()} cores",
        "Commit": output_of("git", "describe", "--always", "--dirty"),
        "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "Settings": " ".join(f"{name}={x}" for name, x in sorted(os.environ.items()) if name.startswith("XLA_") and x),
    }
    rows.send(machine={name: text for name, text in facts.items() if text})

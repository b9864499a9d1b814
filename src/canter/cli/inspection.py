"""`canter list` and `info`."""

import platform
import shutil
from collections.abc import Sequence
from typing import Annotated, Any

from typer import Argument

import canter


def list_algorithms(
    algorithm: Annotated[str | None, Argument(help="Show this algorithm's config keys instead.")] = None,
) -> None:
    """List the algorithms and their presets."""
    from canter.algorithms.registry import ALGORITHMS, algorithm_named, presets
    from canter.llm.config import CONFIGS
    from canter.trainer import ALGORITHM_STATUS

    if algorithm is None:
        overview = [
            (name, ALGORITHM_STATUS[name], ", ".join(cls.action_kinds), ", ".join(presets().get(name, ())))
            for name, cls in ALGORITHMS.items()
        ]
        overview += [(name, ALGORITHM_STATUS[name], "text", "") for name in CONFIGS]
        _print_columns([("algorithm", "status", "actions", "presets"), *overview])
        return
    cls: Any = CONFIGS.get(algorithm.lower()) or algorithm_named(algorithm)
    _print_keys(cls, has_total_timesteps=algorithm.lower() not in CONFIGS)


def info() -> None:
    """Show versions, devices and the compile cache."""
    from importlib.metadata import version
    from importlib.util import find_spec

    import jax

    from canter.training.backend import cache_folder

    rows = [("canter", canter.__version__), ("python", platform.python_version())]
    rows += [(name, version(name)) for name in ("jax", "equinox", "optax", "numpy", "numba", "gymnasium")]
    rows += [(name, version(name)) for name in ("torch", "transformers", "peft") if find_spec(name)]
    rows += [("device", f"{device.platform}:{device.id} ({device.device_kind})") for device in jax.local_devices()]
    _print_columns([*rows, ("compile cache", str(cache_folder() or "off"))])
    if jax.default_backend() == "cpu" and shutil.which("nvidia-smi"):
        print('\nThis machine has an NVIDIA driver, but JAX cannot use a GPU. To add that: pip install ".[cuda]"')


def _print_columns(rows: Sequence[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())

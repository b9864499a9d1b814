"""`canter list` and `info`."""

import json
import platform
import shutil
import textwrap
from collections.abc import Sequence
from typing import Annotated, Any

from typer import Argument

import canter


def list_algorithms(
    algorithm: Annotated[
        str | None, Argument(help="Show this algorithm's config keys, with their defaults and meanings.")
    ] = None,
) -> None:
    """List the algorithms and their presets, or one algorithm's config keys."""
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


def _print_keys(cls: Any, has_total_timesteps: bool) -> None:
    """Print each key with its default, and under it its meaning, if it has one, and the values that it takes."""
    from canter.config.descriptions import TOTAL_TIMESTEPS, described_keys
    from canter.config.kinds import LargeCount, as_plain, describe, field_kinds

    defaults, kinds = as_plain(cls()), dict(field_kinds(cls))
    meanings = {key: described.meaning for key, described in described_keys(cls).items()}
    if has_total_timesteps:
        defaults["total_timesteps"] = None
        kinds["total_timesteps"] = LargeCount | None
        meanings["total_timesteps"] = TOTAL_TIMESTEPS
    key_width, width = max(map(len, defaults)), min(shutil.get_terminal_size().columns, 120)
    print(f"{'key':{key_width}}  default")
    for key, default in defaults.items():
        print(f"\n{key:{key_width}}  {json.dumps(default)}")
        for text in filter(None, (meanings.get(key), f"Takes {describe(kinds[key])}.")):
            print(textwrap.fill(text, width, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False))


def _print_columns(rows: Sequence[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())

"""Running a Python file that the user names, for an env or a reward function in it."""

import functools
import importlib.util
import sys
from pathlib import Path
from typing import Any


def names_in(path: Path) -> dict[str, Any]:
    """What the file defines. It runs once for each time that it is saved."""
    return _run(path.resolve(), path.stat().st_mtime_ns)


@functools.cache
def _run(path: Path, modified: int) -> dict[str, Any]:
    spec = importlib.util.spec_from_file_location(f"canter_user_file_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError("its name must end in .py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # Or pickle could not find its functions.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # The file may import its neighbours.
    spec.loader.exec_module(module)
    return vars(module)

"""The cores and memory that this process may use: the machine's, or less under a container's or a job's limits."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_PROCESS = Path("/proc/self")


def usable_cores() -> int:
    """The cores that it may run on, or its CPU quota rounded up if that is less."""
    quotas = [_numbers(group / "cpu.max") for group in _cgroups("cpu")]
    quotas += [_numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us") for group in _cgroups("cpu")]
    return min([visible_cores(), *(math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2)])


def visible_cores() -> int:
    """The cores that it may run on, by which XLA and PyTorch size their thread pools."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_memory() -> int:
    """In bytes, without swap."""
    files = [group / name for group in _cgroups("memory") for name in ("memory.max", "memory.limit_in_bytes")]
    return int(min([psutil.virtual_memory().total, *_numbers(*files)]))


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of its cgroup, in v1 or v2, and of all those above, whose limits bind it too."""
    entries = [line.split(":", 2) for line in _text(_PROCESS / "cgroup").splitlines()]
    paths = {name: PurePosixPath(path) for _, names, path in entries for name in names.split(",")}
    name = controller if controller in paths else ""  # v2 has one hierarchy, with no name.
    if name not in paths:
        return
    for line in _text(_PROCESS / "mountinfo").splitlines():
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if (kind == "cgroup" and name in options.split(",")) if name else kind == "cgroup2":
            # A container's mount starts at its own cgroup.
            inside = paths[name].relative_to(root) if paths[name].is_relative_to(root) else PurePosixPath()
            yield from (Path(mount, part) for part in (inside, *inside.parents))


def _numbers(*files: Path) -> list[int]:
    """No limit is written as "max" or -1."""
    return [int(word) for file in files for word in _text(file).split() if word.isdigit()]


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="surrogateescape")
    except OSError:  # Not Linux, or a controller that is off.
        return ""

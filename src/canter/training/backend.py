"""Choosing a device, and compiling for it through the persistent cache."""

import contextlib
import functools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from canter.arrays import default_device
from canter.envs.source import EnvSource
from canter.errors import InvalidHyperparameter, RlError
from canter.kernels.xla.one_core import on_one_core
from canter.machine import usable_cores, usable_memory, visible_cores
from canter.networks.batch_axis import BATCH
from canter.primitives import checks
from canter.training.grouping import in_few_kernels
from canter.training.jax_internals import has_one_thread, lower_mulhi_plainly, own_cpu

_WORTH_THREADS = 4_000_000
_WORTH_A_COPY = 16  # Steps, each of which saves a call to another device.
RUNS_ONCE = {"xla_backend_optimization_level": 0}
"""Compiler options for a program that would take longer to optimize than to run."""

_started = _forked = False


def check_not_forked() -> None:
    """Raise in a forked process.

    JAX's threads do not come along into a forked process, which would wait for them for ever.
    """
    global _started
    _started = True
    if _forked:
        raise RlError(
            "This process was forked after JAX had started, and JAX cannot run in it. Start it afresh, with "
            'multiprocessing.get_context("spawn"), or use canter.sweep for several runs.'
        )


def _note_fork() -> None:
    global _forked
    _forked = _started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def cache_folder() -> Path | None:
    """The compile cache's folder: JAX's own setting if set, else CANTER_CACHE_DIR, which turns it off if empty."""
    chosen = jax.config.values["jax_compilation_cache_dir"] or os.environ.get("CANTER_CACHE_DIR")
    if chosen is not None:
        return Path(chosen) if chosen else None
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "canter", "jax")


def use_persistent_cache() -> None:
    folder = cache_folder()
    if folder is None or jax.config.values["jax_compilation_cache_dir"]:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return  # A read-only home costs compile time, and nothing else.
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@dataclass(frozen=True)
class Stacked:
    """In place of `device=None`, for a run that one program will train with others: `members` in all."""

    members: int


def find_device(device: Any) -> Any:
    """The device that a `device` argument names: None, a `jax.Device`, a name like "cuda:1", a list, or "all".

    Several come back as the sharding that puts a whole copy on each, which JAX takes wherever it takes a device.
    """
    check_not_forked()
    if device is None or isinstance(device, Stacked):
        return default_device()
    if isinstance(device, str):
        device = jax.local_devices() if device == "all" else device.split(",")
    devices = [_one_device(x) for x in (device if isinstance(device, list | tuple) else [device])]
    if len(set(devices)) < len(devices) or len({x.client for x in devices}) != 1:
        raise InvalidHyperparameter(f"device must name one or more devices of one kind, each once; got {device!r}.")
    if len(devices) == 1:
        return devices[0]
    lower_mulhi_plainly()
    return jax.NamedSharding(jax.sharding.Mesh(devices, (BATCH,), axis_types=(jax.sharding.AxisType.Auto,)), jax.P())


def offers_accelerator(device: Any) -> bool:
    """Whether a run with that `device` argument, None included, has a GPU or another accelerator for large work."""
    return bool(first_of(find_device(device)).platform != "cpu")


def first_of(device: Any) -> Any:
    return device.mesh.devices[0] if isinstance(device, jax.NamedSharding) else device


def _one_device(device: Any) -> Any:
    if isinstance(device, jax.Device):
        return device
    platform, _, index = str(device).strip().partition(":")
    try:
        return jax.local_devices(backend=platform)[int(index or 0)]
    except (RuntimeError, ValueError, IndexError):
        found = ", ".join(f"{d.platform}:{d.id}" for d in jax.local_devices())
        raise InvalidHyperparameter(
            f'device is {device!r}, but JAX finds only {found}. For an NVIDIA GPU: pip install ".[cuda]"'
        ) from None


def is_large(multiplications: int) -> bool:
    return multiplications >= _WORTH_THREADS


def fastest_for(device: Any, multiplications: int) -> Any:
    """The device to run on, given the multiplications in the largest matrix product of an update.

    XLA hands a program's operations out to its threads, which for small networks costs more than the operations do.
    It starts one for each core that it sees, whatever the quota.
    """
    if not isinstance(device, jax.Device) or device.platform != "cpu":
        return device
    if not is_large(multiplications):
        return own_cpu(1, 0) or device
    return (usable_cores() < visible_cores() and own_cpu(usable_cores(), 0)) or device


def device_for_acting(device: Any, multiplications: int, n_steps: int) -> Any:
    """Where to play rollouts in Python envs, given the multiplications in the largest product of one step.

    A small policy acts sooner on one core than a call to a GPU, or to other threads, returns.
    """
    is_cheap = not is_large(4 * multiplications) and n_steps >= _WORTH_A_COPY
    return (is_cheap and own_cpu(1, 0)) or device


def side_by_side(device: Any, n_runs: int) -> list[Any]:
    """The devices among which to share out independent runs, each of which would use `device`.

    Cores gain far more from runs of their own than from a share of each operation.
    """
    if device.platform != "cpu" or not own_cpu(1, 0) or (n_runs < usable_cores() and device != own_cpu(1, 0)):
        return [device]
    return [own_cpu(1, number) for number in range(min(n_runs, usable_cores()))]


def as_default(device: Any) -> contextlib.AbstractContextManager[Any]:
    """Within it, arrays and programs that name no device go to that one, and code is traced for its platform."""
    wanted, current = first_of(device), default_device()
    # JAX traces anew for each setting, so one that changes nothing is left out.
    if wanted == current or wanted.platform == current.platform == "cpu":
        return contextlib.nullcontext()
    return jax.default_device(jax.local_devices(backend="cpu")[0] if wanted.platform == "cpu" else wanted)


def stepping_on(device: Any, source: EnvSource) -> contextlib.AbstractContextManager[Any]:
    """Within it, a JAX env that the host steps is on that device. What a Python env does with JAX is its own affair."""
    return as_default(device) if source.real_jax_env else contextlib.nullcontext()


def traced_for(device: Any, fn: Callable[..., Any], with_kernels: bool = True) -> Callable[..., Any]:
    """`fn`, which is to be traced, with the branches and any fused kernels that suit `device`."""
    has_kernels = with_kernels and has_one_thread(device)

    @functools.wraps(fn)
    def suited(*arguments: Any) -> Any:
        with as_default(device), on_one_core(True) if has_kernels else contextlib.nullcontext():
            return fn(*arguments)

    return suited


def jit_for(device: Any, fn: Callable[..., Any], is_final: bool = True, **options: Any) -> Any:
    """`jax.jit`, with its results on `device`. Over several, work is split wherever `fn` marks a batch's axis.

    If it `is_final`, it is only to be run: it can be neither mapped, nor searched for what its results depend on.
    """
    runs_once = options.get("compiler_options") is RUNS_ONCE
    fn = traced_for(device, fn, with_kernels=not runs_once)
    if isinstance(device, jax.Device):
        # JAX 0.12 deprecates the class in favour of the function.
        on = getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
        if has_one_thread(device) and is_final and not runs_once:
            fn = in_few_kernels(fn)
        return jax.jit(fn, out_shardings=on(device), **options)

    def on_mesh(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(device.mesh.abstract_mesh):
            return fn(*arguments)

    return jax.jit(on_mesh, in_shardings=device, out_shardings=device, **options)


def shapes_of(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def bytes_in(tree: Any) -> int:
    return sum(math.prod(jnp.shape(x)) * jnp.result_type(x).itemsize for x in jax.tree.leaves(tree))


def memory_of(device: Any) -> int:
    """The bytes that JAX may take there, whether at once or on demand."""
    return int((first_of(device).memory_stats() or {}).get("bytes_limit") or usable_memory())


def check_memory(what: str, tree: Any, copies: int, device: Any) -> None:
    checks.fits_in_memory(what, bytes_in(tree) * copies, memory_of(device))

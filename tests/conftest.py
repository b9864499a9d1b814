import ctypes
import gc
import os
import shutil
import signal
import sys
from importlib.metadata import version

import psutil
import pytest

from canter.cli import main

# Most tests compile a program to run it for a moment, and unoptimized it compiles four times as fast.
# `tests.support.run_python(..., optimized=True)` runs as users do, and so does `XLA_FLAGS= pytest`.
_OLDER_EMITTERS = " --xla_cpu_use_fusion_emitters=false" if version("jaxlib").startswith("0.10.") else ""
_IN_ONE_PIECE = " --xla_cpu_parallel_codegen_split_count=1"  # Every core already has a test to run.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0" + _IN_ONE_PIECE + _OLDER_EMITTERS)


def pytest_collection_modifyitems(config, items):
    """Without NVIDIA's driver, GPU tests are left out unless `-m` asks for them. With it, a CPU build skips them."""
    if not shutil.which("nvidia-smi") and "gpu" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


def pytest_collection_finish():
    """Searching the imported frameworks and JAX's caches for garbage would take a tenth of the time."""
    gc.freeze()
    gc.set_threshold(200_000, 20, 100)


_GROWTH_BYTES, _resident = 300e6, [0]


def pytest_runtest_logfinish():
    """JAX keeps every program that it has compiled, which over the whole suite comes to 5 GB in each worker."""
    if "jax" in sys.modules and psutil.Process().memory_info().rss > _resident[0] + _GROWTH_BYTES:
        sys.modules["jax"].clear_caches()
        gc.collect()
        getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)
        _resident[0] = psutil.Process().memory_info().rss


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory, worker_id):
    """One fresh cache for all workers and their subprocesses, apart from the user's."""
    root = tmp_path_factory.getbasetemp()
    os.environ["CANTER_CACHE_DIR"] = str((root if worker_id == "master" else root.parent) / "compile-cache")


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_works():
    """A shell makes its background jobs ignore Ctrl-C, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def canter(in_tmp_path, monkeypatch, capsys):
    """Runs a command, checks its exit status, and gives its output, or on a failure its errors."""

    def run(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["canter", *words])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        assert exit_info.value.code == status, output.err
        return output.err if status else output.out

    return run

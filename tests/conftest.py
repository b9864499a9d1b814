import ctypes
import gc
import importlib.util
import os
import re
import secrets
import shutil
import signal
import sys
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

if not importlib.util.find_spec("canter"):  # A checkout on a machine where nothing can be installed.
    sys.path.insert(0, _source := str(Path(__file__).resolve().parent.parent / "src"))
    os.environ["PYTHONPATH"] = os.pathsep.join([_source, *filter(None, [os.environ.get("PYTHONPATH")])])

from canter.cli import main
from tests import documented_metrics

# Most tests compile a program to run it for a moment, and unoptimized it compiles four times as fast.
# `tests.support.run_python(..., optimized=True)` runs as users do, and so does `XLA_FLAGS= pytest`.
_OLDER_EMITTERS = " --xla_cpu_use_fusion_emitters=false" if version("jaxlib").startswith("0.10.") else ""
_IN_ONE_PIECE = " --xla_cpu_parallel_codegen_split_count=1"  # Every core already has a test to run.
_UNOPTIMIZED = "--xla_backend_optimization_level=0" + _IN_ONE_PIECE + _OLDER_EMITTERS
os.environ.setdefault("XLA_FLAGS", _UNOPTIMIZED)
# So that Ray writes none into the user's home. It keeps the first that it reads, so one serves all tests.
os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())

# The order of GPU tests, whose machine may be taken back before they end. "" stands for all others.
_MOST_TELLING = (
    "tests/training/test_on_a_gpu.py",
    "tests/test_gpu_memory.py",
    "tests/training/",
    "tests/kernels/cuda/test_launching.py",
    "tests/envs/",
    "tests/kernels/",
    "",
    "tests/algorithms/test_conformance.py",
)


def _asks_for_gpu(config):
    return bool(re.search(r"(?<!not )\bgpu\b", config.option.markexpr))


class _WithoutExtras:
    """Skips a file or folder that imports a missing package. A conftest's own hooks are not called for folders."""

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        report = yield
        error = report.call.excinfo.value if report.failed else None
        while error and not isinstance(error, ModuleNotFoundError):
            error = error.__cause__
        package = error and (error.name or "").partition(".")[0]
        if package and not importlib.util.find_spec(package):
            report.outcome, report.longrepr = "skipped", (str(collector.path), 1, f"needs {package}")
            # pytest leaves it half imported, which would hide the cause from a file that imports it in turn.
            sys.modules.pop(collector.nodeid.removesuffix(".py").replace("/", "."), None)
        return report


def pytest_configure(config):
    """GPU tests run as users do, on a machine that need have none of the extras."""
    if _asks_for_gpu(config):
        config.pluginmanager.register(_WithoutExtras())
        if os.environ["XLA_FLAGS"] == _UNOPTIMIZED:
            os.environ["XLA_FLAGS"] = ""


def pytest_collection_modifyitems(config, items):
    """Without NVIDIA's driver, GPU tests are left out unless `-m` asks for them. With it, a CPU build skips them."""
    if _asks_for_gpu(config):
        items.sort(key=lambda item: _MOST_TELLING.index(max(filter(item.nodeid.startswith, _MOST_TELLING), key=len)))
    elif not shutil.which("nvidia-smi"):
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
def compile_cache(tmp_path_factory, pytestconfig):
    """One fresh cache for all workers and their subprocesses, apart from the user's."""
    root, is_worker = tmp_path_factory.getbasetemp(), hasattr(pytestconfig, "workerinput")
    os.environ["CANTER_CACHE_DIR"] = str((root.parent if is_worker else root) / "compile-cache")


@pytest.fixture(scope="session", autouse=True)
def signals_work():
    """A shell makes its background jobs ignore Ctrl-C, `nohup` a hangup, and their children inherit that."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def undocumented_metrics():
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield documented_metrics.watch(monkeypatch)


@pytest.fixture(autouse=True)
def metrics_are_documented(undocumented_metrics):
    """Any test that trains in this process also checks that each metric that it logs has a description."""
    yield
    found = sorted(undocumented_metrics)
    undocumented_metrics.clear()
    assert not found, f"Describe {found} under `Metrics:` in a docstring, or in runs/metric_descriptions.py."


@pytest.fixture
def one_torch_thread():
    """Beside another worker, PyTorch's threads spend most of their time waiting for each other."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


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

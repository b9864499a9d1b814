import os
from importlib.metadata import version

import pytest

# Most tests compile a program to run it for a moment, and unoptimized it compiles four times as fast.
# `tests.support.run_python(..., optimized=True)` runs as users do, and so does `XLA_FLAGS= pytest`.
_OLDER_EMITTERS = " --xla_cpu_use_fusion_emitters=false" if version("jaxlib").startswith("0.10.") else ""
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0" + _OLDER_EMITTERS)


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory, worker_id):
    """One fresh cache for all workers and their subprocesses, apart from the user's."""
    root = tmp_path_factory.getbasetemp()
    os.environ["CANTER_CACHE_DIR"] = str((root if worker_id == "master" else root.parent) / "compile-cache")


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path

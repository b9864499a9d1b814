import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory, worker_id):
    """One fresh cache for all workers and their subprocesses, apart from the user's."""
    root = tmp_path_factory.getbasetemp()
    os.environ["CANTER_CACHE_DIR"] = str((root if worker_id == "master" else root.parent) / "compile-cache")


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path

"""`python -m benchmarks.gpu` and `pytest -m gpu`, as on a rented machine."""

import contextlib
import json
import math
import os
import pkgutil
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks.gpu.__main__ import main
from benchmarks.gpu.parts import FIRST, PARTS, Part
from benchmarks.gpu.report import Report
from benchmarks.gpu.rows import Rows
from benchmarks.gpu.supervisor import Settings, run_parts
from tests.support import ROOT, slow

MACHINE = {"Card": "none"}
SOME_TESTS = """
import pytest
pytestmark = pytest.mark.gpu
def test_fails(): raise OSError("no memory")
def test_passes(): pass
def test_skips(): pytest.skip("no card")
"""


def run_faulty(folder, seconds_by_name, seconds_left=1000):
    parts = [Part(name, f"tests.benchmarks.faulty_parts:{name}", x, name) for name, x in seconds_by_name.items()]
    report = Report.open(folder, MACHINE)
    run_parts(parts, Settings(time.monotonic() + seconds_left), report)
    return report, json.loads((folder / "report.json").read_text())["parts"]


def run_suite(first_line, folder, tmp_path):
    code = f"""{first_line}
from benchmarks.gpu.rows import Rows
from benchmarks.gpu.suite import run_pytest
run_pytest(Rows({str(tmp_path / "events")!r}, 0, True, ""))"""
    path = os.pathsep.join([str(ROOT / "src"), str(ROOT)])
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "JAX_PLATFORMS": "cpu", "PYTHONPATH": path}
    result = subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def told(events, kind):
    return [event[kind] for event in map(json.loads, events.read_text().splitlines()) if kind in event]


def statuses(part):
    return part["status"], [row["status"] for row in part["rows"].values()]


def test_a_failure_a_crash_and_a_hang_each_cost_only_their_own_part(tmp_path, capsys):
    report, parts = run_faulty(tmp_path, {"failing": 20, "killed": 20, "hanging": 1, "lacking": 20, "sound": 20})
    assert {name: statuses(part) for name, part in parts.items()} == {
        "failing": ("done", ["failed", "skipped", "passed"]),
        "killed": ("crashed", ["passed", "unfinished", "not run"]),
        "hanging": ("timed out", ["passed", "unfinished"]),
        "lacking": ("skipped", []),
        "sound": ("done", ["passed"]),
    }
    assert [report.has_failed(name) for name in parts] == [True, True, True, False, False]
    assert parts["sound"]["rows"]["only"]["values"] == {"Speed": [1, 2, 3], "Return": "nan"}
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(parts["hanging"]["rows"]["first"]["values"]["Worker"]).status() == psutil.STATUS_ZOMBIE

    markdown, printed = (tmp_path / "report.md").read_text(), capsys.readouterr().out
    for text in ("ZeroDivisionError: division by zero", "it needs no_such_package", "memory runs out", "2 ±38%"):
        assert text in markdown and text in printed
    log = (tmp_path / "log.txt").read_text()
    assert "a library's chatter" in log and "in hanging" in log and "chatter" not in printed


def test_a_report_is_added_to_unless_it_is_another_machines_and_nothing_starts_after_the_deadline(tmp_path):
    run_faulty(tmp_path, {"sound": 20})
    report, parts = run_faulty(tmp_path, {"hanging": 20}, seconds_left=0)
    assert [statuses(part) for part in parts.values()] == [("done", ["passed"]), ("not run", [])]
    assert report.has_failed("hanging")
    with pytest.raises(SystemExit, match="of another machine"):
        Report.open(tmp_path, {"Card": "another"})


def test_the_first_parts_have_their_whole_shares_within_eight_minutes():
    assert sum(part.seconds for part in FIRST) < 480


@pytest.mark.parametrize("words", [["pop"], ["--all", "ppo"], ["--deadline", "nan"], ["--rows", "("]])
def test_bad_arguments_are_refused_by_name(words, capsys):
    with pytest.raises(SystemExit):
        main(words)
    assert words[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.extended
def test_without_a_gpu_it_points_to_tiny_mode(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with pytest.raises(SystemExit, match=r"JAX finds no GPU.*--tiny"):
        main(["--out", str(tmp_path)])


@pytest.mark.extended
def test_tiny_mode_gives_figures_and_versions(tmp_path):
    assert main(["devices", "--tiny", "--out", str(tmp_path)]) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    assert "jax 0." in report["machine"]["Versions"] and report["machine"]["Card"].startswith("none")
    row = report["parts"]["devices"]["rows"]["PPO CartPole"]["values"]
    assert row["Picks"] == "cpu" and row["GPU over CPU"] == pytest.approx(row["GPU"][0] / row["CPU"][0])


@pytest.mark.parametrize(("name", "n_rows"), [("estimators", 4), ("append", 3), slow("jax_estimators", 4)])
def test_each_row_of_the_primitives_passes_at_toy_sizes(name, n_rows, tmp_path):
    pkgutil.resolve_name(PARTS[name].function)(Rows(tmp_path / "events", math.inf, True, ""))
    assert [row["status"] for row in told(tmp_path / "events", "row")] == ["passed"] * n_rows


def test_a_failed_test_has_a_row_of_its_own_and_the_rest_go_on(tmp_path):
    (tmp_path / "test_some.py").write_text(SOME_TESTS)
    run_suite("", tmp_path, tmp_path)
    rows = {row["label"]: row for row in told(tmp_path / "events", "row")}
    assert rows.pop("test_some.py")["values"] == {"Failed": 1, "Passed": 1, "Skipped": 1}
    assert {label: row["note"] for label, row in rows.items()} == {"test_some.py::test_fails": "OSError: no memory"}


@pytest.mark.extended
def test_the_gpu_tests_are_collected_with_no_extras_and_the_trainers_come_first(tmp_path):
    printed = run_suite("import tests.benchmarks.no_extras", ROOT, tmp_path)
    (files,) = told(tmp_path / "events", "planned")
    assert (files[0], files[-1]) == ("tests/training/test_on_a_gpu.py", "tests/algorithms/test_conformance.py")
    rows = {row["label"]: row for row in told(tmp_path / "events", "row")}
    assert {row["status"] for row in rows.values()} == {"skipped"}, printed
    assert (rows["tests/kernels/cuda"]["note"], rows[files[0]]["note"]) == ("needs torch", "JAX has no GPU")

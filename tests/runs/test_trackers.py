"""MLflow is tested on a local store, and W&B against a stand-in, since the real one may call home."""

import json
import os
import sys
import threading
import types

import pytest

from canter import Callback, InvalidHyperparameter, Trainer
from canter.envs.setup import EnvSetup
from canter.runs.folder import Description
from canter.runs.trackers import courier
from canter.runs.trackers.courier import drain_trackers
from canter.runs.trackers.tracking import Tracking, as_trackers
from canter.sweeps import sweep
from tests.support import run_python

SMALL = {"n_envs": 2, "n_steps": 8, "hidden_sizes": [8]}
FLAGS = [word for key, value in SMALL.items() for word in ("--set", f"{key}={value}")]


def small(**options):
    return Trainer("a2c", "CartPole-v1", SMALL, **options)


def rows_in(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


class Kept:
    def __init__(self):
        self.starts, self.rows, self.errors, self.threads = [], [], [], set()

    def start(self, facts, config):
        self.starts.append((facts, config))
        self.threads.add(threading.get_ident())

    def write(self, row):
        self.rows.append(row)
        self.threads.add(threading.get_ident())

    def close(self, error):
        self.errors.append(error)


class Interrupt(Callback):
    every = 32

    def on_step(self, trainer, metrics):
        raise KeyboardInterrupt


class StandInRun:
    """What `wandb.Run` does with these calls, as of wandb 0.32."""

    def __init__(self, stored):
        self.stored, self.is_open, self.config = stored, True, self

    def update(self, d, allow_val_change=None):
        old = self.stored["config"]
        assert allow_val_change or all(old.get(key, value) == value for key, value in d.items())
        old |= json.loads(json.dumps(d))

    def define_metric(self, name, step_metric=None):
        self.stored["axes"][name] = step_metric

    def log(self, data, step=None, commit=None):
        assert self.is_open
        history = self.stored["history"]
        next_step = history[-1]["_step"] + 1 if history else 0
        if step is None or step >= next_step:
            history.append({**data, "_step": next_step if step is None else step})

    def finish(self, exit_code=None):
        self.is_open, self.stored["exit_code"] = False, exit_code


@pytest.fixture
def wandb(monkeypatch):
    """The runs on the stand-in's server, by id."""
    server, made = {}, []

    def init(*, id=None, name=None, group=None, config=None, resume=None, reinit=None, settings=None):
        if reinit != "create_new" and (active := [run for run in made if run.is_open]):
            return active[-1]
        assert not any(run.is_open and run.stored is server.get(id) for run in made), "The id is in use."
        if resume != "allow" or id not in server:
            server[id] = {"config": dict(config or {}), "history": [], "axes": {}}
        server[id] |= {"name": name, "group": group}
        made.append(StandInRun(server[id]))
        return made[-1]

    module = types.ModuleType("wandb")
    module.init = init
    monkeypatch.setitem(sys.modules, "wandb", module)
    return server


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def mlflow(store, monkeypatch, request):
    """A client, and a function that lists the runs of this test's experiment."""
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)
    client = pytest.importorskip("mlflow").MlflowClient()

    def runs():
        drain_trackers()
        return client.search_runs([client.get_experiment_by_name(request.node.name).experiment_id])

    return client, runs


def opened(tracking, step=0, config=None, **facts):
    (sink,) = tracking.start(lambda: Description({"seed": 0, **facts}, config or {}), step, "a title", None)
    return sink


def test_a_sink_gets_every_row_of_every_call_under_one_id(tmp_path):
    sink = Kept()
    trainer = small(trackers=[sink], log_dir=tmp_path / "run")
    trainer.train(48)
    assert len(sink.threads) == 1 and threading.get_ident() not in sink.threads
    trainer.train(32)
    Trainer.from_checkpoint(tmp_path / "run", trackers=sink).train(16)
    assert sink.rows == rows_in(tmp_path / "run") and sink.rows[-1]["step"] == 96
    assert [(facts["step"], facts["name"]) for facts, _ in sink.starts] == [(0, "run"), (48, "run"), (80, "run")]
    assert len({facts["id"] for facts, _ in sink.starts}) == 1
    assert sink.starts[0][1]["n_steps"] == 8 and sink.errors == [None] * 3

    Trainer.from_checkpoint(tmp_path / "run", trackers=sink, log_dir=tmp_path / "other").train(16)
    small(trackers=sink, log_dir=tmp_path / "run", overwrite=True).train(16)
    assert len({facts["id"] for facts, _ in sink.starts}) == 3


@pytest.mark.extended
def test_a_run_without_a_folder_goes_on_from_where_it_was_rescued(in_tmp_path, wandb):
    with pytest.raises(KeyboardInterrupt):
        small(trackers=["wandb"], callbacks=Interrupt()).train(64)
    (run,) = wandb.values()
    assert run["exit_code"] == 1 and run["name"] == "a2c on CartPole-v1, seed 0"
    (folder,) = in_tmp_path.glob("runs/*")
    Trainer.from_checkpoint(folder, config={"learning_rate": 0.125}).train()
    assert len(wandb) == 1 and run["exit_code"] == 0 and run["config"]["learning_rate"] == 0.125
    assert [row["step"] for row in run["history"]] == [16, 32, 48, 64]


@pytest.mark.parametrize("method", ["start", "write", "close"])
def test_a_tracker_that_fails_is_reported_once_and_harms_no_other(method, capsys):
    broken, sound = Kept(), Kept()
    setattr(broken, method, lambda *_: sys.exit("The server is down"))
    assert small(trackers=[broken, sound]).train(48)["step"] == 48
    assert capsys.readouterr().err.count("The server is down") == 1
    assert [row["step"] for row in sound.rows] == [16, 32, 48]
    assert len(broken.errors) == (method == "write")


def test_training_ends_while_a_tracker_hangs_which_later_gets_all_rows(monkeypatch):
    monkeypatch.setattr(courier, "PATIENCE_SECONDS", 0.01)
    sink, answers = Kept(), threading.Event()
    sink.start = lambda facts, config: answers.wait()
    trainer = small(trackers=sink)
    try:
        trainer.train(32)
        assert trainer.train(16)["step"] == 48 and not sink.rows
    finally:
        answers.set()
    drain_trackers()
    assert [row["step"] for row in sink.rows] == [16, 32, 48] and sink.errors == [None, None]


@pytest.mark.extended
def test_a_process_ends_after_a_slow_tracker_and_in_spite_of_a_hung_one():
    code = """
import threading, time
from canter.runs.trackers import courier
courier.PATIENCE_SECONDS, courier.STALL_SECONDS = 0.0, 1.0
slow, hung = courier.Courier("slow"), courier.Courier("hung")
hung.post(threading.Event().wait)
slow.post(lambda: (time.sleep(0.1), print("delivered")))
hung.wait(), slow.wait()
"""
    assert "delivered" in run_python(code)


def test_what_is_no_tracker_is_refused_before_the_folder_is_touched(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    for given, message in [("mlfow", "Did you mean 'mlflow'"), ("wandb", r"install .*\[wandb\]"), (Kept, "an object")]:
        with pytest.raises(InvalidHyperparameter, match=message):
            small(trackers=[given], log_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_folder_named_wandb_is_not_taken_for_the_package(monkeypatch):
    folder = types.ModuleType("wandb")
    folder.__file__ = None
    monkeypatch.setitem(sys.modules, "wandb", folder)
    with pytest.raises(InvalidHyperparameter, match="pip install"):
        as_trackers("wandb")


def test_resume_keeps_tracking_until_it_is_told_not_to(canter, in_tmp_path, wandb, monkeypatch):
    canter(
        "train", "a2c", "CartPole-v1", *FLAGS, "--steps", "32", "--episodes", "1", "--track", "wandb", "--out", "run"
    )
    (in_tmp_path / "run/checkpoint.safetensors").unlink()  # As if it had been killed before its first.
    canter("resume", "run")
    canter("resume", "run", "--steps", "16")
    (run,) = wandb.values()
    assert [row["step"] for row in run["history"]] == [16, 32, 32, 16, 32, 32, 48, 48]
    assert "final_mean_reward" in run["history"][-1] and run["axes"]["*"] == "step"

    monkeypatch.setitem(sys.modules, "wandb", None)
    canter("eval", "run", "--episodes", "1")
    assert "--track none" in canter("resume", "run", "--steps", "16", status=2)
    canter("resume", "run", "--steps", "16", "--track", "none")
    assert rows_in(in_tmp_path / "run")[-1]["step"] == 64


@pytest.mark.extended
def test_a_stored_file_names_only_a_built_in_tracker_and_a_plain_id(tmp_path, wandb):
    small(trackers="wandb", log_dir=tmp_path).train(16)
    facts = json.loads((tmp_path / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(facts | {"trackers": ["this"]}))
    with pytest.raises(InvalidHyperparameter, match="Unknown tracker 'this'"):
        Trainer.from_checkpoint(tmp_path).train(16)
    (tmp_path / "run.json").write_text(json.dumps(facts | {"tracking_id": "it's"}))
    Trainer.from_checkpoint(tmp_path).train(16)
    assert "this" not in sys.modules and [len(name) for name in wandb] == [32, 32]


def test_runs_that_are_open_at_once_are_kept_apart(wandb, mlflow):
    client, runs = mlflow
    for name in ("wandb", "mlflow"):
        first = Tracking([name])
        sinks = [opened(tracking, seed=seed) for seed, tracking in enumerate([first, first.clone()])]
        for step in (1, 2):
            for seed, sink in enumerate(sinks):
                sink.write({"step": step, "loss": 10 * seed + step})
        sinks[0].close(None)
        sinks[1].close(ValueError())
    found = {
        (run.data.params["seed"], run.info.status): [
            x.value for x in client.get_metric_history(run.info.run_id, "loss")
        ]
        for run in runs()
    }
    assert found == {("0", "FINISHED"): [1, 2], ("1", "FAILED"): [11, 12]}
    found = {run["config"]["seed"]: [row["loss"] for row in run["history"]] for run in wandb.values()}
    assert found == {0: [1, 2], 1: [11, 12]}


@pytest.mark.extended
def test_a_stacked_sweep_has_a_run_for_each_member_and_continues_them(tmp_path, wandb):
    options = {"seeds": [3, 4], "total_timesteps": 64, "log_dir": tmp_path / "many"}
    with pytest.raises(KeyboardInterrupt):
        sweep("a2c", "CartPole-v1", SMALL, trackers="wandb", callbacks=Interrupt(), **options)
    sweep("a2c", "CartPole-v1", SMALL, resume=True, **options)
    drain_trackers()
    assert [(run["group"], run["name"], run["config"]["seed"]) for run in wandb.values()] == [
        ("many", "seed=3", 3),
        ("many", "seed=4", 4),
    ]
    for run in wandb.values():
        stored = rows_in(tmp_path / "many" / run["name"])
        assert [(x["step"], x["entropy"]) for x in run["history"]] == [(x["step"], x["entropy"]) for x in stored]
        assert stored[-1]["step"] == 64


@pytest.mark.extended
def test_mlflow_continues_a_run_whose_config_has_changed(tmp_path, mlflow):
    client, runs = mlflow
    with pytest.raises(KeyboardInterrupt):
        small(trackers="mlflow", log_dir=tmp_path, callbacks=Interrupt()).train(64)
    assert [run.info.status for run in runs()] == ["KILLED"]
    Trainer.from_checkpoint(tmp_path, config={"gamma": 0.5}).train()
    (run,) = runs()
    assert (run.info.status, run.data.params["gamma"], run.data.tags["changed.gamma"]) == ("FINISHED", "0.99", "0.5")
    assert (run.data.params["env"], run.data.params["hidden_sizes"]) == ("CartPole-v1", "[8]")
    history = sorted((x.step, x.value) for x in client.get_metric_history(run.info.run_id, "entropy"))
    assert history == [(row["step"], row["entropy"]) for row in rows_in(tmp_path)] and len(history) == 4
    assert sys.modules["mlflow"].active_run() is None


@pytest.mark.extended
def test_mlflow_gets_names_and_sizes_that_it_would_refuse(mlflow, capsys):
    _, runs = mlflow
    config = {f"key_{i}": i for i in range(120)} | {"long": "x" * 7000}
    setup = EnvSetup(env_kwargs={"size (m)": 2, "capacity": 3})
    sink = opened(Tracking(["mlflow"]), config=config, env_setup=setup.stored())
    names = ["info/profit ($)", "info/profit (€)", "/a//b/", "..", "x" * 300, "x" * 301, "", "eval/plain.name-1"]
    sink.write({"step": 2**40, **{name: float(i) for i, name in enumerate(names)}})
    sink.close(None)
    (run,) = runs()
    assert "failed" not in capsys.readouterr().err
    assert sorted(run.data.metrics.values()) == list(range(8)) and run.data.metrics["eval/plain.name-1"] == 7
    assert len(run.data.params) == 124 and run.data.params["env_kwargs.capacity"] == "3"

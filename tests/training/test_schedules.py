"""What schedules span, and what a run's config.json carries to the next."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import gymnasium
import pytest

from canter import Callback, Schedule, Trainer
from canter.algorithms import Feedback
from canter.config.kinds import NonNegative
from canter.reports.reading import read_runs
from canter.runs.horizon import horizon_for
from canter.training.checkpoint.file import CHECKPOINT_FILE
from tests.probe_envs import Counter
from tests.support import ROOT, TINY_PPO, Recorder, assert_same_tensors

FALLING = {"learning_rate": {"start": 1e-3, "end": 0}}
HALVING = {"learning_rate": {"start": 1e-3, "end": 5e-4}}


@dataclass(frozen=True, kw_only=True)
class Rated(Recorder):
    n_steps: int = 16
    learning_rate: NonNegative = 1.0

    def update(self, state, batch, key):
        return state, Feedback(), {"learning_rate": self.learning_rate}


class Rates(Callback):
    """Each iteration's learning rate, in thousandths."""

    every = 1

    def __init__(self):
        self.seen = []

    def on_step(self, trainer, metrics):
        self.seen.append(metrics["learning_rate"] * 1e3)


def rates(config, *calls):
    trainer = Trainer(Rated, Counter, config, callbacks=[noted := Rates()])
    for steps in calls:
        trainer.train(steps)
    return pytest.approx(noted.seen, abs=1e-6)


def read(path):
    return json.loads(Path(path).read_text())


def logged_rates(folder):
    rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return pytest.approx([row["learning_rate"] * 1e3 for row in rows if "learning_rate" in row], abs=1e-6)


def test_short_calls_share_the_budgets_schedule():
    assert rates(FALLING | {"total_timesteps": 64}, 16, 30, 10) == [1, 0.75, 0.5, 0.25]


def test_a_preset_gives_a_budget(monkeypatch):
    preset = {Rated.name: {"Counter": {"total_timesteps": 160}}}
    monkeypatch.setattr("canter.algorithms.registry.presets", lambda: preset)
    assert rates(FALLING, 32, 16) == [1, 0.9, 0.8]


def test_with_no_budget_one_call_is_the_whole_run_and_several_share_the_default():
    assert rates(FALLING, 32, 16, 16) == [1, 0.5, 1 - 32 / 100_000, 1 - 48 / 100_000]


def test_a_call_past_the_budget_stretches_the_schedule_to_its_end():
    assert rates(FALLING | {"total_timesteps": 16}, 64) == [1, 0.75, 0.5, 0.25]
    assert rates(HALVING | {"total_timesteps": 32}, None, None) == [1, 0.75, 0.75, 0.625]


def test_a_given_horizon_holds_unless_nothing_would_be_learned():
    assert rates(HALVING | {"schedule_steps": 32}, 32, 32) == [1, 0.75, 0.5, 0.5]
    assert rates(FALLING | {"schedule_steps": 32}, 32, 32) == [1, 0.5, 0.5, 0.25]


@pytest.mark.parametrize("fraction", [1, 0.5])
def test_many_short_calls_past_the_budget_go_on_learning(fraction):
    rate, horizon, found = Schedule(1, 0, fraction), 1000, []
    for start in range(1000, 20_000, 10):
        horizon = horizon_for(range(start, start + 10), horizon, 1000, rate)
        found.append(1 - start / (fraction * horizon))
    assert min(found) > 0 and sum(found) / len(found) > 0.2
    assert found[0] < 0.02  # Rounding up may take a run just past its budget, which must not undo the decay.


def test_a_resume_keeps_the_horizon_or_takes_a_new_one(tmp_path):
    Trainer(Rated, Counter, FALLING | {"total_timesteps": 64}, log_dir=tmp_path).train(16)
    for config, rate in (({}, 0.75e-3), ({"schedule_steps": 160}, 0.9e-3)):
        resumed = Trainer.from_checkpoint(tmp_path / "checkpoint.safetensors", Counter, Rated, config=config)
        assert resumed.train(16)["learning_rate"] == pytest.approx(rate)


class StopAt(Callback):
    every = 48

    def on_step(self, trainer, metrics):
        trainer.stop()


@pytest.mark.parametrize(
    ("config", "expected"),
    [(FALLING, 0.25), ({"learning_rate": Schedule(1e-3, 0, 0.5), "total_timesteps": 64}, 0)],
)
def test_asking_for_the_rest_of_a_stopped_call_keeps_its_schedule(config, expected):
    trainer = Trainer(Rated, Counter, config, callbacks=[StopAt()])
    trainer.train(64)
    assert trainer.train(trainer.remaining_timesteps)["learning_rate"] * 1e3 == pytest.approx(expected)


def test_a_resume_with_a_horizon_that_has_passed_still_learns(tmp_path):
    Trainer(Rated, Counter, FALLING, callbacks=[StopAt()], log_dir=tmp_path).train(64)
    resumed = Trainer.from_checkpoint(tmp_path, Counter, Rated, config={"schedule_steps": 32})
    assert resumed.train()["learning_rate"] == pytest.approx(0.25e-3)


def test_config_json_keeps_the_users_budget_and_a_report_knows_the_calls_end(tmp_path):
    Trainer(Rated, Counter, {"total_timesteps": 64}, log_dir=tmp_path).train(16)
    (run,) = read_runs([tmp_path])
    assert (read(tmp_path / "config.json")["total_timesteps"], run.planned_steps, run.steps) == (64, 16, 16)


def test_a_released_config_follows_a_longer_run():
    assert rates(HALVING | {"total_timesteps": 32, "schedule_steps": 20, "n_steps": 16}, 64) == [1, 0.875, 0.75, 0.625]


@pytest.mark.extended
def test_a_config_json_repeats_its_run_and_fits_a_longer_one(canter):
    Path("keys.json").write_text(json.dumps(TINY_PPO | HALVING))
    train = ("train", "ppo", "CartPole-v1", "--episodes", "0", "--config")
    canter(*train, "keys.json", "--steps", "20", "--out", "short")
    canter(*train, "short/config.json", "--out", "again")
    assert_same_tensors(*(CHECKPOINT_FILE.read(Path(x, "checkpoint.safetensors"))[1] for x in ("short", "again")))
    released = read("short/config.json") | {"total_timesteps": 32, "schedule_steps": 20}
    Path("released.json").write_text(json.dumps(released))
    for number, file in enumerate(("short/config.json", "released.json")):
        canter(*train, file, "--steps", "64", "--out", str(number))
        assert logged_rates(str(number)) == [1, 0.875, 0.75, 0.625]


def test_what_followed_from_the_number_of_envs_is_not_carried_to_another(tmp_path):
    def eight():
        return gymnasium.make_vec("Pendulum-v1", 8, "sync")

    first = Trainer("sac", eight, {"hidden_sizes": [8]}, log_dir=tmp_path)
    assert read(tmp_path / "run.json")["inferred"] == {"n_envs": 8, "train_freq": 1, "gradient_steps": 8}
    config = read(tmp_path / "config.json")
    assert Trainer("sac", eight, config).config == first.config
    alone = Trainer("sac", "Pendulum-v1", config).config
    assert (alone["n_envs"], alone["gradient_steps"]) == (1, 1)


@pytest.mark.extended
def test_a_run_with_no_checkpoint_starts_again_with_what_was_inferred(canter):
    config = {key: value for key, value in TINY_PPO.items() if key != "n_steps"} | FALLING | {"n_envs": 32}
    Trainer("ppo", "CartPole-v1", config | {"total_timesteps": 4096}, log_dir="run")
    facts = read("run/run.json")
    facts["inferred"] = {"n_steps": 1, "schedule_steps": 128}
    Path("run/run.json").write_text(json.dumps(facts))
    canter("resume", "run", "--steps", "64", "--episodes", "0")
    assert logged_rates("run") == [1, 0.75]
    assert read("run/run.json")["inferred"] == facts["inferred"]
    assert "n_steps" not in read("run/config.json") and read("run/config.json")["schedule_steps"] is None


def test_a_released_run_keeps_its_horizon(tmp_path):
    folder = shutil.copytree(ROOT / "tests/samples/v1/ppo", tmp_path / "run")
    trainer = Trainer.from_checkpoint(folder, config={"learning_rate": HALVING["learning_rate"]})
    trainer._prepare(10_000, None)
    assert trainer._run.learner.hyper[0] == read(folder / "config.json")["schedule_steps"] < 10_000

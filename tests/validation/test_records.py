import re
import sys

import pytest
from scipy.stats import trim_mean

from canter import InvalidHyperparameter, Trainer, trainer
from canter.algorithms import registry
from canter.algorithms.registry import ALGORITHMS, preset_timesteps
from canter.cli import main
from canter.config.kinds import as_plain
from canter.llm.config import CONFIGS
from canter.runs import status
from canter.runs.status import interquartile_mean, read_record, status_of
from canter.trainer import ALGORITHM_STATUS, algorithm_status
from canter.validation import runner
from canter.validation.datasets import ORIGINS
from canter.validation.language import LANGUAGE_TASKS
from canter.validation.tasks import TASKS, Task
from docs.generate import PAGE, generated
from tests.support import TINY_PPO


@pytest.mark.parametrize("scores", [[1, 2, 9], [100, 1, 2, 6, -50], list(range(11))])
def test_iqm_is_the_quarter_trimmed_mean(scores):
    assert interquartile_mean(scores) == pytest.approx(trim_mean(scores, 0.25))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_shipped_records_are_of_todays_tasks_and_presets(name):
    record = read_record(name)
    for recorded, task in zip(record, TASKS[name], strict=True):
        assert (recorded.env, recorded.score_to_reach, recorded.episodes) == (task.env, task.score, task.episodes)
        assert recorded.dataset == (task.dataset and f"{task.dataset}: {ORIGINS[task.dataset]}")
        assert recorded.beside.keys() == set(task.beside) and all(score < -500 for score in recorded.beside.values())
        assert as_plain(ALGORITHMS[name](**recorded.config)) == runner.preset_config(name, task)
        assert recorded.steps == pytest.approx(preset_timesteps(name, task.env), rel=0.03)
        assert len(recorded.scores) == task.seeds
    assert algorithm_status(name.upper()) == ALGORITHM_STATUS[name] == status_of(record)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_language_algorithms_status_is_from_a_record_of_todays_task(name):
    record, task = read_record(name), LANGUAGE_TASKS[name]
    (recorded,) = record
    assert (recorded.score_to_reach, len(recorded.scores)) == (task.score, task.n_seeds)
    assert task.model in recorded.env and CONFIGS[name](**recorded.config) == CONFIGS[name](**task.config)
    assert algorithm_status(name.upper()) == status_of(record)
    with pytest.raises(InvalidHyperparameter, match=f"use `canter {name}`"):
        Trainer(name, "CartPole-v1")


def test_an_unknown_algorithm_has_no_status():
    with pytest.raises(InvalidHyperparameter, match="Did you mean 'sac'"):
        algorithm_status("sack")


def test_an_experimental_algorithm_warns_and_lists_the_validated(monkeypatch):
    monkeypatch.setattr(trainer, "ALGORITHM_STATUS", {"ppo": "experimental", "dqn": "validated"})
    with pytest.warns(UserWarning, match="ppo is experimental.*Validated: dqn"):
        made = Trainer("ppo", "CartPole-v1", TINY_PPO)
    assert repr(made) == "Trainer(algorithm='ppo', env='CartPole-v1', status='experimental')"


def test_validate_records_a_miss_and_reruns_only_what_changed(in_tmp_path, monkeypatch, capsys):
    preset = TINY_PPO | {"total_timesteps": 16}
    monkeypatch.setattr(registry, "presets", lambda: {"ppo": {"CartPole-v1": preset}})
    monkeypatch.setattr(status, "RECORDS", in_tmp_path)
    monkeypatch.setitem(TASKS, "ppo", [Task("CartPole-v1", 501, episodes=2, seeds=2)])
    monkeypatch.setattr(sys, "argv", ["canter", "validate", "ppo"])

    def kept_after_validating():
        with pytest.raises(SystemExit, match="1"):
            main()
        return {path: path.stat().st_mtime_ns for path in in_tmp_path.glob("runs/validation/*.json")}

    kept = kept_after_validating()
    (task,) = read_record("ppo")
    assert "Status: experimental" in capsys.readouterr().out
    assert (len(kept), task.steps) == (2, 16) and task.interval[0] <= task.iqm <= task.interval[1] <= 500
    assert kept_after_validating() == kept
    preset["gamma"] = 0.5
    assert len(kept_after_validating()) == 4


def test_the_manual_shows_the_records():
    page = PAGE.read_text(encoding="utf-8")
    assert generated(page) == page, "Run `make docs`."
    for name in ALGORITHMS:
        assert re.search(rf"^\| `{name}` \|.*\| {algorithm_status(name)} \|", page, re.MULTILINE)

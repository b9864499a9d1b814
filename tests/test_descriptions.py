"""Every config key and metric has a description. conftest.py checks the metrics that each test's runs log."""

import re
from dataclasses import dataclass

import pytest

from canter.algorithms import PPO, SAC, NeuralAlgorithm
from canter.algorithms.registry import ALGORITHMS
from canter.config.descriptions import SHARED_KEYS, described_keys
from canter.config.docstrings import inherited_entries, parse_docstring
from canter.config.kinds import field_kinds
from canter.llm.config import CONFIGS
from canter.runs.metric_descriptions import SHARED_METRICS, described_metrics
from canter.runs.status import read_record
from tests.documented_metrics import undocumented

CLASSES = ALGORITHMS | CONFIGS


def test_a_docstring_is_split_into_its_text_and_sections():
    parsed = parse_docstring(
        """A summary.

            y = x: an equation

        Args:
            first: One line,
                and: another.
            *rest: More.

        Returns:
            A thing.
        """
    )
    assert parsed.text == "A summary.\n\n    y = x: an equation"
    assert parsed.entries("Args") == {"first": "One line, and: another.", "*rest": "More."}
    assert parsed.sections["Returns"] == "A thing." and parsed.entries("Metrics") == {}


def test_a_docstring_that_python_has_stripped_is_empty():
    assert parse_docstring(None) == ("", {})


@pytest.mark.parametrize("name", CLASSES)
def test_every_key_is_described_and_every_description_is_of_a_key(name):
    cls = CLASSES[name]
    assert list(described_keys(cls)) == list(field_kinds(cls))
    assert inherited_entries(cls, "Args").keys() <= field_kinds(cls).keys()
    texts = [*(x.meaning for x in described_keys(cls).values()), *described_metrics(cls).values()]
    assert [text for text in texts if "|" in text or not text.endswith(".")] == []  # Each is a cell of a table.


def test_no_shared_description_is_unused():
    used = {(x.source, key) for cls in ALGORITHMS.values() for key, x in described_keys(cls).items()}
    assert {(group.title, key) for group in SHARED_KEYS for key in group.meanings} <= used
    assert {name for metric in SHARED_METRICS.values() for name in metric.algorithms.split()} <= ALGORITHMS.keys()


def test_a_key_has_the_meaning_of_its_own_algorithm():
    assert "bonus" in described_keys(PPO)["ent_coef"].meaning
    assert "temperature" in described_keys(SAC)["ent_coef"].meaning
    assert "rollout" in described_keys(PPO)["n_steps"].meaning
    assert "n-step return" in described_keys(SAC)["n_steps"].meaning


def test_list_shows_meanings_and_borrows_none_for_a_users_own_key(canter, monkeypatch):
    @dataclass(frozen=True, kw_only=True)
    class Mine(NeuralAlgorithm):
        tau: float = 3.0
        act = data = init = update = None

    monkeypatch.setitem(ALGORITHMS, "mine", Mine)
    assert re.search(r"\ntau +0.01\n +The Polyak [^\n]*(\n +.*)*\n +Takes a number above 0", canter("list", "sac"))
    listed = canter("list", "mine")
    assert re.search(r"\ntau +3.0\n +Takes a finite number", listed) and "The discount factor" in listed


def test_a_metric_is_documented_only_for_the_runs_that_log_it():
    known = {"step", "approx_kl", "hunters/entropy", "info/a.b", "eval_hard_info/cost", "final_win_rate"}
    unknown = {"mean_q", "hunters/mean_q", "eval_entropy", "final_new"}
    assert undocumented(PPO, known | unknown) == unknown
    assert undocumented(CONFIGS["grpo"], {"rewards/f", "eval_rewards/f", "eval_margin"}) == {"eval_margin"}


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if read_record(name)])
def test_no_metric_is_described_that_the_algorithm_does_not_log(name):
    """A record's fingerprint holds the metrics of a few updates."""
    logged = {metric for task in read_record(name) for metric in task.behaviour}
    assert described_metrics(ALGORITHMS[name]).keys() <= logged

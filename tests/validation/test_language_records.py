import json
from collections import Counter
from importlib.metadata import version

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from canter import DatasetError, InvalidHyperparameter, Trainer
from canter.llm import dpo, grpo
from canter.llm.config import CONFIGS
from canter.runs import status
from canter.runs.status import TaskRecord, read_record, status_of
from canter.trainer import algorithm_status
from canter.validation import language
from canter.validation.behaviour import behaves_alike
from canter.validation.language import LANGUAGE_TASKS, SHUFFLED, UNTRAINED, accuracy, validate_language
from canter.validation.language_behaviour import behaviour_of
from canter.validation.language_data import ANSWERS, Question, as_rows, operator_questions, shuffled, split
from tests.support import ROOT

pytestmark = pytest.mark.usefixtures("one_torch_thread")


@pytest.mark.parametrize("name", CONFIGS)
def test_a_status_is_from_a_record_of_todays_task_and_defaults(name):
    (recorded,), task = read_record(name), LANGUAGE_TASKS[name]
    assert (recorded.score_to_reach, recorded.steps, len(recorded.scores)) == (task.score, task.steps, language.N_SEEDS)
    assert CONFIGS[name].all_implied() | recorded.config == task.config(name)
    assert recorded.is_accuracy and UNTRAINED in recorded.controls and list(recorded.ablations) == [SHUFFLED]
    assert algorithm_status(name.upper()) == status_of([recorded])
    with pytest.raises(InvalidHyperparameter, match=f"use `canter {name}`"):
        Trainer(name, "CartPole-v1")

    figures = "{:.0%} | {:.1%}, {:.1%}, {:.1%}".format(recorded.score_to_reach, *recorded.scores)
    row = f"| `{name}` | {task.steps} | {figures} | {recorded.standard_errors_clear:.1f} | {status_of([recorded])} |"
    assert row in (ROOT / "docs/reference/evidence.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", CONFIGS)
def test_the_code_behaves_as_it_did_for_its_record(name):
    (recorded,) = read_record(name)
    if any(version(package) != recorded.versions[package] for package in ("torch", "transformers", "peft")):
        pytest.skip("The record is of other versions of PyTorch, transformers or peft.")
    found = behaviour_of(name)
    assert behaves_alike(recorded.behaviour, found), f"Run `canter validate {name}`: {recorded.behaviour} is {found}."


@pytest.mark.parametrize(("module", "name", "change"), [(dpo, "dpo", {"beta": 0.11}), (grpo, "grpo", {"beta": 0.4})])
def test_a_change_of_maths_changes_the_fingerprint(module, name, change, monkeypatch):
    before, loss = behaviour_of(name), getattr(module, f"{name}_loss")
    monkeypatch.setattr(module, f"{name}_loss", lambda *given, **options: loss(*given, **options | change))
    assert not behaves_alike(before, behaviour_of(name))


CLEAR = TaskRecord(
    env="",
    score_to_reach=0.6,
    scores=[0.9, 0.9, 0.7],
    iqm=0.8,
    interval=(0.7, 0.9),
    episodes=100,
    steps=1,
    seconds=1,
    config={},
    versions={},
    behaviour={"loss": 1},
    controls={UNTRAINED: 0.3},
    ablations={SHUFFLED: 0.3},
    is_accuracy=True,
)


@pytest.mark.parametrize(
    "flaw",
    [
        {"scores": [0.9, 0.9, 0.5]},
        {"scores": [0.9, 0.9]},
        {"episodes": 20},
        {"controls": {UNTRAINED: 0.55}},
        {"ablations": {SHUFFLED: 0.55}},
    ],
)
def test_every_seed_must_be_three_standard_errors_above_every_control(flaw):
    assert CLEAR.standard_errors_clear == pytest.approx(0.4 / 0.0042**0.5)
    assert (status_of([CLEAR]), status_of([replace(CLEAR, **flaw)])) == ("validated", "experimental")


def write_steps(file, numbers):
    steps = [f"<<{n}+3={n + 3}>> <<{n}-3={n - 3}>> <<{n}*3={3 * n}>> <<{3 * n}/3={n}>>" for n in numbers]
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps({"answer": " ".join([*steps, "<<2+2=4>> <<5*1=5>> <<7-2=6>> <<2+3=5>>"])}))
    return file


def test_questions_have_one_answer_and_none_is_both_trained_on_and_held_out(tmp_path):
    training, test = (operator_questions(write_steps(tmp_path / f"{n}.jsonl", range(10, n))) for n in (30, 15))
    assert len(training) == 80 and training[3].prompt.endswith("\n 30 3 10:") and training[3].answer == " /"
    training, held_out = split(training, test, 8, seed=0)
    assert {*training}.isdisjoint(held_out) and Counter(x.answer for x in held_out) == dict.fromkeys(ANSWERS, 2)
    control = shuffled(training, 0)
    assert Counter(x.answer for x in control) == dict.fromkeys(ANSWERS, 18) and len({*control} & {*training}) < 36
    assert all(row["chosen"] != row["rejected"] for row in as_rows("dpo", training, 0))
    with pytest.raises(DatasetError, match="only 5 calculator steps"):
        split(training, test, 400, seed=0)


def test_accuracy_is_that_of_whole_prompts_among_the_answers(monkeypatch):
    from tests.llm.tiny import ids, make_model, make_tokenizer

    monkeypatch.setattr(language, "ANSWERS", answers := ("1", "2", "3"))
    model, prompts = make_model(), [f"a b {x} {y}" for x in ("c", "d e", "no") for y in ("a", "b", "yes", "d")]
    likeliest = [int(model(torch.tensor([ids(x)])).logits[0, -1, list(ids("1 2 3"))].argmax()) for x in prompts]
    questions = [
        Question(x, answers[best - (i < 3)]) for i, (x, best) in enumerate(zip(prompts, likeliest, strict=True))
    ]
    assert len(set(likeliest)) > 1 and accuracy(model, make_tokenizer(), questions) == 0.75


def test_validate_records_the_best_of_each_control_and_keeps_finished_runs(tmp_path, monkeypatch):
    def run_seed(name, config, training, held_out, seed, with_controls):
        is_right = np.mean([x in true for x in training])
        runs.append(seed)
        return {"score": is_right, "steps": config["total_steps"], "controls": {UNTRAINED: seed / 10}}

    runs, true = [], operator_questions(write_steps(tmp_path / "gsm8k/train.jsonl", range(10, 200)))
    write_steps(tmp_path / "gsm8k/test.jsonl", range(100, 300))
    monkeypatch.setattr(language, "run_seed", run_seed)
    monkeypatch.setattr(status, "RECORDS", tmp_path)
    for _ in range(2):
        (record,) = validate_language("sft", tmp_path / "work", lambda _: None, tmp_path)
    assert runs == [0, 0, 1, 1, 2, 2] and read_record("sft") == [record]
    assert (record.scores, record.controls) == ([1, 1, 1], {UNTRAINED: 0.2}) and 0.2 < record.ablations[SHUFFLED] < 0.35

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.llm.tiny import PAIRS, PROMPTS, make_model, write_jsonl

pytestmark = pytest.mark.usefixtures("no_curves")
SHORT = ("--set", "max_completion_length=6", "--set", "learning_rate=1e-2", "--device", "cpu", "--out", "run")


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_dpo_trains_resumes_and_is_not_taken_for_a_trainers_run(canter, model_folder, in_tmp_path):
    write_jsonl(in_tmp_path / "pairs.jsonl", PAIRS)
    command = ("dpo", str(model_folder), "pairs.jsonl", "--eval-data", "pairs.jsonl", *SHORT)
    output = canter(*command, "--steps", "2")
    assert "Held out, untrained: loss 0.6931" in output and "Held out: loss" in output
    assert "--overwrite" in canter(*command, status=2)
    canter(*command, "--steps", "4", "--resume")
    rows = logged(in_tmp_path / "run")
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 4] and rows[-1]["loss"] < rows[1]["loss"]
    assert AutoModelForCausalLM.from_pretrained("run/model").config.model_type == "llama"
    assert "is of a language model" in canter("eval", "run", status=2)


def test_grpo_takes_rewards_by_name_and_from_a_file(canter, model_folder, in_tmp_path):
    write_jsonl(in_tmp_path / "prompts.jsonl", PROMPTS)
    (in_tmp_path / "own.py").write_text("def three(completions, **_):\n    return [3] * len(completions)\n")
    command = ("grpo", str(model_folder), "prompts.jsonl", *SHORT, "--steps", "1", "--reward")
    assert "Did you mean 'exact_match'" in canter(*command, "exactmatch", status=2)
    assert "own.py:NAME" in canter(*command, "own.py", status=2)
    canter(*command, "numeric_answer", "--reward", "own.py:three")
    (row,) = logged(in_tmp_path / "run")
    assert row["rewards/three"] == 3 and row["mean_reward"] == pytest.approx(3 + row["rewards/numeric_answer"])


def test_a_reference_model_is_used_by_dpo_and_grpo_and_not_offered_by_sft(canter, model_folder, in_tmp_path):
    write_jsonl(in_tmp_path / "pairs.jsonl", PAIRS)
    write_jsonl(in_tmp_path / "prompts.jsonl", PROMPTS)
    make_model("gpt2").save_pretrained("other")
    AutoTokenizer.from_pretrained(model_folder).save_pretrained("other")
    flags = (*SHORT, "--steps", "1", "--reference-model", "other", "--overwrite")
    # Against the starting model, the first step's margin and KL are 0.
    canter("dpo", str(model_folder), "pairs.jsonl", *flags)
    assert abs(logged(in_tmp_path / "run")[-1]["margin"]) > 1e-3
    canter("grpo", str(model_folder), "prompts.jsonl", *flags, "--reward", "numeric_answer")
    assert logged(in_tmp_path / "run")[-1]["kl"] > 1e-3
    assert "reference" not in canter("sft", "--help")


def test_sft_names_what_it_leaves_and_the_report_shows_its_completions(canter, model_folder, in_tmp_path, monkeypatch):
    monkeypatch.setattr("canter.reports.figures._png", lambda _: b"")
    write_jsonl(in_tmp_path / "rows.jsonl", [{"prompt": "<user> a b", "completion": " yes"}])
    output = canter("sft", str(model_folder), "rows.jsonl", "--eval-data", "rows.jsonl", *SHORT, "--steps", "2")
    assert "Best model: run/best/model" in output and "Completions: run/samples.jsonl" in output
    assert f"sft: {-logged(in_tmp_path / 'run')[-1]['eval_loss']:.4g} (1 run)" in canter(
        "report", "run", "--out", "page"
    )
    assert "&lt;user&gt; a b" in (in_tmp_path / "page/report.html").read_text()

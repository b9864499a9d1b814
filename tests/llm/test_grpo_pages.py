"""The pages' code, marked `py`, and the command line, on a tiny model in a folder of the real one's name."""

import json
import re
import runpy

import pytest

from tests.llm.agents import call, make_model, make_tokenizer, script
from tests.llm.tiny import write_jsonl
from tests.support import ROOT

MODEL, EXAMPLE = "HuggingFaceTB/SmolLM2-135M-Instruct", ROOT / "examples" / "calculator.py"


@pytest.fixture
def stand_in(in_tmp_path, no_curves):
    for part in (make_model(), make_tokenizer()):
        part.save_pretrained(in_tmp_path / MODEL)


def blocks(page):
    return re.findall(r"^```py\n(.*?)^```", (ROOT / "docs" / page).read_text("utf-8"), re.MULTILINE | re.DOTALL)


def test_the_calculator_pages_code_is_the_examples():
    lines = [line.strip() for line in EXAMPLE.read_text("utf-8").splitlines()]
    shown = [line.strip() for block in blocks("tutorials/calculator.md") for line in block.splitlines()]
    assert shown and [line for line in shown if line not in lines] == []


@pytest.mark.extended
def test_the_calculator_example_runs(stand_in, capsys):
    example = runpy.run_path(str(EXAMPLE))["main"].__globals__
    example["N_HELD_OUT"], example["LIMITS"]["max_completion_length"] = 4, 8
    for stage in ("SFT", "GRPO"):
        example[stage] |= {"total_steps": 1, "batch_size": 1}
    example["main"]()
    assert capsys.readouterr().out.count("% +- ") == 6
    assert [example["calculator"](f"84 {sign} 12") for sign in "+-*/"] == ["96", "72", "1008", "7"]


@pytest.mark.extended
def test_the_grpo_pages_code_runs(stand_in, monkeypatch, capsys):
    script(monkeypatch, [call("stock", item="cups"), "57", "1", "2"], ["3"] * 4)
    exec("\n".join(blocks("guides/grpo.md")), {})
    assert capsys.readouterr().out.endswith("57 None\n")


def test_tools_and_envs_on_the_command_line(canter, stand_in, in_tmp_path, monkeypatch):
    script(monkeypatch, [call("add", a=1, b=1), "2", "2", "1"])
    (in_tmp_path / "own.py").write_text("from tests.llm.agents import Guess, add\n")
    write_jsonl(in_tmp_path / "rows.jsonl", [{"digit": "2"}])
    given = (MODEL, "rows.jsonl", "--device", "cpu", "--set", "num_generations=2", "--env", "own.py:Guess", "--tool")
    assert "as in FILE.py:add" in canter("grpo", *given, "add", status=2)
    assert "Did you mean 'add'" in canter("grpo", *given, "own.py:ad", status=2)
    assert "mean_reward 2" in canter("grpo", *given, "own.py:add", "--out", "run", "--set", "max_turns=3")
    output = canter("complete", "run/model", *given[1:], "own.py:add")
    (played,) = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert (played["reward"], played["completion"][1]["content"], len(played["completion"])) == (2, "2", 5)

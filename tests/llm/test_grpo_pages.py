"""The pages' code, marked `py`, and the command line, on a tiny model in a folder of the real one's name."""

import ast
import json
import re
import runpy
import sys
import types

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


@pytest.fixture
def example(monkeypatch):
    """The example as the module `calculator`, with only a few held-out questions and short answers."""
    module = types.ModuleType("calculator")
    exec(compile(EXAMPLE.read_text("utf-8"), str(EXAMPLE), "exec"), vars(module))
    monkeypatch.setitem(sys.modules, "calculator", module)
    module.N_HELD_OUT, module.LIMITS["max_completion_length"] = 4, 8
    return module


def test_the_calculator_page_and_the_example_have_the_same_configs():
    example = runpy.run_path(str(EXAMPLE))
    statements = ast.parse("\n".join(blocks("tutorials/calculator.md"))).body
    configs = [x.value for x in statements if isinstance(x, ast.Assign) and isinstance(x.value, ast.Dict)]
    assert list(map(ast.literal_eval, configs)) == [example["SFT"], example["GRPO"] | example["LIMITS"]]


@pytest.mark.extended
def test_the_calculator_pages_code_runs(stand_in, example, capsys):
    code = "\n".join(blocks("tutorials/calculator.md"))
    code = re.sub(r'("total_steps"|"batch_size"): \d+', r"\1: 1", code)
    exec(re.sub(r'("max_completion_length"): \d+', r"\1: 8", code), {})
    assert capsys.readouterr().out.count("% +- ") == 4


@pytest.mark.extended
def test_the_calculator_example_runs(stand_in, example, capsys):
    for config in (example.SFT, example.GRPO):
        config |= {"total_steps": 1, "batch_size": 1}
    example.main()
    assert capsys.readouterr().out.count("% +- ") == 6
    assert [example.calculator(f"84 {sign} 12") for sign in "+-*/"] == ["96", "72", "1008", "7"]


@pytest.mark.extended
def test_the_code_of_the_pages_on_tools_and_text_envs_runs(stand_in, monkeypatch, capsys):
    script(monkeypatch, [call("stock", item="cups"), "57", "1", "2"], ["3"] * 4)
    exec("\n".join(blocks("guides/tools.md")), {})
    assert capsys.readouterr().out.endswith("57 None\n")
    exec("\n".join(blocks("guides/text-envs.md")), {})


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

import re

import pytest

from docs.generate import DOCS, generators
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SMALLER = {"battery.md": {"50_000, 12": "2048, 2", "trials=TRIALS": "trials=TRIALS, final_seeds=3, episodes=2"}}


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
@pytest.mark.extended
def test_a_pages_code_runs(page, in_tmp_path, request):
    if any("distilgpt2" in block for block in blocks(page)):  # A folder of the model's name spares the download.
        from tests.llm.tiny import make_model, make_tokenizer

        request.getfixturevalue("one_torch_thread")
        for part in (make_model(), make_tokenizer()):
            part.save_pretrained(in_tmp_path / "distilbert" / "distilgpt2")
    names = {"__name__": "__main__"}
    for block in blocks(page):
        for full, small in SMALLER.get(page.name, {}).items():
            block = block.replace(full, small)
        exec(compile(block, str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", generators())
def test_the_generated_pages_are_current(name):
    for path, text in generators()[name].pages().items():
        assert (DOCS / path).read_text(encoding="utf-8") == text, f"Run `python -m docs.generate {name}`."

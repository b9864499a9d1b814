import functools
import itertools
import re
import shlex
from collections import Counter

import pytest

from docs.generate import DOCS, generators
from docs.generate.cli import commands
from docs.generate.markdown import slug
from docs.site.contents import navigation, sources
from tests.support import ROOT

SOURCES = [ROOT / path for path in sources()]
PAGES = [path for path in SOURCES if path.suffix == ".md"]
SMALLER = {
    "own-loop.md": {"8, 128, 50": "8, 16, 10"},
    "battery.md": {"50_000, 12": "2048, 2", "trials=TRIALS": "trials=TRIALS, final_seeds=3, episodes=2"},
}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name_of)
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


@functools.cache
def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


@functools.cache
def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [slug(re.sub(r"\]\(.*?\)", "", heading)) for heading in headings]


def is_broken(page, link):
    path, _, anchor = link.partition("#")
    target = (page.parent / path).resolve() if path else page
    return target not in SOURCES or bool(anchor and (target not in PAGES or anchor not in anchors(target)))


def test_every_link_leads_to_a_file_of_the_site_and_a_heading_in_it():
    links = [(page, x) for page in PAGES for x in re.findall(r"\]\((?!https?:)(.*?)\)", without_code(prose(page)))]
    broken = [f"{name_of(page)}: {link}" for page, link in links if is_broken(page, link)]
    assert links
    assert not broken, "\n".join(broken)


def without_code(text):
    return re.sub(r"`[^`]*`", "", text)


def test_no_page_repeats_a_heading():
    # GitHub and MkDocs number the anchors of repeated headings differently.
    assert [f"{name_of(page)}#{x}" for page in PAGES for x in set(anchors(page)) if anchors(page).count(x) > 1] == []


def paths_in(items):
    return [path for item in items for x in item.values() for path in (paths_in(x) if isinstance(x, list) else [x])]


def test_the_contents_list_every_page_once():
    pages = Counter(path for path in sources() if not path.startswith(("docs/images/", "docs/site/")))
    listed = Counter(paths_in(navigation()))
    assert not pages - listed, f"Add to docs/README.md: {', '.join(pages - listed)}"
    assert not listed - pages, f"Remove from docs/README.md: {', '.join(listed - pages)}"


def canter_commands(script):
    """The words after `canter` in each command of a shell script."""
    for line in script.replace("\\\n", " ").splitlines():
        if "canter " not in line:
            continue
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for _, group in itertools.groupby(lexer, lambda word: word in ("&&", "||", "|", ";", "&")):
            words = list(itertools.dropwhile(lambda word: "=" in word or word in ("python", "-m"), group))
            if words and words[0].rpartition("/")[2] == "canter":
                yield words[1:]


def unknown_words(script):
    for name, *words in canter_commands(script):
        if name in commands():
            known = {"--help", *(word for x in commands()[name].params for word in (*x.opts, *x.secondary_opts))}
            options = [word.partition("=")[0] for word in words if re.match(r"--?[a-zA-Z]", word)]
            yield from (f"{name} {option}" for option in options if option not in known)
        elif name != "--help":
            yield name


def test_shell_examples_use_only_commands_and_options_that_exist():
    scripts = [(name_of(page), script) for page in PAGES for script in blocks(page, "bash")]
    assert [f"{page}: canter {words}" for page, script in scripts for words in unknown_words(script)] == []


def test_unknown_commands_and_options_are_noticed():
    script = "cd canter && A=1 canter train ppo --stop-at -2 \\\n  --step=1 | tee -a log; canter fit  # canter no\n"
    assert list(unknown_words(script)) == ["train --step", "fit"]


@pytest.mark.parametrize("name", generators())
def test_the_generated_pages_are_current(name):
    for path, text in generators()[name].pages().items():
        assert (DOCS / path).read_text(encoding="utf-8") == text, f"Run `python -m docs.generate {name}`."

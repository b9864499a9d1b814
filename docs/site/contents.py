"""Which files the site is made of, and their order, which is that of docs/README.md."""

import re
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent.parent
CONTENTS = ROOT / "docs" / "README.md"
_PATTERNS = (
    "README.md",
    "CHANGELOG.md",
    "LICENSE",
    "docs/**/*.md",
    "docs/images/*",
    "docs/site/*.css",
    "examples/*.py",
    "src/canter/algorithms/on_policy/ppo.py",
    "src/canter/algorithms/off_policy/sac.py",
)


def sources() -> list[str]:
    """Paths from the repository's root. They keep their places in the site, so a relative link works in both."""
    return [path.relative_to(ROOT).as_posix() for pattern in _PATTERNS for path in sorted(ROOT.glob(pattern))]


def navigation() -> list[Any]:
    """MkDocs's `nav`: a tab for each `##` heading, a group for each `###`, and a page for each list item's link."""
    tabs: list[Any] = [{"Home": [{"Canter": "README.md"}, {"Contents": "docs/README.md"}]}]
    for line in CONTENTS.read_text(encoding="utf-8").splitlines():
        if line.startswith("## "):
            tab = group = []
            tabs.append({line.removeprefix("## "): tab})
        elif line.startswith("### "):
            tab.append({line.removeprefix("### "): (group := [])})
        elif item := re.match(r"- \[(.+?)\]\((.+?)\)", line):
            group.append({item[1]: (CONTENTS.parent / item[2]).resolve().relative_to(ROOT).as_posix()})
    return tabs

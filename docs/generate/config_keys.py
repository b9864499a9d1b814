"""Generates reference/config-keys.md from the algorithms' and the language configs' docstrings."""

import json
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from canter.algorithms.registry import ALGORITHMS
from canter.config.descriptions import TOTAL_TIMESTEPS, described_keys
from canter.config.docstrings import own_docstring
from canter.config.kinds import LargeCount, as_plain, describe, field_kinds
from canter.llm.config import CONFIGS
from docs.generate.markdown import page, slug, table

_TITLES = {
    "Algorithm": "Every algorithm",
    "NeuralAlgorithm": "Networks",
    "OffPolicy": "Replay buffer",
    "LanguageConfig": "Every language trainer",
}
_SHARED_GROUPS = (*_TITLES.values(), "Actor and critic inputs")
"""Their keys are described once, in the form that most classes have. A class's section gives only its default."""
_SCHEDULE_DEFAULTS = {"fraction": 1.0, "shape": "linear"}
_INTRODUCTION = """\
Every config key of each algorithm and language trainer, with its default and the values that it takes.
`canter list ppo` prints the same for one algorithm. [Setting hyperparameters](../guides/config.md) shows how to set
them.

Values are written as in YAML, where `null` is Python's `None`. A default such as `{start: 0.001, end: 5e-05}` is a
[schedule](../guides/config.md#schedules). A preset may override these defaults, and some of them adapt to the env:
[How defaults adapt](defaults.md) says how, and what "normalized units" are."""


class Key(NamedTuple):
    name: str
    takes: str
    meaning: str
    group: str


def keys_of(cls: Any) -> dict[Key, str]:
    """Each key of a config class, with its default."""
    kinds, defaults = field_kinds(cls), as_plain(cls())
    keys = {}
    for name, (meaning, source) in described_keys(cls).items():
        group = source if isinstance(source, str) else _TITLES.get(source.__name__, source.__name__)
        keys[Key(name, _takes(kinds[name]), meaning, group)] = _as_yaml(defaults[name])
    if cls in ALGORITHMS.values():
        keys[Key("total_timesteps", _takes(LargeCount | None), TOTAL_TIMESTEPS, _TITLES["Algorithm"])] = "null"
    return keys


def _takes(kind: Any) -> str:
    text = re.sub(r"from (\d) to 2,147,483,647", r"of at least \1", describe(kind))
    text = re.sub(r"'([\w-]+)'", r"`\1`", text)
    return re.sub(r"\bnull\b|[\[{].*[\]}]", r"`\g<0>`", text)


def _as_yaml(value: Any) -> str:
    if isinstance(value, dict):
        given = (f"{key}: {_as_yaml(x)}" for key, x in value.items() if _SCHEDULE_DEFAULTS.get(key) != x)
        return f"{{{', '.join(given)}}}"
    return value if isinstance(value, str) else json.dumps(value)


def _by_group(keys: Iterable[Key]) -> dict[str, list[Key]]:
    groups = defaultdict(list)
    for key in keys:
        groups[key.group].append(key)
    return groups


def _summary(cls: Any) -> str:
    """The text of a class's docstring, with its equations fenced and its papers linked."""
    paragraphs = own_docstring(cls).text.split("\n\n")
    fenced = (f"```text\n{textwrap.dedent(x)}\n```" if x.startswith("    ") else x for x in paragraphs)
    return re.sub(r"arXiv:(\d+\.\d+)", r"[\g<0>](https://arxiv.org/abs/\1)", "\n\n".join(fenced))


def _section(name: str, cls: Any, keys: Mapping[Key, str], shared: Iterable[Key]) -> list[str]:
    own = [[f"`{x.name}`", f"`{default}`", x.takes, x.meaning] for x, default in keys.items() if x not in shared]
    defaults = [
        f"- [{title}](#{slug(title)}): " + ", ".join(f"`{key.name}: {keys[key]}`" for key in group)
        for title, group in _by_group(key for key in keys if key in shared).items()
    ]
    return [
        f"## {name}",
        _summary(cls),
        table(["Key", "Default", "Takes", "Meaning"], own) if own else "",
        f"The defaults of `{name}` for the shared keys:",
        "\n".join(defaults),
    ]


def pages() -> dict[str, str]:
    classes = ALGORITHMS | CONFIGS
    keys = {name: keys_of(cls) for name, cls in classes.items()}
    counts = Counter(key for own in keys.values() for key in own)
    usual = {(key.group, key.name): key for key, _ in reversed(counts.most_common()) if key.group in _SHARED_GROUPS}
    shared = [key for key in counts if key in usual.values()]
    blocks = [_INTRODUCTION, ", ".join(f"[`{name}`](#{name})" for name in classes)]
    blocks += [
        "## Shared keys",
        "Each algorithm's section gives its defaults for these keys, and describes any that differ there.",
    ]
    for title, group in _by_group(shared).items():
        blocks += [
            f"### {title}",
            table(["Key", "Takes", "Meaning"], ([f"`{x.name}`", x.takes, x.meaning] for x in group)),
        ]
    for name, cls in classes.items():
        blocks += _section(name, cls, keys[name], shared)
    return {"reference/config-keys.md": page("Config keys", "docstrings and canter/config/descriptions.py", *blocks)}

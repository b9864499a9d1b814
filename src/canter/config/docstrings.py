"""A parser for Google-style docstrings, in which config keys and metrics are described."""

import inspect
import re
import textwrap
from typing import Any, NamedTuple

_HEADING = re.compile(r"^(Args|Attributes|Metrics|Returns|Yields|Raises|Examples?):\n", re.MULTILINE)
_ENTRY = re.compile(r"^(\S+): +(.*(?:\n+ +.*)*)", re.MULTILINE)


class Docstring(NamedTuple):
    """A docstring, split at its section headings.

    Attributes:
        text: Everything before the first heading.
        sections: The dedented body of each section, by its heading without the colon, such as "Args".
    """

    text: str
    sections: dict[str, str]

    def entries(self, heading: str) -> dict[str, str]:
        """The `name: meaning` entries of a section, each meaning on one line. A missing section has none."""
        return {name: " ".join(meaning.split()) for name, meaning in _ENTRY.findall(self.sections.get(heading, ""))}


def parse_docstring(docstring: str | None) -> Docstring:
    """Split a docstring into its sections. None, which every `__doc__` is under `python -OO`, counts as empty."""
    text, *parts = _HEADING.split(inspect.cleandoc(docstring or ""))
    bodies = (textwrap.dedent(body).strip("\n") for body in parts[1::2])
    return Docstring(text.strip(), dict(zip(parts[::2], bodies, strict=True)))


def own_docstring(cls: Any) -> Docstring:
    """The parsed docstring of the class itself, and not one that it inherits."""
    return parse_docstring(vars(cls).get("__doc__"))


def inherited_entries(cls: Any, heading: str) -> dict[str, str]:
    """A section's entries in the docstrings of a class and its bases. A subclass's entry overrides its base's."""
    return {name: text for base in reversed(cls.__mro__) for name, text in own_docstring(base).entries(heading).items()}

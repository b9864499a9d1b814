"""The API reference: a page for each subject, from the docstrings of the public names."""

import inspect
import re
import textwrap
from typing import Any, NamedTuple

from canter.algorithms.registry import ALGORITHMS
from canter.config.docstrings import Docstring
from docs.generate.markdown import escaped, page, slug, table
from docs.generate.public_names import (
    PROPERTIES,
    exported,
    is_algorithm,
    is_built_in_algorithm,
    members,
    others,
    parameters_of,
)
from docs.generate.reading import arguments_of, docstring_of, is_constant, place_of, signature_of


class Page(NamedTuple):
    """A page has the public names that its `modules` define. Of each module, those that `canter` exports come first."""

    title: str
    introduction: str
    modules: str


PAGES = {
    "trainer": Page(
        "Trainer API",
        "Training an agent, and using its policy. Hyperparameters are under [Config keys](../config-keys.md), and "
        "what a run logs is under [Metrics](../metrics.md).",
        "trainer inference.evaluation inference.policy config.schedule runs.status",
    ),
    "callbacks": Page(
        "Callbacks API",
        "Running your own code during training, and sending metrics to your own logger.",
        "runs.callback training.callbacks runs.sinks",
    ),
    "sweeps": Page("Sweeps and tuning API", "Training many runs, and searching for hyperparameters.", "sweeps tuning"),
    "datasets": Page(
        "Datasets API",
        "Logged episodes for offline RL, and off-policy evaluation on them.",
        "data.loading data inference.estimating estimation",
    ),
    "envs": Page(
        "Envs API",
        "The interfaces of Python and JAX envs, and a vector env for your own training loop.",
        "envs.jax_env envs.vec_env envs",
    ),
    "estimators": Page(
        "Estimators API",
        "Returns, advantages and TD errors, for NumPy, PyTorch or JAX arrays.",
        "primitives.estimators",
    ),
    "losses": Page(
        "Losses API",
        "The losses of PPO, DQN, SAC, TD3, DPO and GRPO, for NumPy, PyTorch or JAX arrays.",
        "primitives.losses primitives.language_losses",
    ),
    "distributions": Page(
        "Distributions API",
        "Action distributions, exploration noise, and the random number generator that they draw from.",
        "primitives.distributions primitives.exploration handle",
    ),
    "normalizers": Page(
        "Normalizers API",
        "Running statistics, and the normalization of observations and rewards.",
        "primitives.normalizers primitives.moments",
    ),
    "buffers": Page(
        "Buffers API",
        "Rollout and replay buffers for your own training loop.",
        "primitives.buffers.rollout primitives.buffers.uniform primitives.buffers.prioritized "
        "primitives.buffers.transitions primitives.buffers",
    ),
    "algorithms": Page(
        "Algorithms API",
        "For writing an algorithm: the base classes, the data that they receive, and the parts that the built-in "
        "algorithms are made of.",
        "algorithms.base algorithms.neural algorithms.off_policy.base algorithms.data steps algorithms.parts",
    ),
    "networks": Page("Networks API", "The Equinox networks that the built-in algorithms train.", "networks"),
    "llm": Page(
        "Language models API",
        "Fine-tuning language models. The hyperparameters are under Config keys: [sft](../config-keys.md#sft), "
        "[dpo](../config-keys.md#dpo) and [grpo](../config-keys.md#grpo).",
        "llm.sft llm.dpo llm.grpo llm",
    ),
    "kernels": Page("Kernels API", "The PTX of Canter's GPU kernels.", "ptx_kernels"),
    "errors": Page("Errors and warnings", "The exceptions that Canter raises, and its warning.", "errors"),
}
_INDENTED_BLOCK = re.compile(r"(?:(?<=\n\n)|\A)( {4}.*(?:\n+ {4}.*)*)")
_FENCED_BLOCK = re.compile(r"(^```.*?^```)", re.MULTILINE | re.DOTALL)


class Entry(NamedTuple):
    """A public class, function or constant, under the full name by which it is imported."""

    name: str
    value: Any

    @property
    def short(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def heading(self) -> str:
        # Anchors ignore case, so a constant's could otherwise be a function's.
        return f"`{self.short}` (constant)" if is_constant(self.value) else f"`{self.short}`"

    @property
    def link(self) -> str:
        return f"[`{self.short}`](#{slug(self.heading)})"


def entries_by_page() -> dict[str, list[Entry]]:
    first_names: dict[int, Entry] = {}
    for name, value in (*exported(), *others()):
        if not is_built_in_algorithm(value):
            first_names.setdefault(id(value), Entry(name, value))
    prefixes = [(key, f"canter.{module}.") for key, about in PAGES.items() for module in about.modules.split()]

    def place(entry: Entry) -> tuple[int, bool, str, int]:
        module, line = place_of(*entry)
        for index, (_, prefix) in enumerate(prefixes):
            if f"{module}.".startswith(prefix):
                return index, entry.name != f"canter.{entry.short}", module, line
        raise LookupError(f"{entry.name} is on no page: add {module} to PAGES in docs/generate/api.py.")

    found: dict[str, list[Entry]] = {key: [] for key in PAGES}
    for (index, *_), entry in sorted((place(entry), entry) for entry in first_names.values()):
        found[prefixes[index][0]].append(entry)
    return found


def prose(text: str) -> str:
    """Docstring text as Markdown. An indented block, such as an equation, is fenced."""

    def paragraphs(part: str) -> str:
        return escaped(re.sub(r"\n +(?![ -])", "\n", part))

    def unfenced(part: str) -> str:
        pieces = enumerate(_INDENTED_BLOCK.split(part))
        return "".join(f"```text\n{textwrap.dedent(x)}\n```" if i % 2 else paragraphs(x) for i, x in pieces)

    # The tests run every `python` block of a page, and a docstring's example is only a fragment.
    parts = enumerate(_FENCED_BLOCK.split(text))
    return "".join(part.replace("```python", "```py") if i % 2 else unfenced(part) for i, part in parts)


def listed(label: str, meanings: dict[str, str]) -> str:
    items = (f"- `{key}`: {escaped(meaning)}" for key, meaning in meanings.items())
    return "\n".join([f"**{label}**\n", *items]) if meanings else ""


def described(docstring: Docstring, arguments: dict[str, str]) -> list[str]:
    attributes = docstring.entries("Attributes")
    arguments = {key: meaning for key, meaning in arguments.items() if attributes.get(key) != meaning}
    blocks = [prose(docstring.text), listed("Arguments", arguments)]
    for heading, body in docstring.sections.items():
        if heading in ("Attributes", "Metrics", "Raises"):
            blocks.append(listed(heading, docstring.entries(heading)))
        elif heading != "Args":
            blocks.append(f"**{heading}**\n\n{prose(body)}")
    return blocks


def declaration(entry: Entry) -> str:
    """The import of a name, and how it is called."""
    lines, value = [f"from {entry.name.rpartition('.')[0]} import {entry.short}"], entry.value
    if inspect.isclass(value) and issubclass(value, Exception):
        lines.append(f"class {entry.short}({', '.join(base.__name__ for base in value.__bases__)})")
    elif not is_constant(value) and not is_algorithm(value) and (parameters_of(value) or not inspect.isclass(value)):
        lines.append(signature_of(entry.short, value))
    return "```py\n" + "\n\n".join(lines) + "\n```"


def member_sections(entry: Entry, entries: list[Entry], written: dict[Any, str]) -> list[str]:
    """A class's methods and properties. `written` has the heading of each that the page already describes."""
    bases = [x for x in entries if x.value in entry.value.__mro__[1:] and members(x.value)]
    blocks = [f"It also has the methods of {' and '.join(base.link for base in bases)}."] if bases else []
    inherited = {(key, docstring_of(f"{x.name}.{key}", y).text) for x in bases for key, y in members(x.value).items()}
    declared = [key for base in entry.value.__mro__ for key in vars(base)]
    found = members(entry.value)
    for key in sorted(found, key=lambda key: (isinstance(found[key], PROPERTIES), declared.index(key))):
        member, shown, name = found[key], f"{entry.short}.{key}", f"{entry.name}.{key}"
        docstring = docstring_of(name, member)
        if (key, docstring.text) in inherited:
            continue
        blocks.append(f"### `{shown}`")
        if (first := written.setdefault(member, shown)) != shown:
            blocks.append(f"The same as [`{first}`](#{slug(first)}).")
        else:
            blocks += [f"```py\n{signature_of(shown, member)}\n```", *described(docstring, arguments_of(name, member))]
    return blocks


def section(entry: Entry, entries: list[Entry], written: dict[Any, str]) -> list[str]:
    blocks, docstring = [f"## {entry.heading}", declaration(entry)], docstring_of(*entry)
    if is_algorithm(entry.value):
        rest = {heading: body for heading, body in docstring.sections.items() if heading != "Metrics"}
        blocks += described(docstring._replace(sections=rest), {})
        blocks.append("Its constructor's arguments are [config keys](../config-keys.md).")
    else:
        blocks += described(docstring, arguments_of(*entry))
    return blocks + (member_sections(entry, entries, written) if inspect.isclass(entry.value) else [])


def summary(entry: Entry) -> str:
    first_paragraph = " ".join(docstring_of(*entry).text.partition("\n\n")[0].split())
    return escaped(first_paragraph).replace("|", "\\|")


def built_in_algorithms() -> list[str]:
    links = ", ".join(f"[`{cls.__name__}`](../config-keys.md#{name})" for name, cls in ALGORITHMS.items())
    return [
        "## Built-in algorithms",
        "Each is imported from `canter.algorithms`, and takes its config keys as keyword arguments:",
        textwrap.fill(links + ".", 120, break_long_words=False, break_on_hyphens=False),
    ]


def pages() -> dict[str, str]:
    texts = {}
    for key, entries in entries_by_page().items():
        blocks = [PAGES[key].introduction, table(["Name", "Summary"], ([x.link, summary(x)] for x in entries))]
        blocks += built_in_algorithms() if key == "algorithms" else []
        written: dict[Any, str] = {}
        blocks += [block for entry in entries for block in section(entry, entries, written)]
        texts[f"reference/api/{key}.md"] = page(PAGES[key].title, "the docstrings", *blocks)
    return texts

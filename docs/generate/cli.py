"""The command-line reference, from the `--help` texts of the Typer app."""

import functools
import inspect
from typing import Any

import typer

from canter.cli import app
from docs.generate.markdown import escaped, page, slug, table

INTRODUCTION = """\
`canter COMMAND --help` prints the same text as this page, and `python -m canter` is the same as `canter`. A command
that is given bad input prints a message on stderr, and exits with status 2."""


@functools.cache
def commands() -> dict[str, Any]:
    return typer.main.get_command(app).commands


def is_option(parameter: Any) -> bool:
    return parameter.param_type_name == "option"


def spelling(parameter: Any) -> str:
    if not is_option(parameter):
        return f"`{parameter.metavar or parameter.name.upper()}`"
    value = "" if parameter.is_flag else f" {parameter.metavar or parameter.name.upper()}"
    return ", ".join(f"`{name}{value}`" for name in (*parameter.opts, *parameter.secondary_opts))


def meaning(parameter: Any) -> str:
    text, default = escaped(parameter.help or "").replace("|", "\\|"), parameter.default
    if not is_option(parameter) or default is None or default is False:
        return text
    return f"{text} Default: `{parameter.opts[0] if default is True else default}`."


def section(name: str, command: Any) -> list[str]:
    arguments = [x for x in command.params if not is_option(x)]
    options = [x for x in command.params if is_option(x)]
    words = [spelling(x).strip("`") if x.required else f"[{spelling(x).strip('`')}]" for x in arguments]
    usage = " ".join(["canter", name, *words, *(["[OPTIONS]"] if options else [])])
    tables = [
        table([title, "Meaning"], ([spelling(x), meaning(x)] for x in parameters))
        for title, parameters in (("Argument", arguments), ("Option", options))
        if parameters
    ]
    return [f"## canter {name}", f"```text\n{usage}\n```", escaped(inspect.cleandoc(command.help)), *tables]


def pages() -> dict[str, str]:
    found = commands()
    rows = [
        [f"[`canter {name}`](#{slug(f'canter {name}')})", escaped(" ".join(command.help.split("\n\n")[0].split()))]
        for name, command in found.items()
    ]
    blocks = [block for name, command in found.items() for block in section(name, command)]
    overview = table(["Command", "Summary"], rows)
    return {"reference/cli.md": page("Command line", "the `--help` texts", INTRODUCTION, overview, *blocks)}

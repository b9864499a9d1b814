"""The public names and signatures, pinned. After a change made on purpose: `python -m tests.test_public_api`."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import typer

from canter.cli import app
from canter.config.descriptions import described_keys
from docs.generate.public_names import everything, exported, is_built_in_algorithm, parameters_of
from docs.generate.reading import arguments_of, docstring_of, starred

PINNED = Path(__file__).with_name("public_api.txt")


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield " ".join(["canter", name, *(word for x in command.params for word in (*x.opts, *x.secondary_opts))])


def signature_of(value):
    """Without annotations, whose text differs between releases of Python and NumPy."""
    if inspect.isclass(value) and issubclass(value, Exception):
        return f" < {', '.join(base.__name__ for base in value.__bases__)}"
    if not callable(value) or getattr(value, "_is_protocol", False):
        return ""
    return str(inspect.Signature([x.replace(annotation=x.empty) for x in parameters_of(value)]))


def listing():
    lines = [f"{name}{signature_of(value)}" for name, value in everything()]
    return "".join(f"{line}\n" for line in (*lines, *commands()))


def test_the_public_names_and_signatures_are_as_pinned():
    assert listing().splitlines() == PINNED.read_text(encoding="utf-8").splitlines(), __doc__


def test_the_public_modules_are_attributes_of_the_package():
    script = "import canter; print(canter.ptx_kernels.KERNELS and canter.envs.JaxEnv.__name__)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "JaxEnv\n"


def test_every_public_name_has_a_docstring():
    assert [name for name, value in everything() if not docstring_of(name, value).text] == []


def test_every_public_docstring_describes_exactly_its_parameters():
    wrong = {}
    for name, value in everything():
        if callable(value):
            taken, described = {starred(x) for x in parameters_of(value)}, set(arguments_of(name, value))
            if is_built_in_algorithm(value):  # The keys that algorithms share are described in one table.
                described |= set(described_keys(value))
            if taken != described:
                wrong[name] = f"lacks {sorted(taken - described)}, and has no parameter {sorted(described - taken)}"
    assert not wrong, "\n".join(f"{name} {fault}" for name, fault in wrong.items())


def test_every_command_and_option_has_help():
    for name, command in typer.main.get_command(app).commands.items():
        assert command.help, name
        assert [x.name for x in command.params if not x.help] == [], name


def test_every_public_function_of_arrays_gives_their_shapes():
    # The source is searched because Array is an alias of Any.
    docs = {name: x.__doc__ for name, x in exported() if inspect.isfunction(x) and ": Array" in inspect.getsource(x)}
    assert "canter.compute_gae" in docs
    assert [name for name, doc in docs.items() if not re.search(r"\[.*\]|shape", doc)] == []


if __name__ == "__main__":
    PINNED.write_text(listing(), encoding="utf-8")

"""The public names and signatures, pinned. After a change made on purpose: `python -m tests.test_public_api`."""

import functools
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import typer

from canter.algorithms import Algorithm
from canter.cli import app

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = (
    "canter",
    *(f"canter.{name}" for name in ("algorithms", "envs", "llm", "networks", "ptx_kernels", "trainer")),
)
# What users are handed, or are told to import from a module that is otherwise internal.
OTHERS = {
    "envs.vec_env": ["VecStep"],
    "primitives.buffers.rollout": ["RolloutBatch"],
    "primitives.buffers.transitions": ["PrioritizedBatch", "ReplayBatch"],
    "primitives.estimators": ["Gae", "Retrace", "VTrace"],
    "primitives.exploration": ["ornstein_uhlenbeck_step"],
    "primitives.language_losses": ["DpoLoss", "GrpoLoss"],
    "primitives.losses": ["PpoLoss", "TdLoss"],
    "primitives.moments": ["Moments", "no_moments", "standardize", "update_moments"],
    "steps": ["Seen", "Spec", "Steps"],
    "sweeps": ["SweepMember"],
    "inference.evaluation": ["Evaluation"],
    "inference.policy": ["Policy"],
}
PROPERTIES = (property, functools.cached_property)


def exported():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield f"{module.__name__}.{name}", getattr(module, name)


def others():
    for module, names in OTHERS.items():
        yield from ((f"canter.{module}.{x}", getattr(importlib.import_module(f"canter.{module}"), x)) for x in names)


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield " ".join(["canter", name, *(word for x in command.params for word in (*x.opts, *x.secondary_opts))])


def members(cls):
    """Canter's own methods and properties. A built-in algorithm is only its config: the rest is `Algorithm`'s."""
    if issubclass(cls, Algorithm) and not inspect.isabstract(cls):
        return {}
    bases = [base for base in reversed(cls.__mro__) if base.__module__.startswith("canter")]
    names = {name for base in bases for name in vars(base) if name == "__call__" or not name.startswith("_")}
    found = {name: inspect.getattr_static(cls, name) for name in sorted(names)}
    found = {name: getattr(member, "__func__", member) for name, member in found.items()}
    return {
        name: member for name, member in found.items() if inspect.isfunction(member) or isinstance(member, PROPERTIES)
    }


def everything():
    """Members are listed under the first name of their class."""
    listed = set()
    for name, value in (*exported(), *others()):
        yield name, value
        if inspect.isclass(value) and value not in listed:
            listed.add(value)
            yield from ((f"{name}.{key}", member) for key, member in members(value).items())


def signature_of(value):
    """Without annotations, whose text differs between releases of Python and NumPy."""
    if inspect.isclass(value) and issubclass(value, Exception):
        return f" < {', '.join(base.__name__ for base in value.__bases__)}"
    if not callable(value) or getattr(value, "_is_protocol", False):
        return ""
    whole = inspect.signature(
        value.__init__ if inspect.isclass(value) and inspect.isfunction(value.__init__) else value
    )
    given = [x.replace(annotation=x.empty) for x in whole.parameters.values() if x.name not in ("self", "cls")]
    return str(inspect.Signature(given))


def listing():
    lines = [f"{name}{signature_of(value)}" for name, value in everything()]
    return "".join(f"{line}\n" for line in (*lines, *commands()))


def test_the_public_names_and_signatures_are_as_pinned():
    assert listing().splitlines() == PINNED.read_text(encoding="utf-8").splitlines(), __doc__


def test_the_public_modules_are_attributes_of_the_package():
    script = "import canter; print(canter.ptx_kernels.KERNELS and canter.envs.JaxEnv.__name__)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "JaxEnv\n"


def test_every_public_class_and_function_has_a_docstring():
    # One that a dataclass or a named tuple makes up is only its signature.
    docs = {name: (x.__doc__ or "", x.__name__) for name, x in exported() if callable(x)}
    assert [name for name, (doc, own) in docs.items() if not doc or doc.startswith(f"{own}(")] == []


def test_every_public_function_of_arrays_gives_their_shapes():
    # The source is searched because Array is an alias of Any.
    docs = {name: x.__doc__ for name, x in exported() if inspect.isfunction(x) and ": Array" in inspect.getsource(x)}
    assert "canter.compute_gae" in docs
    assert [name for name, doc in docs.items() if not re.search(r"\[.*\]|shape", doc)] == []


if __name__ == "__main__":
    PINNED.write_text(listing(), encoding="utf-8")

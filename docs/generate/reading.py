"""Reads the docstring and the signature of a public name.

Annotations are taken from the source as written, since their text at run time differs between releases of Python and
NumPy, and shows an alias such as `Array` as `Any`.
"""

import ast
import functools
import inspect
import itertools
import sys
from pathlib import Path
from typing import Any

from canter.config.docstrings import Docstring, inherited_entries, own_docstring, parse_docstring
from docs.generate.public_names import PROPERTIES, everything, parameters_of

LINE_LENGTH = 88


@functools.cache
def _statements(module: str) -> list[ast.stmt]:
    return ast.parse(Path(sys.modules[module].__file__).read_text(encoding="utf-8")).body


def _name_of(statement: ast.stmt) -> str | None:
    match statement:
        case ast.FunctionDef(decorator_list=[ast.Attribute(attr="setter")]):
            return None
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
            return name
        case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return None


def _definition(module: str, qualified_name: str) -> Any:
    """The statement that defines a name, or None. Of a function's overloads, it is the implementation."""
    found, body = None, _statements(module)
    for name in qualified_name.split("."):
        found = next((statement for statement in reversed(body) if _name_of(statement) == name), None)
        body = getattr(found, "body", [])
    return found


def is_constant(value: Any) -> bool:
    return not callable(value) and not isinstance(value, PROPERTIES)


def place_of(name: str, value: Any) -> tuple[str, int]:
    """The module that defines a class, function or constant, and the line."""
    short = name.rpartition(".")[2]
    if is_constant(value):
        loaded = [module for module in list(sys.modules) if module.startswith("canter.")]
        module = next(x for x in loaded if vars(sys.modules[x]).get(short) is value and _definition(x, short))
    else:
        module = value.__module__
    return module, _definition(module, short).lineno


def _function_of(member: Any) -> Any:
    return member.fget if isinstance(member, property) else getattr(member, "func", member)


@functools.cache
def _values() -> dict[str, Any]:
    return dict(everything())


def docstring_of(name: str, value: Any) -> Docstring:
    """A constant's docstring is the string under its assignment. A method with none has that which it overrides."""
    owner, _, short = name.rpartition(".")
    if is_constant(value):
        for statement, following in itertools.pairwise(_statements(place_of(name, value)[0])):
            if _name_of(statement) == short and isinstance(following, ast.Expr):
                return parse_docstring(ast.literal_eval(following.value))
        return parse_docstring(None)
    if inspect.isclass(value):
        # A dataclass or a named tuple with no docstring makes one up from its signature.
        is_written = ast.get_docstring(_definition(value.__module__, value.__qualname__))
        return own_docstring(value) if is_written else parse_docstring(None)
    bases = getattr(_values().get(owner), "__mro__", ())
    versions = [value, *(vars(base)[short] for base in bases if short in vars(base))]
    return parse_docstring(next((x.__doc__ for x in versions if x.__doc__), None))


def starred(parameter: inspect.Parameter) -> str:
    return {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "") + parameter.name


def arguments_of(name: str, value: Any) -> dict[str, str]:
    """The meaning of each argument. A class may leave one to a base class, or describe a field under `Attributes:`."""
    own = docstring_of(name, value).entries("Args")
    if not inspect.isclass(value):
        return own
    known = inherited_entries(value, "Attributes") | inherited_entries(value, "Args")
    return {key: known[key] for key in map(starred, parameters_of(value)) if key in known} | own


def _annotations(value: Any) -> dict[str, ast.expr | None]:
    """By parameter, and under "return"."""
    function = value.__init__ if inspect.isclass(value) else _function_of(value)
    if inspect.isclass(value):
        # Equinox wraps `__init__`, and a dataclass generates it, so it is looked up in the source.
        bases = [_definition(x.__module__, x.__qualname__) for x in value.__mro__ if x.__module__.startswith("canter")]
        statements = [statement for base in bases for statement in base.body]
        node = next((x for x in statements if _name_of(x) == "__init__"), None)
        if node is None:
            return {_name_of(x): x.annotation for x in reversed(statements) if isinstance(x, ast.AnnAssign)}
    else:
        node = _definition(function.__module__, function.__qualname__)
    arguments = {x.arg: x.annotation for x in ast.walk(node.args) if isinstance(x, ast.arg)}
    return arguments | {"return": None if inspect.isclass(value) else node.returns}


def _as_text(annotation: ast.expr | None) -> str:
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        return annotation.value
    return ast.unparse(annotation).replace("'", '"') if annotation else ""


def signature_of(shown: str, value: Any) -> str:
    """The signature of a class, function or property, under the name `shown`."""
    kinds = {key: _as_text(annotation) for key, annotation in _annotations(value).items()}
    returns = kinds.get("return")
    if isinstance(value, PROPERTIES):
        return f"{shown}: {returns}"
    words: list[str] = []
    for parameter in parameters_of(value):
        if parameter.kind is parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        word = f"{starred(parameter)}: {kinds[parameter.name]}" if kinds.get(parameter.name) else starred(parameter)
        if parameter.default is not parameter.empty:
            word += " = " + repr(parameter.default).replace("'", '"').replace("<factory>", "...")
        words.append(word)
    end = f") -> {returns}" if returns else ")"
    line = f"{shown}({', '.join(words)}{end}"
    return line if len(line) <= LINE_LENGTH else "\n".join([f"{shown}(", *(f"    {word}," for word in words), end])

"""The settings of an env or a wrapper: what it was built with, and what has been changed on it since.

Python keeps no record of a constructor's arguments, and an object's attributes also hold its episode and whatever it
drew at random. So the class's code is read, to find the attributes that hold an argument or a constant and that no
method changes.
"""

import argparse
import ast
import dis
import functools
import inspect
import linecache
import re
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from canter.envs.identity.text import closed_over, value_text

_UNSTABLE = re.compile(
    r"rand|rng|seed|sample|shuffle|generate|uuid|getpid|temp(?:file|dir)|^(?:time|now)$", re.IGNORECASE
)
_MUTATORS = {"append", "extend", "insert", "add", "update", "pop", "remove", "clear", "setdefault", "sort", "fill"}
_SPACES = {"observation_space", "action_space", "observation_spaces", "action_spaces"}
_PLAIN, _NONE = (int, float, str), inspect.Parameter.empty


class _Store(NamedTuple):
    """`self.target = ...`, or a local's. `loaded` has the names and the `(constant,)`s that the statement reads."""

    target: str
    is_attribute: bool
    loaded: list[Any]


class _Layout(NamedTuple):
    holders: dict[str, str]  # The attribute that holds each parameter, where one does.
    defaults: dict[str, Any]  # Of parameters.
    constants: dict[str, Any]  # Attributes that the constructor sets to a constant.
    state: set[str]  # Attributes that a method assigns.
    edited: set[str]  # Attributes that a method may edit in place.
    bounds: set[str]  # Parameters that reach only the spaces, which are compared apart.
    words: set[str]  # Every name in the class's code.
    own: set[str]  # The parameters of the class itself, and not of a base.


def settings_of(made: Any, maker: Any = None, recorded: dict[str, Any] | None = None) -> dict[str, Any]:
    """Those that differ from the class's defaults. `recorded` has all its arguments, if its library kept them."""
    cls: type = type(made)
    own = getattr(made, "__dict__", {})
    layout = _layout(cls)
    if recorded is None and "_ezpickle_args" in own:
        recorded = _named(cls, own["_ezpickle_args"], own["_ezpickle_kwargs"])
    found, drawn = (dict(recorded), set()) if recorded is not None else _written_arguments(maker, cls)
    for name, attribute in layout.holders.items():
        value = own.get(attribute, _NONE)
        if attribute in layout.edited and not isinstance(value, int | float | str | tuple):
            found.pop(name, None)
        elif value is not _NONE and (recorded is None or (name in layout.own and isinstance(value, int | float))):
            found[name] = value
    defaults = {name: getattr(cls, name) for name in own if hasattr(cls, name)} | layout.constants
    for name in (defaults.keys() | _assigned_by(maker)) & (own.keys() - layout.state):
        if isinstance(own[name], _PLAIN) or (inspect.isfunction(defaults.get(name)) and callable(own[name])):
            found.setdefault(name, own[name])
    for method in _methods(cls):
        found |= closed_over(method)
    defaults |= layout.defaults
    return {
        name: {key: x for key, x in vars(value).items() if key in layout.words}
        if isinstance(value, argparse.Namespace)  # It holds the script's other options too.
        else value
        for name, value in found.items()
        if name not in layout.bounds | drawn and value_text(value) != value_text(defaults.get(name, _NONE))
    }


def defaults_of(cls: type) -> dict[str, Any]:
    return _layout(cls).defaults


def _methods(cls: type) -> Iterator[types.FunctionType]:
    for base in reversed(cls.__mro__):
        for member in vars(base).values():
            function = member.fset if isinstance(member, property) else member
            if inspect.isfunction(function) and inspect.isfunction(inner := inspect.unwrap(function)):
                yield inner


@functools.lru_cache(256)
def _layout(cls: type) -> _Layout:
    layout = _Layout({}, {}, {}, set(), set(), set(), set(), set())
    for method in _methods(cls):
        stores, edited = _read(method.__code__)
        layout.words.update(method.__code__.co_names)
        if method.__name__ == "__init__":
            _add_constructor(layout, method, stores)
        else:
            layout.state.update(store.target for store in stores if store.is_attribute)
            layout.edited.update(edited)
    # A base class's parameter is often filled in by the subclass, as a space or a function, and not by the user.
    own = inspect.signature(cls.__init__).parameters if inspect.isfunction(cls.__init__) else {}  # type: ignore[misc]
    passes_on = any(p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in own.values())
    holders = {n: a for n, a in layout.holders.items() if a not in layout.state and (passes_on or n in own)}
    return layout._replace(holders=holders, own=set(own))


def _add_constructor(layout: _Layout, init: types.FunctionType, stores: list[_Store]) -> None:
    self, *parameters = inspect.signature(init).parameters.values()
    plain_names = {parameter.name for parameter in parameters if not re.search("seed|rng", parameter.name)}
    drawn: set[str] = set()
    for target, is_attribute, loaded in stores:
        words = {word for word in loaded if isinstance(word, str)}
        if target and (words & drawn or any(map(_UNSTABLE.search, words - plain_names))):
            drawn.add(target)
        if is_attribute and len(loaded) == 2 and isinstance(loaded[0], tuple) and isinstance(loaded[0][0], _PLAIN):
            layout.constants[target] = loaded[0][0]
        elif is_attribute:
            layout.constants.pop(target, None)
    attributes = [store for store in stores if store.is_attribute]
    layout.state.update(drawn & {store.target for store in attributes})
    for parameter in parameters:
        name = parameter.name
        layout.defaults[name] = {} if parameter.kind == parameter.VAR_KEYWORD else parameter.default
        readers = [store for store in stores if name in store.loaded]
        same_name = [target for target, *_ in attributes if target.lstrip("_") == name]
        plain = [target for target, is_attribute, loaded in readers if is_attribute and loaded == [name, self.name]]
        if holders := [target for target in (*same_name, *plain) if target not in _SPACES]:
            layout.holders[name] = holders[0]
        elif init.__code__.co_filename.startswith("<"):
            layout.holders[name] = name  # A generated constructor may set its fields through a call.
        elif readers and {store.target for store in readers} <= _SPACES:
            layout.bounds.add(name)


def _read(code: types.CodeType) -> tuple[list[_Store], set[str]]:
    """Each assignment in the code, and the attributes that it may edit in place."""
    stores: list[_Store] = []
    edited: set[str] = set()
    loaded: list[Any] = []
    before = ""
    ops = list(dis.get_instructions(code))
    reads = [(op.argval, _start(op)) for op in ops if op.opname == "LOAD_ATTR"]
    for op in ops:
        name, arguments = op.opname, op.argval if isinstance(op.argval, tuple) else (op.argval,)
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            loaded.append((op.argval,))
        elif name.startswith("LOAD_"):
            edited.update(word for word in loaded[-1:] if op.argval in _MUTATORS and isinstance(word, str))
            loaded += arguments
        elif name in ("STORE_SUBSCR", "STORE_SLICE"):
            edited.update(attribute for attribute, start in reads if start == _start(op))
            stores.append(_Store("", False, loaded))
            loaded = []
        elif name.startswith("STORE_"):
            stores.append(_Store(arguments[0], name == "STORE_ATTR", loaded))
            loaded = list(arguments[1:]) if "LOAD" in name else []
        elif name == "RAISE_VARARGS":
            loaded = []
        elif name == "POP_TOP" and before.startswith("CALL"):
            stores.append(_Store("", False, loaded))
            loaded = []
        before = name
    for inner in (const for const in code.co_consts if isinstance(const, types.CodeType)):
        inner_stores, inner_edited = _read(inner)
        stores += [store for store in inner_stores if store.is_attribute]
        edited |= inner_edited
    return list(_unpacked(stores)), edited


def _start(op: Any) -> tuple[int, int]:
    return op.positions.lineno, op.positions.col_offset


def _unpacked(stores: list[_Store]) -> Iterator[_Store]:
    """In `self.a, self.b = x, y` every value is loaded before the first store. This gives each store its own."""
    statements: list[list[_Store]] = []
    for store in stores:
        if statements and store.target and len(store.loaded) == store.is_attribute:
            statements[-1].append(store)
        else:
            statements.append([store])
    for statement in statements:
        first = statement[0]
        values = first.loaded[: len(first.loaded) - first.is_attribute]
        for index, store in enumerate(statement):
            named = [word for word in values if word == store.target.lstrip("_")] if statement[1:] else []
            own = [values[index]] if len(values) == len(statement) else named[:1] or values
            yield store._replace(loaded=[*own, *(store.loaded[-1:] if store.is_attribute else ())])


def _assigned_by(maker: Any) -> set[str]:
    function = maker.func if isinstance(maker, functools.partial) else maker
    stores = _read(function.__code__)[0] if inspect.isfunction(function) else []
    return {s.target for s in stores if s.is_attribute and not _UNSTABLE.search(" ".join(map(str, s.loaded)))}


def _written_arguments(maker: Any, cls: type) -> tuple[dict[str, Any], set[str]]:
    """What the maker passes to the class, as far as its source says; and the parameters that it fills at random."""
    args, keywords = (maker.args, maker.keywords) if isinstance(maker, functools.partial) else ((), {})
    function = getattr(maker, "func", maker)
    if function is cls:
        return _named(cls, args, keywords), set()
    if not inspect.isfunction(function) or len(calls := _calls_of(cls, function.__code__)) != 1:
        return {}, set()
    call, scope = calls[0], inspect.getclosurevars(function)
    bound = inspect.signature(function).bind_partial(*args, **keywords)
    bound.apply_defaults()
    names = {**scope.globals, **scope.nonlocals, **bound.arguments}
    nodes = _named(cls, call.args, {keyword.arg or "**": keyword.value for keyword in call.keywords})
    values = {name: _evaluated(node, names) for name, node in nodes.items()}
    values |= spread if isinstance(spread := values.pop("**", None), dict) else {}
    drawn = {name for name, node in nodes.items() if values.get(name) is _NONE and _UNSTABLE.search(ast.unparse(node))}
    return {name: value for name, value in values.items() if value is not _NONE}, drawn


def _calls_of(cls: type, code: types.CodeType) -> list[ast.Call]:
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(code.co_filename))))
    except SyntaxError:  # The file has been edited since it ran.
        return []
    places = set(code.co_positions())
    return [
        node
        for node in nodes
        if isinstance(node, ast.Call)
        and (node.lineno, node.end_lineno, node.col_offset, node.end_col_offset) in places
        and ast.unparse(node.func).rpartition(".")[2] == cls.__name__
    ]


def _evaluated(node: ast.expr, names: dict[str, Any]) -> Any:
    """An argument's value, unless finding it would call something, or needs a local variable."""
    if any(isinstance(part, ast.Call | ast.Starred) for part in ast.walk(node)):
        return _NONE
    try:
        return eval(compile(ast.Expression(node), "<argument>", "eval"), dict(names))
    except (NameError, LookupError, AttributeError):
        return _NONE


def _named(cls: type, args: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    init: Any = cls.__init__  # type: ignore[misc]
    names = inspect.getfullargspec(inspect.unwrap(init)).args[1:]
    return dict(zip(names, args, strict=False)) | keywords

"""Finds the arguments that an env's factory function passes to the env's class, and the attributes that it sets."""

import ast
import functools
import inspect
import linecache
import types
from typing import Any

from canter.envs.identity.bytecode import UNSTABLE, assignments_in
from canter.envs.identity.text import cells_of

UNKNOWN, DRAWN = object(), object()
"""An argument that the source does not give, and one that is drawn at random."""


def assigned_by(maker: Any) -> set[str]:
    function = maker.func if isinstance(maker, functools.partial) else maker
    stores = assignments_in(function.__code__)[0] if inspect.isfunction(function) else []
    return {store.target for store in stores if store.is_attribute and not any(map(UNSTABLE.search, store.names))}


def arguments_from(maker: Any, cls: type) -> dict[str, Any] | None:
    """The arguments that `maker` gives `cls`, by parameter. None unless it is `cls`, or calls it in one place."""
    args, keywords = (maker.args, maker.keywords) if isinstance(maker, functools.partial) else ((), {})
    function = maker.func if isinstance(maker, functools.partial) else maker
    if function is cls:
        return by_parameter(cls, args, keywords)
    if not inspect.isfunction(function) or len(calls := _calls_of(cls, function.__code__)) != 1:
        return None
    call = calls[0]
    bound = inspect.signature(function).bind_partial(*args, **keywords)
    bound.apply_defaults()
    names = {**function.__globals__, **cells_of(function), **bound.arguments}
    nodes = by_parameter(cls, call.args, {keyword.arg or "**": keyword.value for keyword in call.keywords})
    values = {name: _evaluated(node, names) for name, node in nodes.items()}
    spread = values.pop("**", {})
    is_whole = isinstance(spread, dict) and not any(isinstance(node, ast.Starred) for node in call.args)
    return values | spread if is_whole else None


def by_parameter(cls: type, args: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    init: Any = cls.__init__  # type: ignore[misc]
    names = inspect.getfullargspec(inspect.unwrap(init)).args[1:] if inspect.isfunction(init) else []
    return dict(zip(names, args, strict=False)) | keywords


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
    if any(isinstance(part, ast.Call) for part in ast.walk(node)):
        return DRAWN if UNSTABLE.search(ast.unparse(node)) else UNKNOWN
    try:
        return eval(compile(ast.Expression(node), "<argument>", "eval"), dict(names))
    except Exception:  # A name that the maker binds itself is missing here, or is something else.
        return UNKNOWN

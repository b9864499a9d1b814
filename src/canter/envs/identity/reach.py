"""The user's own code that a class or a function can reach."""

import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any


def methods_of(cls: type) -> Iterator[types.FunctionType]:
    for base in reversed(cls.__mro__):
        for member in vars(base).values():
            function = member.fset if isinstance(member, property) else member
            if inspect.isfunction(function) and inspect.isfunction(inner := inspect.unwrap(function)):
                yield inner


def is_own(method: types.FunctionType) -> bool:
    is_installed = "-packages" in method.__code__.co_filename or method.__code__.co_filename == "<string>"
    return not is_installed and str(method.__module__).partition(".")[0] not in ("canter", "typing", "dataclasses")


def words_reached(named: Iterable[Any]) -> set[str]:
    """The names and texts in these classes and functions, and in the user's own that they name in turn."""
    words: set[str] = set()
    todo = [x for each in named for x in _functions_of(each) if x.__module__ != "gymnasium.core"]
    seen = set(todo)
    while todo:
        function = todo.pop()
        words |= (own := set(_words_in(function.__code__)))
        found = {inner for word in own for inner in _functions_of(function.__globals__.get(word)) if is_own(inner)}
        todo += found - seen
        seen |= found
    return words


def _functions_of(value: Any) -> list[Any]:
    if not isinstance(value, type):
        return [value] if isinstance(value, types.FunctionType) else []
    getters = (x.fget for base in value.__mro__ for x in vars(base).values() if isinstance(x, property))
    return [*methods_of(value), *filter(inspect.isfunction, getters)]


def _words_in(code: types.CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _words_in(constant)
        for part in constant if isinstance(constant, tuple | frozenset) else [constant]:
            if isinstance(part, str) and part.isidentifier():
                yield part

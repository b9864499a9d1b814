"""The assignments in a function, read from its bytecode, since a class may have no source."""

import dis
import re
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

UNSTABLE = re.compile(
    r"rand|rng|seed|sample|shuffle|generate|uuid|getpid|temp(?:file|dir)|^(?:time|now)$", re.IGNORECASE
)
"""Finds the names through which a value may differ from one process or seed to the next."""
_MUTATORS = {"append", "extend", "insert", "add", "update", "pop", "remove", "clear", "setdefault", "sort", "fill"}


class Assignment(NamedTuple):
    """`self.target = ...`, or a local's. `loaded` has the names and the `(constant,)`s that the statement reads.

    A call, or an assignment to an item, has "" as its target.
    """

    target: str
    is_attribute: bool
    loaded: list[Any]

    @property
    def names(self) -> set[str]:
        return {word for word in self.loaded if isinstance(word, str)}


def assignments_in(code: types.CodeType) -> tuple[list[Assignment], set[str]]:
    """Each assignment in the code, and the attributes that it may edit in place."""
    stores: list[Assignment] = []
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
            stores.append(Assignment("", False, loaded))
            loaded = []
        elif name.startswith("STORE_"):
            stores.append(Assignment(arguments[0], name == "STORE_ATTR", loaded))
            loaded = list(arguments[1:]) if "LOAD" in name else []
        elif name == "RAISE_VARARGS":
            loaded = []
        elif name == "POP_TOP" and before.startswith("CALL"):
            stores.append(Assignment("", False, loaded))
            loaded = []
        before = name
    for inner in (const for const in code.co_consts if isinstance(const, types.CodeType)):
        inner_stores, inner_edited = assignments_in(inner)
        stores += [store for store in inner_stores if store.is_attribute]
        edited |= inner_edited
    return list(_unpacked(stores)), edited


def _start(op: Any) -> tuple[int, int]:
    return op.positions.lineno, op.positions.col_offset


def _unpacked(stores: list[Assignment]) -> Iterator[Assignment]:
    """In `self.a, self.b = x, y` every value is loaded before the first store. This gives each store its own."""
    statements: list[list[Assignment]] = []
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

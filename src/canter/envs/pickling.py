"""Pickling the user's functions and classes for another process."""

import dis
import io
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle


def dumps(value: Any) -> bytes:
    """As `cloudpickle.dumps`, which leaves out the globals that only the body of a class inside a function reads."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if not isinstance(obj, types.FunctionType) or reduced is NotImplemented:
            return reduced
        build, arguments, state, items, entries, set_state = reduced
        missed = {name: obj.__globals__[name] for name in _read_by_classes(obj.__code__) if name in obj.__globals__}
        return (build, arguments, (set_state, state, missed), items, entries, _set_with_globals) if missed else reduced


def _read_by_classes(code: types.CodeType) -> Iterator[str]:
    own = set()
    for op in dis.get_instructions(code):
        if op.opname == "STORE_NAME":
            own.add(op.argval)
        elif op.opname in ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS") and op.argval not in {*own, "__name__"}:
            yield op.argval
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _read_by_classes(inner)


def _set_with_globals(function: types.FunctionType, whole: tuple[Any, Any, dict[str, Any]]) -> None:
    set_state, state, missed = whole
    set_state(function, state)
    function.__globals__.update(missed)

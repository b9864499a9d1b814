"""A fingerprint of the user's own code in an env, which tells apart two classes of one name."""

import dis
import types
import zlib
from typing import Any

from canter.envs.identity.layout import PLAIN, layout_of
from canter.envs.identity.reach import is_own, methods_of
from canter.envs.identity.text import settings_text, value_text
from canter.envs.members import on_members
from canter.envs.wrappers import layers


def code_of(made: Any) -> str | None:
    """A hash of the user's code in an env and its wrappers, or None if all of it is from installed packages.

    Comments, docstrings and file paths do not count.
    """
    try:
        words = _words_of(made)
    except Exception:  # As for a variant.
        return None
    return f"{zlib.crc32(repr(words).encode()):08x}" if words else None


def _words_of(made: Any) -> list[Any]:
    chain = list(layers(made))
    members = on_members(chain[-1], _words_of) if chain and hasattr(chain[-1], "num_envs") else []
    words = members[0] if members else []
    for layer in reversed(chain):
        cls: type = type(layer)
        methods = [method for method in methods_of(cls) if is_own(method)]
        names = {name for method in methods for name in method.__code__.co_names} - layout_of(cls).state
        for method in methods:
            known = {name: method.__globals__.get(name, getattr(cls, name, None)) for name in names if name.isupper()}
            constants = {name: value for name, value in known.items() if isinstance(value, PLAIN)}
            words += [_compiled(method.__code__), value_text(method.__defaults__), settings_text(constants)]
    return words


def _compiled(code: types.CodeType) -> list[Any]:
    return [
        (op.opname, _compiled(op.argval) if isinstance(op.argval, types.CodeType) else value_text(op.argval))
        for op in dis.get_instructions(code)
        if op.opname != "NOP"
    ]

"""Settings as text that is the same in any process and on any machine, and holds no secret."""

import dataclasses
import datetime
import dis
import enum
import functools
import itertools
import re
import types
import zlib
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

# Words in the name of a setting that says how to run, show or count an env, and not what its task is.
_INCIDENTAL = re.compile(
    r"(?:^|_)(?:seeds?|rng|random_state|render\w*|verbos\w+|debug|headless|gui|logger|logging|writer|"
    r"(?:log|out|output|save|video|tmp|temp|cache|run)_?(?:dir|path|file|folder|name)|(?:n|num)_(?:envs|threads))(?:$|_)|"
    r"(?:^|_)(?:device|device_id|host|port|url|uri|address|endpoint)$|^log$|^(?:job|run|exp|experiment|trial)_(?:id|name)$|"
    r"(?:^|_)(?:results?|checkpoints?|ckpt|work|working|scratch|exp|experiment|job|plots?)_(?:dir|folder)$",
    re.IGNORECASE,
)
_PLACE_IN_BATCH = re.compile(r"i|idx|rank|(?:env|worker)_(?:id|idx|index|rank)")
_SECRET_NAME = re.compile(r"secret|passw|pwd|credential|(?:^|_)(?:auth\w*|login|user_?name|pin)(?:$|_)", re.IGNORECASE)
_SECRET_IF_TEXT = re.compile(r"key$|token|cookie|session|bearer", re.IGNORECASE)
# Such a name is also given to a ticker or a column. A key or a token that is secret is made by a machine.
_PLAIN_WORD, _CREDENTIAL = re.compile(r"[A-Za-z_]{1,12}"), re.compile(r"api|access|private|licen|bearer", re.IGNORECASE)
_SECRET_INSIDE = re.compile(r"://|@|-----BEGIN|(?:passw\w{0,4}|pwd|secret|token|key)\W{0,2}[=:]", re.IGNORECASE)
_SEED = re.compile(r"(?:^|_)(?:seeds?|random_state)(?:$|_)", re.IGNORECASE)
_SECRET_TEXT = re.compile(
    r"^(?:sk|pk|hf|gh\w|xox\w)[-_]|^AKIA|^Bearer |(?=[A-Za-z]{0,64}\d)[A-Za-z\d]{16}|(?:-[a-f\d]{4}){3}-"
)
_PATH = re.compile(r"^(?:[/~]|\.\.?[/\\]|[A-Za-z]:\\)|[/\\].*\.\w+$")
_MOST_DEPTH, _MOST_VALUE_CHARS, _MOST_READ = 4, 40, 1000


def settings_text(settings: Mapping[Any, Any], depth: int = 0) -> list[str]:
    """`name=value` for each setting that bears on the task, in sorted order."""
    kept = {_key_text(name): value for name, value in settings.items() if _bears_on_task(str(name), value)}
    return [f"{name}={value_text(kept[name], depth)}" for name in sorted(kept)]


def value_text(value: Any, depth: int = 0) -> str:
    """A value as short text. Equal numbers match, as do lists, tuples and arrays. Other objects show their class."""
    text = _full_text(value, depth + 1) if depth < _MOST_DEPTH else type(value).__name__
    return shortened(text, _MOST_VALUE_CHARS)


def holds_a_secret(name: str, value: Any, depth: int = 0) -> bool:
    """Whether a setting, or anything nested in it, looks like a secret by its name or its value."""
    if _is_named_secret(name, value) or depth > 2 * _MOST_DEPTH:
        return True
    if isinstance(value, Mapping | list | tuple):
        parts = value.items() if isinstance(value, Mapping) else zip(itertools.repeat(name), value)
        return any(holds_a_secret(str(key), part, depth + 1) for key, part in itertools.islice(parts, 10 * _MOST_READ))
    return isinstance(value, str) and _looks_secret(value)


def argument_text(name: str, value: Any) -> str | None:
    """`name=value` for an argument that the user passed. Unlike in `settings_text`, seeds and whole paths count."""
    if not (_bears_on_task(name, value) or (_SEED.search(name) and not _is_named_secret(name, value))):
        return None
    if _is_path(value) and not _looks_secret(str(value)):
        return f"{name}={shortened(repr(str(value)), _MOST_VALUE_CHARS)}"
    unshown = "" if holds_a_secret(name, value) else " ".join(_unshown(value))
    return f"{_key_text(name)}={value_text(value)}" + f"#{_digest(unshown.encode(errors='replace'))}" * bool(unshown)


def _unshown(value: Any) -> list[str]:
    """The paths and seeds inside a list or a dict."""
    if not isinstance(value, Mapping | list | tuple):
        return [str(value)] if _is_path(value) else []
    parts = value.items() if isinstance(value, Mapping) else enumerate(value)
    pairs = itertools.islice(parts, _MOST_READ)
    return [text for key, x in pairs for text in ([value_text(x)] if _SEED.search(str(key)) else _unshown(x))]


def _is_path(value: Any) -> bool:
    return isinstance(value, PurePath) or (isinstance(value, str) and "://" not in value and bool(_PATH.search(value)))


def _looks_secret(text: str) -> bool:
    return bool(_SECRET_INSIDE.search(text) or (_SECRET_TEXT.search(text) and not _is_path(text)))


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 12]}...{_digest(text.encode())}"


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass, a named tuple or a namespace, or None for any other value."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return vars(value) if isinstance(value, types.SimpleNamespace) else None


def cells_of(function: types.FunctionType) -> dict[str, Any]:
    """The variables that a function closes over, except those that are not yet set."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def closed_over(function: types.FunctionType) -> dict[str, Any]:
    return {name: value for name, value in cells_of(function).items() if isinstance(value, int | float | str)}


def _bears_on_task(name: str, value: Any) -> bool:
    is_place = isinstance(value, int) and _PLACE_IN_BATCH.fullmatch(name)
    return not (_is_named_secret(name, value) or is_place or _INCIDENTAL.search(name))


def _is_named_secret(name: str, value: Any) -> bool:
    is_word = isinstance(value, str) and _PLAIN_WORD.fullmatch(value) and not _CREDENTIAL.search(name)
    is_text = isinstance(value, str | bytes) and not is_word
    return bool(_SECRET_NAME.search(name) or (is_text and _SECRET_IF_TEXT.search(name)))


def _key_text(key: Any) -> str:
    return key if isinstance(key, str) and key.isidentifier() else value_text(key)


def _full_text(value: Any, depth: int) -> str:
    if isinstance(value, enum.Enum):
        return str(value.name)
    if isinstance(value, datetime.date | datetime.timedelta):
        return str(value)
    if isinstance(value, np.floating):
        value = float(str(value))  # The shortest digits, so that a float32 0.1 reads as 0.1.
    if value is None or isinstance(value, int | float):
        return repr(int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e15 else value)
    if isinstance(value, str | PurePath):
        return _string_text(value)
    if isinstance(settings := fields_of(value) or value, Mapping):
        if (file := getattr(settings, "filename", None)) or hasattr(settings, "files"):  # Its entries are on disk.
            return value_text(file or getattr(getattr(settings, "fid", None), "name", None), depth)
        return "{" + ", ".join(settings_text(dict(itertools.islice(settings.items(), _MOST_READ)), depth)) + "}"
    if isinstance(value, list | tuple | range) and len(value) > _MOST_READ:
        return f"{len(value)} of {_full_text([*value[:: 2 + len(value) // _MOST_READ], value[-1]], depth)}"
    if isinstance(value, list | tuple | range | set | frozenset):
        parts = [value_text(part, depth) for part in value]
        return "[" + ", ".join(sorted(parts) if isinstance(value, set | frozenset) else parts) + "]"
    if isinstance(value, functools.partial):
        return value_text([value.func, *value.args, value.keywords], depth)
    if isinstance(value, types.FunctionType):
        return _function_text(value)
    if hasattr(type(value), "__array__"):
        return _array_text(value, depth)
    return value.__name__ if isinstance(value, type | types.BuiltinFunctionType | np.ufunc) else type(value).__name__


def _string_text(value: str | PurePath) -> str:
    if isinstance(value, str) and len(value) > _MOST_READ:
        return f"text#{_digest(value.encode(errors='replace'))}"
    if _is_path(value) and not _SECRET_INSIDE.search(name := PurePath(value).name):
        return repr(name)
    return "'...'" if _looks_secret(str(value)) else repr(value)


def _function_text(function: types.FunctionType) -> str:
    """A function as text. A lambda has no name, so it is a hash of its constants, names and operators."""
    settings = settings_text(closed_over(function))
    if function.__name__ != "<lambda>":
        return f"{function.__name__}({', '.join(settings)})" if settings else function.__name__
    words = [
        op.argrepr if op.opname == "BINARY_OP" else value_text(op.argval)
        for op in dis.get_instructions(function)
        if op.opname in ("LOAD_CONST", "LOAD_SMALL_INT", "BINARY_OP") and op.argrepr != "[]"
    ]
    names = function.__code__.co_names
    numbers = {name: x for name in names if isinstance(x := function.__globals__.get(name), int | float)}
    parts = [*words, *names, *settings, *settings_text(numbers), value_text(function.__defaults__)]
    return f"lambda#{_digest(' '.join(parts).encode())}"


def _array_text(value: Any, depth: int) -> str:
    if hasattr(value, "file") and hasattr(value, "chunks"):  # An HDF5 dataset, which may not fit in memory.
        return f"{value.name} in {value_text(value.file, depth)}"
    try:
        if hasattr(value, "select_dtypes"):
            value = value.select_dtypes("number").to_numpy(float, na_value=np.nan)
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):  # A JAX key, or a tensor on a GPU.
        return type(value).__name__
    if array.dtype.kind in "biuf" and array.size <= 8:
        return _full_text(list(array) if array.ndim else array[()] if array.dtype.kind == "f" else array.item(), depth)
    # Objects' bytes are addresses. A large array may be mapped from disk, and is sampled.
    content = b"" if array.dtype.hasobject else array.flat[:: 1 + array.size // 2**20].tobytes()
    return f"array{list(array.shape)}#{_digest(content)}"


def _digest(data: bytes) -> str:
    return f"{zlib.crc32(data):08x}"

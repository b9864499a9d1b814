"""The types of config values, and checking values against a dataclass's annotations."""

import contextlib
import dataclasses
import functools
import math
import operator
import reprlib
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from canter.config.hints import key_hint
from canter.config.schedule import Schedule
from canter.errors import InvalidHyperparameter, unknown_name

_LARGEST_INT32 = 2**31 - 1
_brief = reprlib.Repr()
_brief.maxlevel = 2

Count = Annotated[int, Meta(ge=1, le=_LARGEST_INT32, description=f"a whole number from 1 to {_LARGEST_INT32:,}")]
CountOrZero = Annotated[int, Meta(ge=0, le=_LARGEST_INT32, description=f"a whole number from 0 to {_LARGEST_INT32:,}")]
LargeCount = Annotated[int, Meta(ge=1, description="a whole number of at least 1")]
Seed = Annotated[int, Meta(ge=0, description="a whole number of at least 0")]
Percent = Annotated[int, Meta(ge=0, le=99, description="a whole number from 0 to 99")]
Fraction = Annotated[float, Meta(ge=0, le=1, description="a number from 0 to 1")]
PositiveFraction = Annotated[float, Meta(gt=0, le=1, description="a number above 0 and at most 1")]
NonNegative = Annotated[float, Meta(ge=0, description="a number of at least 0")]
Positive = Annotated[float, Meta(gt=0, description="a number above 0")]
Sizes = Annotated[tuple[Count, ...], Meta(max_length=64, description="a list of layer sizes, such as [64, 64]")]


@dataclasses.dataclass(frozen=True)
class Own:
    """In `Annotated`, lets a key also take the user's code: a function, a class, or an instance of `kind`."""

    description: str
    kind: Any = ()

    def accepts(self, value: Any) -> bool:
        return callable(value) or isinstance(value, self.kind)


def own_keys(plain: Mapping[str, Any]) -> list[str]:
    """The keys of a stored config that held the user's code, of which only the name is stored."""
    return [key for key, value in plain.items() if isinstance(value, Mapping) and value.keys() == {"own"}]


def holds_own_code(config: Any, key: str) -> bool:
    """Whether a field holds a function, where its annotation is `Callable` or `Any`; or whatever its `Own` accepts."""
    kind, value = field_kinds(config.__class__)[key], getattr(config, key)
    if callable(value) and any(option is Any or _is_function(option) for option in _options(kind)):
        return True
    return any(isinstance(mark, Own) and mark.accepts(value) for mark in getattr(kind, "__metadata__", ()))


def own_name(code: Any) -> str:
    """What a stored config holds in place of the user's code."""
    if isinstance(code, functools.partial):
        return f"partial({own_name(code.func)})"
    name = getattr(code, "__name__", type(code).__name__)
    # A lambda that is a class's default is told from others by that class.
    return code.__qualname__.rpartition("<locals>.")[2] if name == "<lambda>" else name


def parse(name: str, value: Any, kind: Any) -> Any:
    """`value` as the annotation `kind`. A whole number may be written as a float, such as 1e6."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if plain := [option for option in _options(kind) if not _is_function(option)]:
        with contextlib.suppress(msgspec.ValidationError, OverflowError):
            parsed = msgspec.convert(value, functools.reduce(operator.or_, plain), strict=False)
            if not isinstance(parsed, float) or math.isfinite(parsed):
                return parsed
    raise InvalidHyperparameter(f"{name} must be {describe(kind)}, got {_brief.repr(value)}.")


def describe(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Annotated and isinstance(arguments[1], Own):
        return f"{describe(arguments[0])}, or {arguments[1].description}"
    if origin is Annotated:
        return getattr(arguments[1], "description", None) or describe(arguments[0])
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if len(options := _options(kind)) > 1:
        return ", or ".join(map(describe, options))
    plain = {bool: "true or false", int: "a whole number", float: "a finite number", type(None): "null", str: "text"}
    return "a function" if _is_function(kind) else plain.get(kind, f"of type {kind}")


@functools.cache
def field_kinds(cls: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(cls, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


def check_keys(config: Any, known: Collection[str], owner: str) -> None:
    if not isinstance(config, Mapping):
        raise InvalidHyperparameter(f"config must map keys to values, got {_brief.repr(config)}.")
    for key in config:
        if key not in known:
            raise unknown_name(f"{owner} key", key, known, key_hint(key, known))


def parse_fields(config: Any) -> None:
    """Check each field of a frozen dataclass, and store it in its declared form."""
    for name, kind in field_kinds(config.__class__).items():
        value = getattr(config, name)
        real = next((option for option in _options(kind) if _bare(option) is float), None)
        if real is not None and isinstance(value, Schedule | Mapping):
            value = _parse_schedule(name, value, real)
        elif not holds_own_code(config, name):
            value = parse(name, value, kind)
        object.__setattr__(config, name, value)


def as_plain(config: Any) -> dict[str, Any]:
    """A config dataclass as JSON's types."""
    values = {name: getattr(config, name) for name in field_kinds(config.__class__)}
    for name, value in values.items():
        if holds_own_code(config, name):
            values[name] = {"own": own_name(value)}
    return msgspec.json.decode(msgspec.json.encode(values))


def _parse_schedule(name: str, value: Schedule | Mapping[str, Any], kind: Any) -> Schedule:
    given = dataclasses.asdict(value) if isinstance(value, Schedule) else value
    check_keys(given, field_kinds(Schedule), f"{name} schedule")
    if not {"start", "end"} <= given.keys():
        raise InvalidHyperparameter(f"A schedule for {name} needs both start and end, got {_brief.repr(value)}.")
    kinds = {**field_kinds(Schedule), "start": kind, "end": kind, "fraction": PositiveFraction}
    return Schedule(**{key: parse(f"{name}.{key}", part, kinds[key]) for key, part in given.items()})


def _options(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, type(int | str)) else (kind,)


def _is_function(kind: Any) -> bool:
    return (typing.get_origin(_bare(kind)) or _bare(kind)) is Callable


def _bare(kind: Any) -> Any:
    return typing.get_args(kind)[0] if typing.get_origin(kind) is Annotated else kind

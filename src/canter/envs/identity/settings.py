"""The settings of an env or a wrapper: what it was built with, and what has been changed on it since."""

import argparse
import enum
import inspect
from typing import Any

from canter.envs.identity.layout import PLAIN, Layout, layout_of
from canter.envs.identity.makers import DRAWN, UNKNOWN, arguments_from, assigned_by, by_parameter
from canter.envs.identity.reach import methods_of
from canter.envs.identity.text import closed_over, fields_of, value_text

_READS_ALL = {"asdict", "astuple", "_asdict", "vars", "getattr", "__dict__", "items", "values", "update"}


def settings_of(made: Any, maker: Any = None, recorded: dict[str, Any] | None = None) -> dict[str, Any]:
    """The settings that differ from the class's defaults. `recorded` has all arguments, if a library kept them."""
    cls: type = type(made)
    own, layout = getattr(made, "__dict__", {}), layout_of(cls)
    if recorded is None and "_ezpickle_args" in own:
        recorded = by_parameter(cls, own["_ezpickle_args"], own["_ezpickle_kwargs"])
    given = arguments_from(maker, cls) if recorded is None else recorded
    found = _arguments(own, layout, given, is_recorded=recorded is not None)

    defaults = {name: getattr(cls, name) for name in own if hasattr(cls, name)} | layout.constants
    for name in (defaults.keys() | assigned_by(maker)) & (own.keys() - layout.state):
        if isinstance(own[name], PLAIN) or (inspect.isfunction(defaults.get(name)) and callable(own[name])):
            found.setdefault(name, own[name])
    for method in methods_of(cls):
        found |= closed_over(method)

    defaults |= layout.defaults
    return {
        name: _opened(value, cls, layout)
        for name, value in found.items()
        if name not in layout.bounds and value_text(value) != value_text(defaults.get(name, UNKNOWN))
    }


def _arguments(own: dict[str, Any], layout: Layout, given: dict[str, Any] | None, is_recorded: bool) -> dict[str, Any]:
    """The constructor's arguments. An attribute overrides what was `given`, since it may have been set later."""
    found = dict(given or {})
    for name, attribute in layout.holders.items():
        if attribute not in own or found.get(name) is DRAWN:
            continue
        if attribute in layout.edited and not isinstance(own[attribute], (*PLAIN, tuple)):
            found.pop(name, None)
        elif not is_recorded or (name in layout.parameters and isinstance(own[attribute], int | float)):
            found[name] = own[attribute]
    for name, attributes in layout.derived.items():
        if given is None or given.get(name) is UNKNOWN:
            found |= {attribute: own[attribute] for attribute in attributes if isinstance(own.get(attribute), PLAIN)}
    return {name: value for name, value in found.items() if value is not UNKNOWN and value is not DRAWN}


def _opened(value: Any, owner: type, layout: Layout) -> Any:
    """The parts of a setting that affect the env, if the setting is an object or a dict of options."""
    options = vars(value) if isinstance(value, argparse.Namespace) else fields_of(value) or value
    if isinstance(options, dict):
        # Where the env picks some out by name, the rest are the script's other options.
        read = {name: option for name, option in options.items() if name in layout.names}
        is_whole = not read or not layout.names.isdisjoint(_READS_ALL) or not all(map(_is_name, options))
        return options if is_whole and not isinstance(value, argparse.Namespace) else read
    kind: type = type(value)
    if kind.__module__ == owner.__module__ and hasattr(value, "__dict__") and not isinstance(value, enum.Enum):
        arguments = _arguments(vars(value), layout_of(kind), None, is_recorded=False)
        return {"type": kind} | {name: x for name, x in arguments.items() if name not in layout.state | layout.edited}
    return value


def _is_name(key: Any) -> bool:
    return isinstance(key, str) and key.isidentifier()

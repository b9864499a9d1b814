"""Finds the attributes in which a class keeps its constructor's arguments.

Python keeps no record of a constructor's arguments, and an env's attributes also hold its episode and whatever it drew
at random. So the class's code is read, to find the attributes that hold an argument or a constant and that no method
changes.
"""

import functools
import inspect
import re
import types
from dataclasses import dataclass, field
from typing import Any

from canter.envs.identity.bytecode import UNSTABLE, Assignment, assignments_in
from canter.envs.identity.reach import is_own, methods_of, words_reached

PLAIN = (int, float, str)
_SPACES = {"observation_space", "action_space", "observation_spaces", "action_spaces"}
_CONVERSIONS = {"int", "float", "str", "bool", "abs", "min", "max", "list", "tuple", "dict", "get", "pop", "copy"}
_CONVERSIONS |= {"np", "jnp", "array", "asarray", "float32", "float64"}


@dataclass
class Layout:
    """What a class's code shows about its constructor's parameters and its attributes."""

    parameters: set[str]  # Those of the class itself, and not of a base.
    defaults: dict[str, Any] = field(default_factory=dict)  # By parameter.
    holders: dict[str, str] = field(default_factory=dict)  # The attribute that holds a parameter.
    derived: dict[str, set[str]] = field(default_factory=dict)  # For one with no holder: those computed from it.
    bounds: set[str] = field(default_factory=set)  # Parameters that reach only the spaces, which are compared apart.
    constants: dict[str, Any] = field(default_factory=dict)  # Attributes that the constructor sets to a constant.
    state: set[str] = field(default_factory=set)  # Attributes that a method assigns, or that are drawn at random.
    edited: set[str] = field(default_factory=set)  # Attributes that a method may edit in place.
    names: set[str] = field(default_factory=set)  # Every name and text in the code that the class reaches.


@functools.lru_cache(256)
def layout_of(cls: type) -> Layout:
    init = cls.__init__  # type: ignore[misc]
    own = inspect.signature(init).parameters if inspect.isfunction(init) else {}
    layout = Layout(set(own), names=words_reached([cls]))
    for method in methods_of(cls):
        stores, edited = assignments_in(method.__code__)
        if method.__name__ == "__init__":
            _add_attributes(layout, method, stores)
            _add_parameters(layout, cls, method, stores)
        else:
            layout.state.update(store.target for store in stores if store.is_attribute)
            layout.edited.update(edited)
    # Unless the class passes its arguments on, a base's parameter is filled in by the class and not by the user.
    passes_on = any(p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in own.values())
    layout.holders = {n: a for n, a in layout.holders.items() if a not in layout.state and (passes_on or n in own)}
    layout.derived = {n: a - layout.state for n, a in layout.derived.items() if passes_on or n in own}
    return layout


def _add_attributes(layout: Layout, init: types.FunctionType, stores: list[Assignment]) -> None:
    given = {name for name in inspect.signature(init).parameters if not re.search("seed|rng", name)}
    drawn: set[str] = set()
    for store in stores:
        if store.target and (store.names & drawn or any(map(UNSTABLE.search, store.names - given))):
            drawn.add(store.target)
        match store:
            case Assignment(target, True, [(constant,), _]) if isinstance(constant, PLAIN):
                layout.constants[target] = constant
            case Assignment(target, True, _):
                layout.constants.pop(target, None)
    layout.state.update(drawn & {store.target for store in stores if store.is_attribute})


def _add_parameters(layout: Layout, cls: type, init: types.FunctionType, stores: list[Assignment]) -> None:
    signature = inspect.signature(init).parameters
    self, *parameters = signature.values()
    computed = {store.target for store in stores if not store.names <= {*signature, *_CONVERSIONS}}
    attributes = [store for store in stores if store.is_attribute and store.target not in _SPACES]
    for parameter in parameters:
        name = parameter.name
        layout.defaults[name] = {} if parameter.kind == parameter.VAR_KEYWORD else parameter.default
        holders = [store.target for store in attributes if store.target.lstrip("_") == name]
        holders += [store.target for store in attributes if store.loaded == [name, self.name]]
        readers = {store.target for store in stores if name in store.names}
        if parameter.default is None and (filled := {name, *holders[:1]} & computed):
            read = {word for store in stores if store.target in filled for word in store.names}
            if not (holders and _is_repeatable(read - {*signature, *_CONVERSIONS}, cls, init)):
                continue
        if holders or init.__code__.co_filename == "<string>":  # A frozen dataclass sets its fields through a call.
            layout.holders[name] = [*holders, name][0]
        elif readers and readers <= _SPACES:
            layout.bounds.add(name)
        else:
            layout.derived[name] = readers - computed


def _is_repeatable(names: set[str], cls: type, init: types.FunctionType) -> bool:
    """Whether a default that the user's class computes from these names is known to involve no randomness."""
    named = [init.__globals__.get(name, getattr(cls, name, None)) for name in names]
    is_known = all(isinstance(x, (*PLAIN, tuple, list, dict, type, types.FunctionType)) for x in named)
    return is_own(init) and is_known and not any(map(UNSTABLE.search, names | words_reached(named)))

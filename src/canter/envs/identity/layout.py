"""Where a class keeps what it was built with.

Python keeps no record of a constructor's arguments, and an env's attributes also hold its episode and whatever it drew
at random. So the class's code is read, to find the attributes that hold an argument or a constant and that no method
changes.
"""

import functools
import inspect
import re
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from canter.envs.identity.bytecode import UNSTABLE, Assignment, assignments_in

PLAIN = (int, float, str)
_SPACES = {"observation_space", "action_space", "observation_spaces", "action_spaces"}
_CONVERSIONS = {"int", "float", "str", "bool", "abs", "min", "max", "list", "tuple", "dict", "get", "pop", "copy"}
_CONVERSIONS |= {"np", "jnp", "array", "asarray", "float32", "float64"}


@dataclass
class Layout:
    parameters: set[str]  # Those of the class itself, and not of a base.
    defaults: dict[str, Any] = field(default_factory=dict)  # By parameter.
    holders: dict[str, str] = field(default_factory=dict)  # The attribute that holds a parameter.
    derived: dict[str, set[str]] = field(default_factory=dict)  # For one with no holder: those computed from it.
    bounds: set[str] = field(default_factory=set)  # Parameters that reach only the spaces, which are compared apart.
    constants: dict[str, Any] = field(default_factory=dict)  # Attributes that the constructor sets to a constant.
    state: set[str] = field(default_factory=set)  # Attributes that a method assigns, or that are drawn at random.
    edited: set[str] = field(default_factory=set)  # Attributes that a method may edit in place.
    names: set[str] = field(default_factory=set)  # Every name in the class's code.


def methods_of(cls: type) -> Iterator[types.FunctionType]:
    for base in reversed(cls.__mro__):
        for member in vars(base).values():
            function = member.fset if isinstance(member, property) else member
            if inspect.isfunction(function) and inspect.isfunction(inner := inspect.unwrap(function)):
                yield inner


@functools.lru_cache(256)
def layout_of(cls: type) -> Layout:
    init = cls.__init__  # type: ignore[misc]
    own = inspect.signature(init).parameters if inspect.isfunction(init) else {}
    layout = Layout(set(own))
    for method in methods_of(cls):
        stores, edited = assignments_in(method.__code__)
        layout.names.update(method.__code__.co_names)
        if method.__name__ == "__init__":
            _add_attributes(layout, method, stores)
            _add_parameters(layout, method, stores)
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


def _add_parameters(layout: Layout, init: types.FunctionType, stores: list[Assignment]) -> None:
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
        if parameter.default is None and {name, *holders[:1]} & computed:
            continue  # What is filled in for None may be drawn by another function.
        if holders or init.__code__.co_filename == "<string>":  # A frozen dataclass sets its fields through a call.
            layout.holders[name] = [*holders, name][0]
        elif readers and readers <= _SPACES:
            layout.bounds.add(name)
        else:
            layout.derived[name] = readers - computed

"""Which names are public. The API reference documents them, and tests/test_public_api.py pins them."""

import functools
import importlib
import inspect
from collections.abc import Iterator
from typing import Any

from canter.algorithms import Algorithm

MODULES = (
    "canter",
    *(f"canter.{name}" for name in ("algorithms", "envs", "llm", "networks", "ptx_kernels", "trainer")),
)
# What users are handed, or are told to import from a module that is otherwise internal.
OTHERS = {
    "envs.vec_env": ["VecStep"],
    "primitives.buffers.rollout": ["RolloutBatch"],
    "primitives.buffers.transitions": ["PrioritizedBatch", "ReplayBatch"],
    "primitives.estimators": ["Gae", "Retrace", "VTrace"],
    "primitives.exploration": ["ornstein_uhlenbeck_step"],
    "primitives.language_losses": ["DpoLoss", "GrpoLoss"],
    "primitives.losses": ["PpoLoss", "TdLoss"],
    "primitives.moments": ["Moments", "no_moments", "standardize", "update_moments"],
    "steps": ["Seen", "Spec", "Steps"],
    "sweeps": ["SweepMember"],
    "inference.evaluation": ["Evaluation"],
    "inference.policy": ["Policy"],
}
PROPERTIES = (property, functools.cached_property)


def exported() -> Iterator[tuple[str, Any]]:
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield f"{module.__name__}.{name}", getattr(module, name)


def others() -> Iterator[tuple[str, Any]]:
    for module, names in OTHERS.items():
        yield from ((f"canter.{module}.{x}", getattr(importlib.import_module(f"canter.{module}"), x)) for x in names)


def is_algorithm(value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, Algorithm)


def is_built_in_algorithm(value: Any) -> bool:
    return is_algorithm(value) and not inspect.isabstract(value)


def members(cls: type) -> dict[str, Any]:
    """Canter's own methods and properties. A built-in algorithm is only its config: the rest is `Algorithm`'s."""
    if is_built_in_algorithm(cls):
        return {}
    bases = [base for base in reversed(cls.__mro__) if base.__module__.startswith("canter")]
    names = {name for base in bases for name in vars(base) if name == "__call__" or not name.startswith("_")}
    found = {name: inspect.getattr_static(cls, name) for name in sorted(names)}
    found = {name: getattr(member, "__func__", member) for name, member in found.items()}
    return {
        name: member for name, member in found.items() if inspect.isfunction(member) or isinstance(member, PROPERTIES)
    }


def everything() -> Iterator[tuple[str, Any]]:
    """Every public name and its value. Members are listed under the first name of their class."""
    listed = set()
    for name, value in (*exported(), *others()):
        yield name, value
        if inspect.isclass(value) and value not in listed:
            listed.add(value)
            yield from ((f"{name}.{key}", member) for key, member in members(value).items())


def parameters_of(value: Any) -> list[inspect.Parameter]:
    """What a caller passes to a function, a method or a class. An exception or a protocol has no parameters."""
    if not callable(value) or getattr(value, "_is_protocol", False):
        return []
    if inspect.isclass(value) and issubclass(value, Exception):
        return []
    whole = inspect.signature(
        value.__init__ if inspect.isclass(value) and inspect.isfunction(value.__init__) else value
    )
    return [x for x in whole.parameters.values() if x.name not in ("self", "cls")]

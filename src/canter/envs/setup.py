"""A run's env settings (arguments, wrappers, reset options, info keys, evaluation env), and how they are stored."""

import ast
import contextlib
import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from canter.envs.by_name import trusted_id
from canter.envs.identity.text import holds_a_secret, value_text
from canter.envs.wrapping import is_gymnasiums, wrapper_label, wrapper_name
from canter.errors import CheckpointError, EnvError, InvalidHyperparameter

FLAGS = {
    "env_kwargs": "env-arg",
    "wrappers": "wrapper",
    "reset_options": "train-reset-option",
    "info_keys": "info-key",
    "eval_env": "eval-env",
    "eval_env_kwargs": "eval-env-arg",
    "eval_options": "reset-option",
}
_MAPPINGS = ("env_kwargs", "reset_options", "eval_env_kwargs", "eval_options")
_LITERAL, _ABSENT = "python", "not_stored"
_MOST_CHARS = 4000


@dataclass(frozen=True)
class NotStored:
    """A placeholder for code, a large object or a secret, which is never stored. `label` says what it was."""

    label: str


@dataclass(frozen=True, kw_only=True)
class EnvSetup:
    """The Trainer's keyword arguments that configure its envs. None is treated as empty."""

    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[Any] = ()
    reset_options: Mapping[str, Any] = field(default_factory=dict)
    info_keys: Sequence[str] = ()
    eval_env: Any = None
    eval_env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    eval_options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in _MAPPINGS:
            given = {} if getattr(self, name) is None else getattr(self, name)
            if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
                raise InvalidHyperparameter(f"{name} must map names to values, got {given!r}.")
            object.__setattr__(self, name, dict(given))
        wrappers, keys = (_listed(getattr(self, name)) for name in ("wrappers", "info_keys"))
        if not all(isinstance(x, str | NotStored) or (callable(x) and not hasattr(x, "env")) for x in wrappers):
            raise InvalidHyperparameter(
                f"wrappers must list functions from an env to an env, or names; got {wrappers}."
            )
        if not all(isinstance(key, str) and key for key in keys):
            raise InvalidHyperparameter(f"info_keys must list keys of the env's info, got {keys}.")
        object.__setattr__(self, "wrappers", tuple(wrappers))
        object.__setattr__(self, "info_keys", tuple(dict.fromkeys(keys)))

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        """Pick these settings out of all the arguments of a call."""
        return cls(**{name: arguments[name] for name in FLAGS})

    def arguments(self) -> dict[str, Any]:
        """The settings that are not empty, as keyword arguments."""
        given = {x.name: getattr(self, x.name) for x in dataclasses.fields(self)}
        return {name: x for name, x in given.items() if (x is not None if name == "eval_env" else x)}

    def updated(self, given: "EnvSetup") -> Self:
        """A copy overridden by `given`. Arguments and options are replaced key by key, and wrappers one by one."""
        changes: Any = {k: {**getattr(self, k), **x} if k in _MAPPINGS else x for k, x in given.arguments().items()}
        return dataclasses.replace(self, **changes | {"wrappers": _merged(self.wrappers, given.wrappers)})

    @property
    def evaluates_elsewhere(self) -> bool:
        return self.eval_env is not None or bool(self.eval_env_kwargs or self.eval_options)

    def stored(self) -> dict[str, Any]:
        """The settings as JSON. Each value loads again with its own type, or else as `NotStored`."""
        stored = self.arguments()
        for name in stored.keys() & _MAPPINGS:
            stored[name] = {key: _stored_value(key, value) for key, value in stored[name].items()}
        if self.wrappers:
            stored["wrappers"] = [x if is_gymnasiums(x) else _absent(x, wrapper_label) for x in self.wrappers]
        if self.info_keys:
            stored["info_keys"] = list(self.info_keys)
        if self.eval_env is not None and not (isinstance(self.eval_env, str) and trusted_id(self.eval_env)):
            stored["eval_env"] = _absent(self.eval_env)
        return stored

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Load the result of `stored`. Anything in the file that names code becomes `NotStored`."""
        try:
            found = dict(stored)
            for name in found.keys() & _MAPPINGS:
                found[name] = {key: _read_value(value) for key, value in found[name].items()}
            found["wrappers"] = [x if is_gymnasiums(x) else _not_stored(x) for x in found.get("wrappers", ())]
            if (env := found.get("eval_env")) is not None and not (isinstance(env, str) and trusted_id(env)):
                found["eval_env"] = _not_stored(env)
            return cls(**found)
        except (AttributeError, TypeError, ValueError, SyntaxError, RecursionError, MemoryError) as error:
            raise CheckpointError(f"The stored settings of the run's env cannot be read: {error}") from error

    def missing(self) -> dict[str, list[str]]:
        """By keyword, the labels or keys of what was not stored."""
        found = {name: [k for k, x in getattr(self, name).items() if isinstance(x, NotStored)] for name in _MAPPINGS}
        found["wrappers"] = [x.label for x in self.wrappers if isinstance(x, NotStored)]
        found["eval_env"] = [self.eval_env.label] if isinstance(self.eval_env, NotStored) else []
        return {name: labels for name, labels in found.items() if labels}

    def require(self, *names: str) -> None:
        """Raise `EnvError` if one of these settings has a value that was not stored and was not passed again."""
        for name, labels in self.missing().items():
            if name in names:
                raise EnvError(
                    f"This run's {name} had {', '.join(labels)}, which a checkpoint does not hold. "
                    f"Pass that again: {name}= in Python, or --{FLAGS[name]} on the command line."
                )


def _merged(had: Sequence[Any], given: Sequence[Any]) -> list[Any]:
    """Merge wrappers: each given one replaces its namesake, or else one that was not stored, or else goes outermost."""
    merged, left = list(had), list(given)
    for by_name in (True, False):
        for place, old in enumerate(had):
            name = wrapper_name(old.label if isinstance(old, NotStored) else old)
            fitting = [x for x in left if (wrapper_name(x) == name if by_name else not is_gymnasiums(x))]
            if fitting and merged[place] is old and (by_name or isinstance(old, NotStored)):
                merged[place] = left.pop(left.index(fitting[0]))
    return merged + left


def _listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _absent(value: Any, label: Callable[[Any], str] = value_text) -> dict[str, str]:
    return {_ABSENT: value.label if isinstance(value, NotStored) else label(value).strip("'")}


def _not_stored(stored: Any) -> NotStored:
    return NotStored(str(stored.get(_ABSENT, stored) if isinstance(stored, dict) else stored))


def _stored_value(key: str, value: Any) -> Any:
    """JSON would turn a tuple into a list, which no tuple equals, so such a value is kept as a Python literal."""
    value = value.item() if isinstance(value, np.generic) else value
    if holds_a_secret(key, value):
        return {_ABSENT: "a secret"}
    if not _is_literal(value) or len(text := repr(value)) > _MOST_CHARS:
        return _absent(value)
    is_marked = isinstance(value, dict) and value.keys() in ({_ABSENT}, {_LITERAL})
    with contextlib.suppress(TypeError, ValueError):
        if not is_marked and repr(copied := json.loads(json.dumps(value, allow_nan=False))) == text:
            return copied
    return {_LITERAL: text}


def _is_literal(value: Any) -> bool:
    if type(value) is dict:
        return _is_literal(list(value.items()))
    if type(value) in (list, tuple):
        return len(value) <= _MOST_CHARS and all(map(_is_literal, value))
    return value is None or type(value) in (bool, int, float, str)


def _read_value(stored: Any) -> Any:
    if not isinstance(stored, dict) or stored.keys() not in ({_ABSENT}, {_LITERAL}):
        return stored
    if _ABSENT in stored:
        return _not_stored(stored)
    return ast.literal_eval(_Floats().visit(ast.parse(stored[_LITERAL], mode="eval")))


class _Floats(ast.NodeTransformer):
    """Turns `inf` and `nan`, which `repr` writes as names, into constants."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(float(node.id))

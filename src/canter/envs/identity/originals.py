"""The original registrations of Gymnasium's, ALE's and Canter's ids, even if an id has been registered again."""

import ast
import contextlib
import functools
import inspect
from typing import Any, NamedTuple

import gymnasium

from canter.envs.atari import PREPROCESSING, is_atari, rules_of
from canter.envs.identity.text import value_text


class Original(NamedTuple):
    """The entry point, arguments, time limit and wrappers of an id's standard env."""

    entry_point: Any
    kwargs: dict[str, Any]
    max_episode_steps: int | None
    wrappers: tuple[str, ...] = ()


def original_of(env_id: str) -> Original | None:
    if env_id == "canter/CartPoleNoVelocity-v1":  # Its module imports JAX, which a worker can do without.
        return Original("canter.envs.no_velocity:make_without_velocity", {}, 500)
    if is_atari(env_id):
        return Original("ale_py.env:AtariEnv", rules_of(env_id), None, PREPROCESSING)
    spec = gymnasium.registry.get(env_id)
    entry_point: Any = spec and spec.entry_point
    creator = getattr(entry_point, "func", entry_point)
    if spec and getattr(creator, "__module__", str(creator)).startswith("shimmy"):
        return Original(spec.entry_point, spec.kwargs, spec.max_episode_steps)
    return _gymnasiums().get(env_id)


def patches_of(cls: type) -> dict[str, Any]:
    """The methods and constants of one of Gymnasium's env classes that are no longer those of its source."""
    file, constants = inspect.getfile(cls), _constants(cls)
    return {
        name: value
        for name, value in vars(cls).items()
        if (name in constants and value_text(value) != value_text(constants[name]))
        or (name in ("step", "reset") and getattr(getattr(value, "__code__", None), "co_filename", None) != file)
    }


@functools.cache
def _constants(cls: type) -> dict[str, Any]:
    found = {}
    for node in ast.parse(inspect.getsource(cls)).body[0].body:  # type: ignore[attr-defined]
        if isinstance(node, ast.Assign) and not isinstance(node.value, ast.Dict):
            with contextlib.suppress(ValueError):
                found[ast.unparse(node.targets[0])] = ast.literal_eval(node.value)
    return found


@functools.cache
def _gymnasiums() -> dict[str, Original]:
    """Gymnasium's registrations, read from its source, since anyone may have edited the registry."""
    found = {}
    for node in ast.walk(ast.parse(inspect.getsource(gymnasium.envs))):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "register":
            with contextlib.suppress(ValueError):  # A retired id, whose entry point raises an error.
                given = {keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords}
                found[given["id"]] = Original(
                    given["entry_point"], given.get("kwargs", {}), given.get("max_episode_steps")
                )
    return found

"""Applies a run's wrappers, which are functions or names such as `TimeLimit(50)` and `file.py:Noise(std=0.1)`."""

import ast
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium

from canter.config.paths import user_path
from canter.envs.by_name import look_up
from canter.envs.identity.text import settings_text, value_text
from canter.envs.vec_env import describe_error
from canter.errors import EnvError, RlError, unknown_name

_CALL = re.compile(r"(?:(?P<file>.+?\.py):)?(?:gymnasium\.wrappers\.)?(?P<name>\w+)(?P<arguments>\(.*\))?", re.DOTALL)
_GYMNASIUMS = [name for name in gymnasium.wrappers.__all__ if name[0].isupper()]
_WITH_EFFECTS = ("RecordVideo", "HumanRendering")


def is_gymnasiums(wrapper: Any) -> bool:
    """Whether this names a Gymnasium wrapper without side effects. No other is ever loaded from a file."""
    found = _CALL.fullmatch(wrapper.strip()) if isinstance(wrapper, str) else None
    return bool(found and not found["file"] and found["name"] in _GYMNASIUMS and found["name"] not in _WITH_EFFECTS)


def wrapped(env: Any, wrappers: Sequence[Any]) -> Any:
    """`env` inside `wrappers`, of which the first is innermost."""
    for wrapper in wrappers:
        name = wrapper_name(wrapper)
        try:
            env = (_named(wrapper) if isinstance(wrapper, str) else wrapper)(env)
        except RlError:
            raise
        except Exception as error:
            raise EnvError(f"The wrapper {name} failed: {describe_error(error)}") from error
        if env is None:
            raise EnvError(f"The wrapper {name} returned None, but must return the env.")
    return env


def wrapper_name(wrapper: Any) -> str:
    if isinstance(wrapper, str):
        return found["name"] if (found := _CALL.fullmatch(wrapper.strip())) else "?"
    return getattr(wrapper := getattr(wrapper, "func", wrapper), "__name__", type(wrapper).__name__)


def wrapper_label(wrapper: Any) -> str:
    """The wrapper's name and arguments as text, without any secret."""
    if not isinstance(wrapper, str):
        return value_text(wrapper)
    file, name, args, keywords = _parsed(wrapper)
    shown = ", ".join([*("..." if isinstance(x, str) else value_text(x) for x in args), *settings_text(keywords)])
    return f"{Path(file).name}:" * bool(file) + name + f"({shown})" * bool(shown)


def _parsed(text: str) -> tuple[str, str, list[Any], dict[str, Any]]:
    if (found := _CALL.fullmatch(text.strip())) is None:
        raise EnvError(f"A wrapper is named as in TimeLimit(50) or file.py:Noise(std=0.1); got {text!r}.")
    try:
        call: Any = ast.parse(f"f{found['arguments'] or '()'}", mode="eval").body
        if not isinstance(call.func, ast.Name):
            raise ValueError
        args = [ast.literal_eval(node) for node in call.args]
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (AttributeError, SyntaxError, ValueError):
        raise EnvError(f"The arguments of the wrapper {text!r} must be plain values, such as numbers.") from None
    return found["file"] or "", found["name"], args, keywords


def _named(text: str) -> Callable[[Any], Any]:
    file, name, args, keywords = _parsed(text)
    if not file and name not in _GYMNASIUMS:
        raise EnvError(f"{unknown_name('wrapper', name, _GYMNASIUMS)} Name your own as file.py:Name.")
    wrapper = look_up(user_path(file), name) if file else getattr(gymnasium.wrappers, name)
    return lambda env: wrapper(env, *args, **keywords)

"""Wrappers that a run puts round its envs: functions, or names such as `TimeLimit(50)` and `file.py:Noise(std=0.1)`."""

import ast
import re
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium

from canter.config.paths import user_path
from canter.envs.by_name import look_up
from canter.envs.vec_env import describe_error
from canter.errors import EnvError, RlError, unknown_name

_CALL = re.compile(r"(?:(?P<file>.+?\.py):)?(?:gymnasium\.wrappers\.)?(?P<name>\w+)(?P<arguments>\(.*\))?", re.DOTALL)
_GYMNASIUMS = [name for name in gymnasium.wrappers.__all__ if name[0].isupper()]
_WITH_EFFECTS = ("RecordVideo", "HumanRendering")


def is_gymnasiums(wrapper: Any) -> bool:
    """Whether it names one of Gymnasium's that only computes. No other is ever taken from a stored file."""
    found = _CALL.fullmatch(wrapper.strip()) if isinstance(wrapper, str) else None
    return bool(found and not found["file"] and found["name"] in _GYMNASIUMS and found["name"] not in _WITH_EFFECTS)


def wrapped(env: Any, wrappers: Sequence[Any]) -> Any:
    """The first is innermost."""
    for wrapper in wrappers:
        name = wrapper if isinstance(wrapper, str) else getattr(wrapper, "__name__", type(wrapper).__name__)
        try:
            env = (_named(wrapper) if isinstance(wrapper, str) else wrapper)(env)
        except RlError:
            raise
        except Exception as error:
            raise EnvError(f"The wrapper {name} failed: {describe_error(error)}") from error
        if env is None:
            raise EnvError(f"The wrapper {name} returned None, but must return the env.")
    return env


def _named(text: str) -> Callable[[Any], Any]:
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
    if found["file"]:
        wrapper = look_up(user_path(found["file"]), found["name"])
    elif found["name"] in _GYMNASIUMS:
        wrapper = getattr(gymnasium.wrappers, found["name"])
    else:
        raise EnvError(f"{unknown_name('wrapper', found['name'], _GYMNASIUMS)} Name your own as file.py:Name.")
    return lambda env: wrapper(env, *args, **keywords)

"""Making an env with a run's arguments and wrappers."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from canter.envs.by_name import env_named, is_maker, maker_named
from canter.envs.identity.text import argument_text, settings_text
from canter.envs.identity.variant import variant_of
from canter.envs.making import call_maker
from canter.envs.wrappers import layers
from canter.envs.wrapping import wrapped, wrapper_label
from canter.errors import EnvError


class Made(NamedTuple):
    """An env before its wrappers and after them."""

    bare: Any
    env: Any

    @property
    def doubled(self) -> list[str]:
        """The wrappers that the run added although the env already had them, except for a harmless `TimeLimit`."""
        own, whole = ([type(x).__name__ for x in layers(env)] for env in self)
        return [name for name in own[:-1] if whole.count(name) > own.count(name) and name != "TimeLimit"]


class Recipe:
    """Makes envs from `given`, which is what the user passed as `env`, with arguments and wrappers.

    `make` is None if `given` is an env object, since no more can be made. `inherited` arguments were meant for another
    env, so this env gets only those that it has a parameter for.
    """

    def __init__(
        self, given: Any, kwargs: Mapping[str, Any], wrappers: Sequence[Any], inherited: Mapping[str, Any] | None
    ) -> None:
        self._given, self._env = given, env_named(given) if isinstance(given, str) else given
        self._own_maker = maker_named(given) if isinstance(given, str) else given
        if kwargs and not is_maker(self._env):
            raise EnvError(
                f"Arguments for the env were given ({', '.join(kwargs)}), but it is an object that has been made "
                "already. Pass its id, its class, or a function that makes it."
            )
        self.kwargs = {key: value for key, value in (inherited or {}).items() if self._takes(key)} | dict(kwargs)
        self._wrappers = wrappers
        self.make: Callable[[], Any] | None = None
        if is_maker(self._env):
            self.make = (
                functools.partial(_make, self._env, self.kwargs, wrappers) if self.kwargs or wrappers else self._env
            )

    def first(self) -> Made:
        bare = call_maker(functools.partial(_make, self._env, self.kwargs, ())) if self.make else self._env
        return Made(bare, wrapped(bare, self._wrappers))

    def variant(self, made: Made) -> str:
        """How the env differs from the standard one, including arguments and wrappers that leave no trace on it."""
        maker = self._given
        if self.kwargs and self._own_maker is not None:
            maker = functools.partial(self._own_maker, **self.kwargs)
        shows_wrappers = isinstance(made.env, gymnasium.Wrapper) and made.env is not made.bare
        found = f", {variant_of(maker, made.env if shows_wrappers else made.bare)}, "
        for name, value in sorted(self.kwargs.items(), reverse=True):
            text, read = argument_text(name, value), "".join(settings_text({name: value}))
            if text and read and f", {read}, " in found:
                found = found.replace(f", {read}, ", f", {text}, ")
            elif text and not self._is_default(name, value) and (self._own_maker is not None or text != read):
                found = f", {text}{found}"
        wrappers = [] if shows_wrappers else map(wrapper_label, self._wrappers)
        return ", ".join(filter(None, [found.strip(", "), *wrappers]))

    def _is_default(self, name: str, value: Any) -> bool:
        parameter = self._parameters().get(name)
        return parameter is not None and argument_text(name, parameter.default) == argument_text(name, value)

    def _takes(self, key: str) -> bool:
        if not is_maker(self._env):
            return False
        parameters = self._parameters()
        is_gymnasiums_own = key == "max_episode_steps" and self._spec() is not None
        return is_gymnasiums_own or key in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values())

    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        maker = self._own_maker or self._env
        if (spec := self._spec()) and spec.entry_point:
            maker = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
        return inspect.signature(maker).parameters

    def _spec(self) -> EnvSpec | None:
        first = next(iter(getattr(self._env, "args", ())), None) if isinstance(self._given, str) else None
        return first if isinstance(first, EnvSpec) else None


def _make(make: Callable[..., Any], kwargs: Mapping[str, Any], wrappers: Sequence[Any]) -> Any:
    """Make and wrap an env. It gets copies of list, dict and set arguments, since it may edit them."""
    own = {key: copy.copy(value) if type(value) in (list, dict, set) else value for key, value in kwargs.items()}
    return wrapped(make(**own), wrappers)

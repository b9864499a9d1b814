"""The settings of Playground's and Jumanji's envs."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

from canter.envs.identity.settings import settings_of
from canter.envs.identity.text import value_text

_ARGUMENTS = "_canter_arguments"
_OF_WARP = ("impl", "naconmax", "naccdmax", "njmax")


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """With keys such as `reward_config.scales.torques`."""
    found: dict[str, Any] = {}
    for key, value in settings.items():
        found |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return found


def record_arguments(env: Any, arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Note on an env made from an id which arguments the user changed, since its attributes cannot show that."""
    setattr(env, _ARGUMENTS, _changed(arguments, defaults))


def suite_settings(env: Any, maker: Any) -> dict[str, Any] | None:
    """The env's non-default settings, or None if it has neither recorded arguments nor a Playground config."""
    own = getattr(env, "__dict__", {})
    if _ARGUMENTS in own:
        return own[_ARGUMENTS]
    if not (hasattr(own.get("_config"), "to_dict") and hasattr(type(env), "action_size")):
        return None
    default_config = getattr(sys.modules.get(type(env).__module__), "default_config", None)
    defaults = flattened(default_config().to_dict()) if default_config else {}
    # One class serves several tasks, and may keep no sign of which but the methods that it chose.
    chosen = {name.lstrip("_"): x.__name__.lstrip("_") for name, x in own.items() if inspect.ismethod(x)}
    others = {name: x for name, x in settings_of(env, maker).items() if name not in ("config", "config_overrides")}
    return others | chosen | _changed(flattened(own["_config"].to_dict()), defaults)


def _changed(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    same = [name for name in settings.keys() & defaults if value_text(settings[name]) == value_text(defaults[name])]
    return {name: value for name, value in settings.items() if name not in (*same, *_OF_WARP)}

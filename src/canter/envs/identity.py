"""What tells an env apart from others of the same name."""

from typing import Any

import gymnasium


def variant_of(given: Any, made: Any) -> str:
    """The arguments and wrappers that make `made` differ from the env that its name stands for; "" if none do.

    `given` is what the user passed as `env`, and `made` is the object that came of it.
    """
    spec = getattr(made, "spec", None)
    if isinstance(given, str) or not isinstance(spec, gymnasium.envs.registration.EnvSpec):
        return ""
    registered = getattr(gymnasium.registry.get(spec.id), "kwargs", {})
    changed = [f"{key}={value!r}" for key, value in sorted(spec.kwargs.items()) if registered.get(key) != value]
    return ", ".join([*changed, *(wrapper.name for wrapper in spec.additional_wrappers)])

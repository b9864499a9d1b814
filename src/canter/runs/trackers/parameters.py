"""What a tracker shows as a run's parameters."""

from collections.abc import Mapping
from typing import Any


def parameters_of(facts: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """What was trained on what, and every config key with the value that it trains with."""
    left_out = ("id", "name", "group", "step", "inferred", "env_setup")
    subject = {key: value for key, value in facts.items() if key not in left_out and value is not None}
    return {**subject, **facts.get("env_setup", {}), **config, **facts.get("inferred", {})}

"""An algorithm's config for an env."""

from collections.abc import Collection, Mapping
from typing import Any

from canter.algorithms import Algorithm
from canter.algorithms.pace import pace_keys
from canter.algorithms.registry import configure
from canter.envs.source import EnvSource


def configured_for(algorithm: Any, config: Mapping[str, Any], source: EnvSource | None, preset: bool) -> Algorithm:
    """A preset was tuned for the plain env, so a variant has none."""
    env = source.name if preset and source and not source.variant else ""
    config = {**config, **(source.config if source else {})}
    return configure(algorithm, config, env, source.fixed_n_envs if source else None)


def inferred_keys(algorithm: Algorithm, chosen: Collection[str], source: EnvSource | None) -> list[str]:
    """The keys that followed from the number of envs, and that the user has not `chosen`."""
    follows = "n_envs" in chosen or (source and source.fixed_n_envs)
    return sorted({"n_envs", *pace_keys(algorithm)}.difference(chosen)) if follows else []

"""An algorithm's config for an env."""

from collections.abc import Collection, Mapping
from typing import Any

from canter.algorithms import Algorithm
from canter.algorithms.pace import pace_keys
from canter.algorithms.registry import configure
from canter.config.kinds import Count, parse
from canter.envs.setup import EnvSetup
from canter.envs.source import EnvSource
from canter.errors import InvalidHyperparameter


def source_of(env: Any, seed: int, setup: EnvSetup, algorithm: Any, config: Mapping[str, Any]) -> EnvSource | None:
    """The env of a new run, if it has one."""
    if env is not None:
        n_frames = parse("frame_stack", config.get("frame_stack", getattr(algorithm, "frame_stack", 1)), Count)
        return EnvSource(env, seed, setup=setup, n_frames=n_frames)
    if setup.eval_env is None and (given := setup.arguments()):
        raise InvalidHyperparameter(f"{next(iter(given))} was given, but no env.")
    return None


def configured_for(algorithm: Any, config: Mapping[str, Any], source: EnvSource | None, preset: bool) -> Algorithm:
    """A preset was tuned for the plain env, so a variant has none."""
    env = source.name if preset and source and not source.variant else ""
    config = {**config, **(source.config if source else {})}
    return configure(algorithm, config, env, source.fixed_n_envs if source else None)


def inferred_keys(algorithm: Algorithm, chosen: Collection[str], source: EnvSource | None) -> list[str]:
    """The keys that followed from the number of envs, and that the user has not `chosen`."""
    follows = "n_envs" in chosen or (source and source.fixed_n_envs)
    return sorted({"n_envs", *pace_keys(algorithm)}.difference(chosen)) if follows else []

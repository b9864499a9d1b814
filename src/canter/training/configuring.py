"""An algorithm's config for an env."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from canter.algorithms import Algorithm
from canter.algorithms.base import ROLE_KEYS
from canter.algorithms.pace import pace_keys, simulator_envs, simulator_keys
from canter.algorithms.registry import algorithm_class, configure
from canter.algorithms.zoo.block import Block
from canter.algorithms.zoo.finding import block_for, check_not_half_zoo, is_zoo
from canter.config.kinds import Count, check_keys, field_kinds, parse
from canter.envs.atari import is_atari
from canter.envs.setup import EnvSetup
from canter.envs.source import EnvSource
from canter.errors import InvalidHyperparameter
from canter.training.backend import offers_accelerator
from canter.training.replay.choice import with_hindsight
from canter.training.suite_roles import with_suite_roles

_COLLECTING_KEYS = ("n_envs", "train_freq", "gradient_steps", "buffer_size", "learning_starts")


def given_keys(algorithm: Any, config: Any, env: Any) -> dict[str, Any]:
    """A copy of the user's config, whose keys are all known; or of RL Zoo's block for the env, to be `translated`."""
    cls, config = algorithm_class(algorithm), {} if config is None else config
    if not is_zoo(algorithm, config):
        check_not_half_zoo(cls, config)
        check_keys(config, [*field_kinds(cls), "total_timesteps"], cls.name)
        return dict(config)
    if env is None:
        raise InvalidHyperparameter("This config has a policy, as RL Zoo's blocks do, and those need an env.")
    env_id = env if isinstance(env, str) else getattr(getattr(env, "spec", None), "id", None)
    if env_id and not (module := env_id.rpartition(":")[0]).endswith(".py"):
        env_id = env_id.removeprefix(f"{module}:")
    return block_for(algorithm, config, env_id, is_atari(env_id or ""))


def translated(algorithm: Any, config: Mapping[str, Any], source: EnvSource | None) -> dict[str, Any]:
    """The config in Canter's keys. Only a block of RL Zoo's hyperparameters needs translating."""
    if source and is_zoo(algorithm, config):
        return Block(algorithm_class(algorithm), config, source.spec, source.fixed_n_envs).config()
    return dict(config)


def source_of(env: Any, seed: int, setup: EnvSetup, algorithm: Any, config: Mapping[str, Any]) -> EnvSource | None:
    """The env of a new run, if it has one."""
    if env is not None:
        n_frames = parse("frame_stack", config.get("frame_stack", getattr(algorithm, "frame_stack", 1)), Count)
        return EnvSource(env, seed, setup=setup, n_frames=n_frames)
    if setup.eval_env is None and (given := setup.arguments()):
        raise InvalidHyperparameter(f"{next(iter(given))} was given, but no env.")
    return None


def configured_for(
    algorithm: Any, config: Mapping[str, Any], source: EnvSource | None, preset: bool, device: Any, online: bool = True
) -> Algorithm:
    """The algorithm, with its defaults, the env's preset and the user's config applied.

    A preset was tuned for the plain env, so a variant has none. `online` is how the run starts.
    """
    if source and not online:
        return _configured_offline(algorithm, config, source)
    env = source.name if preset and source and not source.variant else ""
    config = with_suite_roles(algorithm, {**config, **source.config}, source) if source else config
    n_envs = source.fixed_n_envs if source else None
    if source and source.simulator and config.get("n_envs", n_envs) != n_envs:
        raise InvalidHyperparameter(
            f"n_envs is {config['n_envs']}, but the simulator holds {n_envs}. Leave it out, and set its own num_envs."
        )
    if source and source.is_simulator and not isinstance(algorithm, Algorithm):
        config = {**config, **simulator_keys(cls := algorithm_class(algorithm), config)}
        if not (n_envs or "n_envs" in config):
            n_envs = simulator_envs(cls, offers_accelerator(device))
    return with_hindsight(configure(algorithm, config, env, n_envs), source)


def _configured_offline(algorithm: Any, config: Mapping[str, Any], source: EnvSource) -> Algorithm:
    """The env settles only keys that no update on a dataset reads."""
    kinds = field_kinds(algorithm_class(algorithm))
    roles = {key: getattr(algorithm, key, None) for key in ROLE_KEYS if key in source.roles and key in kinds}
    if roles.get("actor_obs", ()) is None and "actor_obs" not in config:
        raise InvalidHyperparameter(
            f"A policy in {source.name} may read only {list(source.roles['actor_obs'])}, and a dataset does not say "
            "so. Set actor_obs to those entries, or to null for every entry."
        )
    config = with_suite_roles(algorithm, {**roles, **config}, source)
    alone, paced = (configure(algorithm, config, "", n_envs) for n_envs in (None, source.fixed_n_envs))
    configured = dataclasses.replace(alone, **{key: getattr(paced, key) for key in _COLLECTING_KEYS if key in kinds})
    return with_hindsight(configured, source) if getattr(alone.data(), "hindsight_goals", 0) else configured


def inferred_keys(algorithm: Algorithm, chosen: Collection[str], source: EnvSource | None) -> list[str]:
    """The keys that followed from the number of envs, and that the user has not `chosen`."""
    follows = "n_envs" in chosen or (source and (source.fixed_n_envs or source.is_simulator))
    return sorted({"n_envs", *pace_keys(algorithm)}.difference(chosen)) if follows else []

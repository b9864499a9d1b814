"""Algorithms by name, their presets, and the config that results from both and the user's keys."""

import dataclasses
import fnmatch
import functools
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any

from canter.algorithms import A2C, AWR, DDPG, DQN, MPO, PPO, PQN, SAC, TD3, TQC, TRPO, VPG, CrossQ, RecurrentPPO
from canter.algorithms.base import Algorithm, Rollouts
from canter.errors import InvalidHyperparameter, unknown_name
from canter.steps import Spec

ALGORITHMS: dict[str, type[Algorithm]] = {
    cls.name: cls for cls in (VPG, A2C, PPO, TRPO, RecurrentPPO, DQN, PQN, DDPG, TD3, SAC, CrossQ, TQC, MPO, AWR)
}
DEFAULT_TIMESTEPS = 100_000


def algorithm_named(name: str) -> type[Algorithm]:
    if name.lower() not in ALGORITHMS:
        raise unknown_name("algorithm", name, ALGORITHMS)
    return ALGORITHMS[name.lower()]


@functools.cache
def presets() -> dict[str, dict[str, dict[str, Any]]]:
    """By algorithm and env id: config keys, and `total_timesteps`."""
    return tomllib.loads(resources.files(__package__).joinpath("presets.toml").read_text(encoding="utf-8"))


def preset_for(algorithm: str, env: str) -> dict[str, Any]:
    """The env's own, or else the first whose name is a pattern that it matches, such as "ALE/*"."""
    known = presets().get(algorithm, {})
    return known.get(env) or next((preset for name, preset in known.items() if fnmatch.fnmatchcase(env, name)), {})


def preset_timesteps(algorithm: str, env: str) -> int:
    return preset_for(algorithm, env).get("total_timesteps", DEFAULT_TIMESTEPS)


def algorithm_class(algorithm: Any) -> type[Algorithm]:
    if isinstance(algorithm, str):
        return algorithm_named(algorithm)
    cls = algorithm if isinstance(algorithm, type) else type(algorithm)
    if not issubclass(cls, Algorithm):
        raise InvalidHyperparameter(f"algorithm must be a name or an Algorithm, got {algorithm!r}.")
    return cls


def configure(algorithm: Any, config: Mapping[str, Any], env: str, fixed_n_envs: int | None) -> Algorithm:
    """`config` over the env's preset; or over an algorithm object's own fields, which no preset touches."""
    cls = algorithm_class(algorithm)
    if isinstance(algorithm, Algorithm):
        configured = dataclasses.replace(algorithm, **config)
        chosen = {*config, *(f.name for f in dataclasses.fields(cls) if getattr(algorithm, f.name) != f.default)}
    else:
        preset = {k: v for k, v in preset_for(cls.name, env).items() if k != "total_timesteps"}
        configured, chosen = cls(**{**preset, **config}), set(config)
    if fixed_n_envs in (None, configured.n_envs):
        return configured
    if "n_envs" in chosen:
        raise InvalidHyperparameter(
            f"n_envs is {configured.n_envs}, but the env object holds {fixed_n_envs}. To have more made, pass an id or "
            "a function that makes one env."
        )
    # Keep the updates for each env step as they were tuned.
    changes: dict[str, Any] = {"n_envs": fixed_n_envs}
    length = "n_steps" if isinstance(configured.data(), Rollouts) else "train_freq"
    if length not in chosen and hasattr(configured, length):
        steps = getattr(configured, length) * configured.n_envs
        changes[length] = max(getattr(configured, "sequence_length", 1), steps // fixed_n_envs)
        if hasattr(configured, "gradient_steps") and "gradient_steps" not in chosen:
            changes["gradient_steps"] = max(
                1, round(configured.gradient_steps * changes[length] * fixed_n_envs / steps)
            )
    return dataclasses.replace(configured, **changes)


def check_fit(algorithm: Algorithm, spec: Spec) -> None:
    if reason := _misfit(type(algorithm), spec):
        able = ", ".join(name for name, cls in ALGORITHMS.items() if not _misfit(cls, spec))
        raise InvalidHyperparameter(
            f"{algorithm.name} needs {reason}, but the env's action space is {spec.action_space}. These can: {able}."
        )


def _misfit(cls: type[Algorithm], spec: Spec) -> str | None:
    if spec.action_kind not in cls.action_kinds:
        return f"{' or '.join(cls.action_kinds)} actions"
    return "actions with finite bounds" if cls.needs_bounded_actions and not spec.has_bounded_actions else None

"""Algorithms by name, their presets, and the config that results from both and the user's keys."""

import dataclasses
import fnmatch
import functools
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any

from canter import algorithms
from canter.algorithms.base import Algorithm
from canter.errors import InvalidHyperparameter, unknown_name
from canter.runs.status import LANGUAGE_ALGORITHMS
from canter.steps import Spec

_IN_ORDER = (
    "VPG A2C PPO TRPO RecurrentPPO DQN PQN DDPG TD3 SAC CrossQ TQC MPO AWR IMPALA Dreamer MAPPO QMIX "
    "BC TD3BC IQL CQL CalQL DT RWDTP RCDTP Diffusion"
)
ALGORITHMS: dict[str, type[Algorithm]] = {
    cls.name: cls for cls in (getattr(algorithms, name) for name in _IN_ORDER.split())
}
DEFAULT_TIMESTEPS = 100_000


def algorithm_named(name: str) -> type[Algorithm]:
    if name.lower() in LANGUAGE_ALGORITHMS:
        raise InvalidHyperparameter(
            f"{name} trains language models: use `canter {name.lower()}`, or canter.llm.{name.upper()}Trainer."
        )
    if name.lower() not in ALGORITHMS:
        raise unknown_name("algorithm", name, ALGORITHMS)
    return ALGORITHMS[name.lower()]


@functools.cache
def presets() -> dict[str, dict[str, dict[str, Any]]]:
    """By algorithm and env id: config keys, and `total_timesteps`.

    No learning rate in them falls all the way to 0, so that a finished run can be trained further.
    """
    files = resources.files(__package__).joinpath("presets").iterdir()
    return {
        file.name.removesuffix(".toml"): tomllib.loads(file.read_text(encoding="utf-8"))
        for file in files
        if file.name.endswith(".toml")
    }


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
    length = "n_steps" if configured.data().on_policy else "train_freq"
    if length not in chosen and hasattr(configured, length):
        steps = getattr(configured, length) * configured.n_envs
        changes[length] = max(getattr(configured, "sequence_length", 1), steps // fixed_n_envs)
        if hasattr(configured, "gradient_steps") and "gradient_steps" not in chosen:
            changes["gradient_steps"] = max(
                1, round(configured.gradient_steps * changes[length] * fixed_n_envs / steps)
            )
    return dataclasses.replace(configured, **changes)


def check_sources(algorithm: Algorithm, has_env: bool, has_dataset: bool) -> None:
    name, data = algorithm.name, algorithm.data()
    if not has_dataset and (algorithm.needs_dataset or not data.learns_online):
        raise InvalidHyperparameter(
            f"{name} learns from a dataset: pass dataset= in Python, or --dataset on the command line."
        )
    if not has_dataset and not has_env:
        raise InvalidHyperparameter(f"{name} needs an env to train in.")
    if has_dataset and not data.learns_offline:
        able = ", ".join(name for name, cls in ALGORITHMS.items() if cls.starts_offline)
        raise InvalidHyperparameter(f"{name} learns only from its own fresh rollouts. For a dataset, use: {able}.")


def check_fit(algorithm: Algorithm, spec: Spec) -> None:
    if algorithm.multi_agent and not spec.team:
        raise InvalidHyperparameter(
            f"{algorithm.name} needs a PettingZoo parallel env, but this env has one agent. Use ppo, or dqn or sac."
        )
    if spec.team and not algorithm.multi_agent:
        raise InvalidHyperparameter(
            f"{algorithm.name} trains one agent, but this env has {len(spec.team)}. Use mappo, or qmix."
        )
    if reason := _misfit(type(algorithm), spec):
        kind = algorithm.needs_dataset, algorithm.multi_agent
        alike = {name: cls for name, cls in ALGORITHMS.items() if (cls.needs_dataset, cls.multi_agent) == kind}
        able = ", ".join(name for name, cls in alike.items() if not _misfit(cls, spec))
        raise InvalidHyperparameter(
            f"{algorithm.name} needs {reason}, but the action space is {spec.action_space}. These can: {able}."
        )


def _misfit(cls: type[Algorithm], spec: Spec) -> str | None:
    if (spec.team or spec).action_kind not in cls.action_kinds:
        return f"{' or '.join(cls.action_kinds)} actions"
    return "actions with finite bounds" if cls.needs_bounded_actions and not spec.has_bounded_actions else None

"""Algorithms by name, their presets, and the config that results from both and the user's keys."""

import dataclasses
import fnmatch
import functools
import tomllib
from collections.abc import Mapping
from importlib import resources
from types import SimpleNamespace
from typing import Any

import gymnasium

from canter import algorithms
from canter.algorithms.base import Algorithm
from canter.algorithms.pace import check_target_lags, keep_pace
from canter.config.hints import refuse_other_meanings
from canter.config.schedule import Schedule
from canter.errors import InvalidHyperparameter, unknown_name
from canter.game import is_game
from canter.runs.status import LANGUAGE_ALGORITHMS
from canter.steps import Spec

_IN_ORDER = (
    "VPG A2C PPO TRPO RecurrentPPO DQN PQN DDPG TD3 SAC CrossQ TQC XQC MPO AWR IMPALA Dreamer MAPPO QMIX SelfPlay "
    "Distill BC TD3BC IQL CQL CalQL DT RWDTP RCDTP Diffusion"
)
ALGORITHMS: dict[str, type[Algorithm]] = {
    cls.name: cls for cls in (getattr(algorithms, name) for name in _IN_ORDER.split())
}
STARTING_KEYS = ("log_std_init", "ent_coef_init")
"""Only `init` reads them."""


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
    """The preset for an env's id, or else the first whose name is a pattern that matches it, such as "ALE/*"."""
    if "/" not in env and str(getattr(gymnasium.registry.get(env), "entry_point", "")).startswith("ale_py."):
        env = f"ALE/{env}"  # Atari's older ids have no namespace.
    known = presets().get(algorithm, {})
    return known.get(env) or next((preset for name, preset in known.items() if fnmatch.fnmatchcase(env, name)), {})


def algorithm_class(algorithm: Any) -> type[Algorithm]:
    if isinstance(algorithm, str):
        return algorithm_named(algorithm)
    cls = algorithm if isinstance(algorithm, type) else type(algorithm)
    if not issubclass(cls, Algorithm):
        raise InvalidHyperparameter(f"algorithm must be a name or an Algorithm, got {algorithm!r}.")
    return cls


def configure(algorithm: Any, config: Mapping[str, Any], env: str, fixed_n_envs: int | None) -> Algorithm:
    """Build an algorithm whose `config` overrides the env's preset, or overrides an algorithm object's own keys.

    An algorithm object is a whole config, so no preset applies and no key adapts to `n_envs`. An env object that holds
    `fixed_n_envs` envs gives the same result as the key `n_envs` does.
    """
    cls = algorithm_class(algorithm)
    refuse_other_meanings(config)
    is_whole = isinstance(algorithm, Algorithm)
    preset = {k: v for k, v in preset_for(cls.name, env).items() if k != "total_timesteps"}
    configured = dataclasses.replace(algorithm, **config) if is_whole else cls(**{**preset, **config})
    if fixed_n_envs not in (None, configured.n_envs):
        if "n_envs" in config or (is_whole and algorithm.n_envs != cls.n_envs):
            raise InvalidHyperparameter(
                f"n_envs is {configured.n_envs}, but the env object holds {fixed_n_envs}. To have more made, pass an "
                "id or a function that makes one env."
            )
        configured = dataclasses.replace(configured, n_envs=fixed_n_envs)
    if not is_whole:
        defaults = {field.name: field.default for field in dataclasses.fields(cls)}
        configured = keep_pace(configured, SimpleNamespace(**defaults | preset), config)
    refuse_other_meanings(vars(configured))
    check_target_lags(configured)
    for key in STARTING_KEYS:
        if isinstance(getattr(configured, key, None), Schedule):
            raise InvalidHyperparameter(f"{key} is where a learned value starts, so it takes a number, not a schedule.")
    return configured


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
    if is_game(spec.observation_space) and not algorithm.plays_games:
        raise InvalidHyperparameter(f"This is a turn-based game, which {algorithm.name} cannot learn. Use self_play.")
    if algorithm.plays_games and not is_game(spec.observation_space):
        found, able = ("agents that act at once", "mappo") if spec.team else ("one agent", "ppo")
        raise InvalidHyperparameter(
            f"{algorithm.name} needs a turn-based game, from PettingZoo or Pgx, but this env has {found}. Use {able}."
        )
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
        able = ", ".join(name for name, cls in alike.items() if not (cls.plays_games or _misfit(cls, spec)))
        raise InvalidHyperparameter(
            f"{algorithm.name} needs {reason}, but the action space is {spec.action_space}. These can: {able}."
        )


def _misfit(cls: type[Algorithm], spec: Spec) -> str | None:
    if (spec.team or spec).action_kind not in cls.action_kinds:
        return f"{' or '.join(cls.action_kinds)} actions"
    return "actions with finite bounds" if cls.needs_bounded_actions and not spec.has_bounded_actions else None

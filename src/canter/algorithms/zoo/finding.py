"""Telling RL Zoo's hyperparameters from a Canter config, and finding an env's block in a whole file."""

import warnings
from collections.abc import Mapping
from typing import Any

from canter.algorithms.base import Algorithm
from canter.algorithms.registry import ALGORITHMS, algorithm_class
from canter.algorithms.zoo.defaults import SB3_DEFAULTS
from canter.config.kinds import field_kinds
from canter.errors import InvalidHyperparameter, unknown_name


def is_zoo(algorithm: Any, config: Any) -> bool:
    """Whether `config` is a Zoo block, which has the key `policy`, or a Zoo file, which maps env ids to blocks."""
    keys = field_kinds(algorithm_class(algorithm))
    if not isinstance(config, Mapping) or "policy" in keys:
        return False
    return "policy" in config or any(key not in keys and _is_block(value) for key, value in config.items())


def check_not_half_zoo(cls: type[Algorithm], config: Any) -> None:
    """Raise for `n_timesteps` without `policy`: it could be a block or a Canter config, whose defaults differ."""
    if cls.name in SB3_DEFAULTS and isinstance(config, Mapping) and "n_timesteps" in config.keys() - field_kinds(cls):
        raise InvalidHyperparameter(
            f"Unknown {cls.name} key 'n_timesteps'. Did you mean 'total_timesteps'? If this is a block of RL Zoo's, "
            "give its policy too, such as policy: MlpPolicy, and it takes Stable-Baselines3's defaults."
        )


def block_for(algorithm: Any, config: Mapping[str, Any], env_id: str | None, is_atari: bool) -> dict[str, Any]:
    """The block that `config` is, or that it holds for the env. Keys beside a file's blocks override the one found."""
    cls = algorithm_class(algorithm)
    if isinstance(algorithm, Algorithm) or cls.name not in SB3_DEFAULTS or cls is not ALGORITHMS[cls.name]:
        raise InvalidHyperparameter(
            f"This config has a policy, as RL Zoo's blocks do, and those are read only for the names "
            f"{', '.join(SB3_DEFAULTS)}. For this {cls.name}, write the keys that `canter list` shows."
        )
    blocks = {key: value for key, value in config.items() if key not in field_kinds(cls) and _is_block(value)}
    block = {key: value for key, value in config.items() if key not in blocks}
    if blocks:
        block = {**blocks[_name_among(blocks, env_id, is_atari)], **block}
    # The env is made with its frame_stack before the rest is read.
    return {"policy": None, **block, "frame_stack": 1 if block.get("frame_stack") is None else block["frame_stack"]}


def _name_among(blocks: Mapping[str, Any], env_id: str | None, is_atari: bool) -> str:
    if env_id is None:
        raise InvalidHyperparameter(
            "An RL Zoo file is keyed by env id, and this env shows none. Give one of its blocks as the config."
        )
    if env_id in blocks:
        return env_id
    if (name := "atari" if is_atari else "default") not in blocks:
        raise unknown_name("RL Zoo block", env_id, map(str, blocks), f"The file has none for it, and no {name} one.")
    if not is_atari:
        warnings.warn(f"The RL Zoo file has no block for {env_id}, so its default is used.", stacklevel=1)
    return name


def _is_block(value: Any) -> bool:
    return isinstance(value, Mapping) and ("policy" in value or "n_timesteps" in value)

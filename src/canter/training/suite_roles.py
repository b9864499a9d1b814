"""A suite's own split of its observation, as the defaults of `actor_obs` and `critic_obs`."""

import functools
from collections.abc import Mapping
from typing import Any

from canter.algorithms import Algorithm
from canter.algorithms.base import ROLE_KEYS
from canter.algorithms.registry import algorithm_class
from canter.config.kinds import field_kinds
from canter.envs.source import EnvSource
from canter.errors import InvalidHyperparameter
from canter.runs.progress import say
from canter.spaces import entry_paths

_say_once = functools.cache(say)  # A sweep configures each of its members.


def with_suite_roles(algorithm: Any, config: Mapping[str, Any], source: EnvSource) -> dict[str, Any]:
    """`config`, with the suite's entries for each role that neither it nor the algorithm sets.

    A null becomes the list of all entries, so that whatever is made from the result again reads them all too.
    """
    cls, config = algorithm_class(algorithm), dict(config)
    if "actor_obs" in source.roles and "actor_obs" not in field_kinds(cls):
        raise InvalidHyperparameter(
            f"A policy in {source.name} may read only {list(source.roles['actor_obs'])}, but {cls.name} would read "
            "every entry. Give it the key `actor_obs: tuple[str, ...] | None = None`, and make its policy "
            "for `self.roles(spec).actor`."
        )
    every = tuple(name for name, path in entry_paths(source.spec.own_observation_space).items() if len(path) == 1)
    own = algorithm if isinstance(algorithm, Algorithm) else cls
    taken = []
    for key in (key for key in ROLE_KEYS if key in source.roles and key in field_kinds(cls)):
        if key in config:
            config[key] = every if config[key] is None else config[key]
        elif getattr(own, key, None) is None:
            config[key] = source.roles[key]
            taken.append(f"{key} is {list(config[key])}")
    if taken:
        _say_once(f"As {source.name} has it, {' and '.join(taken)}. Set a key to null for every entry.")
    return config

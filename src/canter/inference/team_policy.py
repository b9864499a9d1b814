"""Dicts by agent, to a team's joint observation and back from its joint action."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from canter.errors import DimensionMismatch, InvalidHyperparameter
from canter.inference.inputs import check_whole_numbers
from canter.spaces import MASK, leaves, map_space
from canter.steps import Tree
from canter.team import STATE, Team


def joint_observation(team: Team, obs: Any, masks: Any) -> Tree:
    """With a batch axis if the agents' observations have one. No actor looks at the state, which is left blank."""
    for name, given in (("obs", obs), ("action_mask", {} if masks is None else masks)):
        if not isinstance(given, Mapping):
            raise DimensionMismatch(f"{name} must be a dict by agent, of {list(team.names)}; got {given!r}.")
    is_given, (obs, masks) = masks is not None, team.split(obs, masks or {})
    if team.mask_in_info and not (is_given or masks):
        raise InvalidHyperparameter(
            f"This policy was trained with action masks: pass action_mask={{agent: infos[agent][{MASK!r}], ...}}."
        )
    spaces = dict(zip(team.names, team.observation_spaces, strict=True))
    if not obs or not obs.keys() <= spaces.keys():
        raise DimensionMismatch(f"obs must be a dict by agent, of {list(team.names)}; got the keys {list(obs)}.")

    def joined(pick: Any) -> Tree:
        picked = {name: map_space(lambda _, x: pick(x), spaces[name], own) for name, own in obs.items()}
        joint = team.joined(picked, {name: pick(mask) for name, mask in masks.items()})
        blank = None if team.state_space is None else map_space(_any_member, team.state_space)
        return joint | ({} if blank is None else {STATE: blank})

    parts = [pair for name, own in obs.items() for pair in leaves(spaces[name], own)]
    for leaf, value in parts:
        check_whole_numbers(leaf, value)
    batches = {np.shape(value)[: np.ndim(value) - len(leaf.shape)] for leaf, value in parts}
    if len(batches) > 1 or len(batch := batches.pop()) != 1 or batch == (0,):
        return joined(lambda x: x)
    return jax.tree.map(lambda *rows: np.stack(rows), *(joined(lambda x, i=i: x[i]) for i in range(batch[0])))


def actions_by_agent(team: Team, joint: tuple[Any, ...], obs: Mapping[Any, Any]) -> dict[Any, Any]:
    return {name: action for name, action in zip(team.names, joint, strict=True) if name in obs}


def _any_member(leaf: Any) -> np.ndarray:
    return np.zeros(leaf.shape, leaf.dtype) + getattr(leaf, "start", 0)

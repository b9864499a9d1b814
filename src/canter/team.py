"""The joint observation and action through which the rest of Canter treats several agents as one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from canter.errors import DimensionMismatch
from canter.spaces import MASK, choice_sizes, leaves, space_from_json, space_to_json, split_mask

AGENTS, STATE, REWARDS, ACTIVE, ALIVE = "agents", "state", "rewards", "active", "alive"
OWN_RETURNS = TEAM_RETURN, AGENT_RETURN = "team_return/", "agent_return/"
"""The prefixes of a team's and an agent's return, which are reported along with the env's info values."""


@dataclass(frozen=True, eq=False)
class Team:
    """The names and spaces of a group of agents. The joint action is a Tuple, and the joint observation a Dict of:

    - "agents", `[agent, ...]`: their own, flattened and padded with zeros unless all are Boxes of one shape and dtype
    - "active", `[agent]`: who is to act. "alive" also counts one that a time limit has just cut off, and so has a value
    - "rewards", `[agent]`: each agent's reward in the previous step
    - "state", if the env has a global one; and "action_mask", if any agent has a discrete action

    `step_limit` is the most steps in an episode, if the env says. It only settles defaults, and is not stored.
    """

    names: tuple[str | int, ...]
    observation_spaces: tuple[Space, ...]
    action_spaces: tuple[Space, ...]
    state_space: Space | None = None
    mask_in_info: bool = False
    step_limit: int | None = None

    def __len__(self) -> int:
        return len(self.names)

    @property
    def action_kind(self) -> str:
        kinds = {type(space) for space in self.action_spaces}
        return "discrete" if kinds == {spaces.Discrete} else "continuous" if kinds == {spaces.Box} else "composite"

    @cached_property
    def choices(self) -> list[list[int]]:
        """For each agent, the number of options in each discrete part of its action."""
        return [[n for (leaf,) in leaves(space) for n in choice_sizes(leaf)] for space in self.action_spaces]

    @cached_property
    def n_reals(self) -> list[int]:
        """For each agent, the number of continuous entries in its action."""
        boxes = ([leaf for (leaf,) in leaves(space) if isinstance(leaf, spaces.Box)] for space in self.action_spaces)
        return [sum(math.prod(box.shape) for box in own) for own in boxes]

    @cached_property
    def agent_space(self) -> spaces.Box:
        """The space of one agent's row in the "agents" entry."""
        first = self._seen_spaces[0]
        if not self._is_padded:
            assert isinstance(first, spaces.Box)
            low, high = ([getattr(space, side) for space in self._seen_spaces] for side in ("low", "high"))
            return spaces.Box(np.min(low, axis=0), np.max(high, axis=0), dtype=first.dtype.type)
        return spaces.Box(-np.inf, np.inf, (max(map(spaces.flatdim, self._seen_spaces)),))

    @cached_property
    def filled(self) -> np.ndarray:
        """Which entries of "agents" are not padding."""
        if not self._is_padded:
            return np.ones((len(self), *self.agent_space.shape), bool)
        return first_of([spaces.flatdim(space) for space in self._seen_spaces])

    @cached_property
    def observation_space(self) -> spaces.Dict:
        n, one, n_options = len(self), self.agent_space, sum(map(sum, self.choices))
        parts: dict[str, Space] = {
            AGENTS: spaces.Box(np.stack([one.low] * n), np.stack([one.high] * n), dtype=one.dtype.type),
            REWARDS: spaces.Box(-np.inf, np.inf, (n,)),
            ACTIVE: spaces.MultiBinary(n),
            ALIVE: spaces.MultiBinary(n),
        }
        parts |= {} if self.state_space is None else {STATE: self.state_space}
        return spaces.Dict(parts | ({MASK: spaces.MultiBinary(n_options)} if n_options else {}))

    @cached_property
    def action_space(self) -> spaces.Tuple:
        return spaces.Tuple(self.action_spaces)

    def split(self, observations: Mapping[Any, Any], masks: Mapping[Any, Any]) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """Move undeclared action masks out of the observations. Returns the observations, and all the masks."""
        declared, masks = dict(observations), dict(masks)
        for name, space in zip(self.names, self.observation_spaces, strict=True):
            if name in declared:
                declared[name], mask = split_mask(space, declared[name])
                masks |= {} if mask is None else {name: mask}
        return declared, masks

    def joined(self, observations: Mapping[Any, Any], masks: Mapping[Any, Any]) -> dict[str, Any]:
        """The joint observation in which these agents, and no others, are active. It has no rewards and no state."""
        if unknown := [name for name in observations if name not in self.names]:
            raise DimensionMismatch(f"There is no agent {unknown[0]!r}; the agents are {list(self.names)}.")
        rows = np.zeros(self.filled.shape, self.agent_space.dtype)
        legal = [np.ones(sum(choices), np.int8) for choices in self.choices]
        for index, name in enumerate(self.names):
            if name not in observations:
                continue
            obs, mask, space = observations[name], masks.get(name), self._seen_spaces[index]
            for leaf, value in leaves(self.observation_spaces[index], obs):
                if np.shape(value) != leaf.shape:
                    raise DimensionMismatch(f"{name!r} observes the shape {np.shape(value)}, but its space is {leaf}.")
            if space is not self.observation_spaces[index]:
                obs, mask = _without_mask(obs), obs[MASK]
            rows[index][self.filled[index]] = spaces.flatten(space, obs) if self._is_padded else np.ravel(obs)
            if mask is not None and len(legal[index]):
                flat = np.hstack(mask) if isinstance(mask, tuple) else np.ravel(mask)
                if flat.shape != legal[index].shape or not np.isin(flat, (0, 1)).all():
                    raise DimensionMismatch(f"{name!r} has the mask {mask}, but needs {len(legal[index])} of 0 or 1.")
                legal[index][:] = flat
        present = np.array([name in observations for name in self.names], np.int8)
        joint = {AGENTS: rows, REWARDS: np.zeros(len(self), np.float32), ACTIVE: present, ALIVE: present.copy()}
        return joint | ({MASK: np.concatenate(legal)} if any(self.choices) else {})

    def own(self, index: int, row: np.ndarray, mask: np.ndarray | None) -> Any:
        """The observation of the agent at `index`, from its row of "agents" and its mask: the inverse of `joined`."""
        declared, space = self.observation_spaces[index], self._seen_spaces[index]
        obs = spaces.unflatten(space, row[self.filled[index]]) if self._is_padded else row.copy()
        if space is declared:
            return obs
        keys = [key for key in declared.keys() if key != MASK]  # type: ignore[attr-defined]  # noqa: SIM118
        return ({keys[0]: obs} if len(keys) == 1 else dict(obs)) | {MASK: mask}

    def to_json(self) -> dict[str, Any]:
        return {
            "names": list(self.names),
            "observation_spaces": [space_to_json(space) for space in self.observation_spaces],
            "action_spaces": [space_to_json(space) for space in self.action_spaces],
            "state_space": None if self.state_space is None else space_to_json(self.state_space),
            "mask_in_info": self.mask_in_info,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Team":
        seen, actions = (tuple(map(space_from_json, data[key])) for key in ("observation_spaces", "action_spaces"))
        state = data["state_space"] and space_from_json(data["state_space"])
        return cls(tuple(data["names"]), seen, actions, state, data["mask_in_info"])

    @cached_property
    def _seen_spaces(self) -> list[Space]:
        """Each agent's observation space, without any mask."""
        has_mask = [isinstance(space, spaces.Dict) and MASK in space.spaces for space in self.observation_spaces]
        parts = [_without_mask(s.spaces) if m else s for s, m in zip(self.observation_spaces, has_mask, strict=True)]  # type: ignore[attr-defined]
        return [spaces.Dict(part) if isinstance(part, dict) else part for part in parts]

    @cached_property
    def _is_padded(self) -> bool:
        forms = {(type(space), space.shape, space.dtype) for space in self._seen_spaces}
        return len(forms) > 1 or not isinstance(self._seen_spaces[0], spaces.Box)


def first_of(counts: Any) -> np.ndarray:
    """A bool array, `[*counts.shape, max(counts)]`, in which the first `count` entries of each row are true."""
    return np.arange(np.max(counts, initial=0)) < np.asarray(counts)[..., None]


def _without_mask(parts: Mapping[str, Any]) -> Any:
    rest = {key: part for key, part in sorted(parts.items()) if key != MASK}
    return next(iter(rest.values())) if len(rest) == 1 else rest

"""Divides an env's agents into named teams, and gives each team its observations, actions and reward."""

import fnmatch
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.arrays import Array, namespace
from canter.errors import InvalidHyperparameter
from canter.spaces import MASK
from canter.steps import Spec, Tree
from canter.team import ACTIVE, AGENT_RETURN, AGENTS, ALIVE, REWARDS, STATE, TEAM_RETURN, Team

FROZEN, RANDOM, SCRIPT = "frozen", "random", "script:"


@dataclass(frozen=True, eq=False)
class Side:
    """One named team: the agents at `places` in `whole`. With `flat_bytes`, padded images stay flat."""

    name: str
    whole: Team
    places: tuple[int, ...]
    flat_bytes: bool = False

    @functools.cached_property
    def team(self) -> Team:
        fields: Any = self.whole.names, self.whole.observation_spaces, self.whole.action_spaces
        names, seen, actions = (tuple(each[place] for place in self.places) for each in fields)
        team = Team(names, seen, actions, self.whole.state_space, self.whole.mask_in_info)
        row = team.agent_space
        if self.flat_bytes and row.dtype != self.whole.agent_space.dtype and row.dtype.char in "B?":
            flat = spaces.Box(-np.inf, np.inf, (math.prod(row.shape),))  # Once normalized, they are bytes no more.
            return replace(team, observation_spaces=(flat,) * len(names))
        return team

    @functools.cached_property
    def spec(self) -> Spec:
        return Spec(self.team.observation_space, self.team.action_space, team=self.team)

    def observed(self, obs: Tree) -> Tree:
        """This team's joint observation, from the encoded observation of all agents. Leading axes are kept."""
        xp, leading, own = namespace(obs[AGENTS]), obs[ACTIVE].shape[:-1], self.team.agent_space
        rows = self.by_agent(obs[AGENTS].reshape(*leading, len(self.whole), -1), axis=-2)[..., : math.prod(own.shape)]
        rows = rows.reshape(*leading, len(self.places), *own.shape)
        seen = {key: self.by_agent(obs[key]) for key in (REWARDS, ACTIVE, ALIVE)}
        seen[AGENTS] = xp.astype(rows, np.uint8) if own.dtype.char in "B?" else rows
        if any(self.team.choices):
            seen[MASK] = self._spans(obs[MASK], list(map(sum, self.whole.choices)))
        return seen | ({STATE: obs[STATE]} if STATE in obs else {})

    def acted(self, action: Tree) -> Tree:
        """This team's part of the encoded joint action."""
        return self._spans(action[0], list(map(len, self.whole.choices))), self._spans(action[1], self.whole.n_reals)

    def by_agent(self, x: Array, axis: int = -1) -> Array:
        rest = (slice(None),) * (-1 - axis)
        return namespace(x).concatenate([x[(..., slice(i, i + 1), *rest)] for i in self.places], axis=axis)

    def _spans(self, x: Array, sizes: Sequence[int]) -> Array:
        ends = [0, *itertools.accumulate(sizes)]
        return namespace(x).concatenate([x[..., ends[i] : ends[i + 1]] for i in self.places], axis=-1)


@dataclass(frozen=True, eq=False)
class Lineup:
    """The teams in a multi-agent env, and which of them learn. `sides` is empty if the config names no teams.

    `opponents` maps each team that does not learn to its value in the config, or to an `Opponent` that acts from
    Python. A team's reward is the mean over all its agents, or with `of_present`, over those that are present.
    """

    team: Team
    sides: tuple[Side, ...] = ()
    opponents: Mapping[str, Any] = field(default_factory=dict)
    of_present: bool = True

    @property
    def learners(self) -> list[Side]:
        return [side for side in self.sides if side.name not in self.opponents]

    @property
    def has_one_score(self) -> bool:
        return not self.sides or len(self.learners) == 1

    @property
    def scripted(self) -> list[Side]:
        """The teams that the run has no policy for."""
        return [side for side in self.sides if side.name in self.opponents and is_scripted(self.opponents[side.name])]

    @functools.cached_property
    def keys(self) -> list[str]:
        """The names of the returns that `pay` adds to."""
        return [*(f"{AGENT_RETURN}{x}" for x in self.team.names), *(f"{TEAM_RETURN}{x.name}" for x in self.sides)]

    def pay(self, reward: Array, active: Array, rewards: Array) -> tuple[Array, Array]:
        """The run's reward, `[...]`, and the rewards for `keys`, `[..., key]`, from the mean `reward` of all agents.

        `active` marks the agents that acted, and `rewards` has each agent's reward. If one team learns, the run's
        reward is that team's. If several do, it is the mean magnitude of their rewards, which cannot cancel and only
        sets the reward scale.
        """
        xp = namespace(rewards)
        teams = [team_reward(side.by_agent(active), side.by_agent(rewards), self.of_present) for side in self.sides]
        if learning := [teams[self.sides.index(side)] for side in self.learners]:
            reward = learning[0] if len(learning) == 1 else xp.abs(xp.stack(learning)).mean(axis=0)
        elif self.of_present:
            reward = xp.where((active != 0).all(axis=-1), reward, team_reward(active, rewards, True))
        return reward, xp.concatenate([rewards, *(x[..., None] for x in teams)], axis=-1)

    def joined(self, parts: Mapping[str, Array], sizes: Sequence[int]) -> Array:
        """Merge the teams' arrays, by team name, into agent order. Agent i has `sizes[i]` entries of the last axis."""
        found: dict[int, Array] = {}
        for side in self.sides:
            ends = itertools.pairwise([0, *itertools.accumulate(sizes[place] for place in side.places)])
            found |= {place: parts[side.name][..., a:b] for place, (a, b) in zip(side.places, ends, strict=True)}
        return namespace(found[0]).concatenate([found[place] for place in sorted(found)], axis=-1)


def is_scripted(opponent: Any) -> bool:
    """Whether an opponent acts from Python, and not through weights in the run's state."""
    return not isinstance(opponent, str) or opponent == RANDOM or opponent.startswith(SCRIPT)


def team_reward(active: Array, rewards: Array, of_present: bool) -> Array:
    """The mean reward over the last axis. With `of_present`, only agents that acted or got a reward count."""
    if not of_present:
        return rewards.mean(axis=-1)
    xp = namespace(rewards)
    present = xp.astype((active != 0) | (rewards != 0), rewards.dtype)
    return rewards.sum(axis=-1) / xp.maximum(present.sum(axis=-1), 1)


def sides_of(team: Team, teams: Mapping[str, Sequence[str]], flat_bytes: bool) -> tuple[Side, ...]:
    """The teams, sorted by name. They are cached, since JAX compares the teams that networks hold by identity."""
    made, key = vars(team).setdefault("_sides", {}), (repr(sorted(teams.items())), flat_bytes)
    if key not in made:
        made[key] = tuple(Side(name, team, places, flat_bytes) for name, places in _matched(team, teams).items())
    return made[key]


def _matched(team: Team, teams: Mapping[str, Sequence[str]]) -> dict[str, tuple[int, ...]]:
    agents, found = [str(name) for name in team.names], {}
    for name, patterns in sorted(teams.items()):
        places: set[int] = set()
        for pattern in patterns:
            if not (hits := {i for i, x in enumerate(agents) if x == pattern or fnmatch.fnmatchcase(x, pattern)}):
                raise InvalidHyperparameter(f"In teams, {name}'s {pattern!r} matches no agent. They are {agents}.")
            places |= hits
        found[name] = tuple(sorted(places))
    for place, agent in enumerate(agents):
        if len(owners := [name for name, places in found.items() if place in places]) != 1:
            where = f"both {owners[0]} and {owners[1]}" if owners else "none"
            raise InvalidHyperparameter(f"Each agent must be in one of the teams, but {agent!r} is in {where}.")
    return found

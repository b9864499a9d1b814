"""The config key `teams`, which runs an algorithm that is written for one team once for each of several teams."""

import copy
import functools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from msgspec import Meta

from canter.algorithms.base import Algorithm, Decision, Metrics
from canter.algorithms.data import Batch, Feedback
from canter.config.kinds import own_name
from canter.errors import InvalidHyperparameter, unknown_name
from canter.sides import SCRIPT, Lineup, Side, sides_of, team_reward
from canter.steps import Seen, Spec, Steps, Tree
from canter.stored import stored_as
from canter.team import ACTIVE, ALIVE, REWARDS

Teams = Annotated[
    dict[str, Annotated[tuple[str, ...], Meta(min_length=1)]],
    Meta(min_length=1, description="a map from each team's name to its agents, such as {hunters: [adversary_*], ...}"),
]
Opponents = Annotated[
    dict[str, str], Meta(description='a map from a team to "frozen", "random", a function or the path of a run')
]
_MOST_METRICS = 32


class ByTeam(dict[str, Any]):
    """A config's value, which must be hashable. `scripts` has the functions that its values only name."""

    scripts: Mapping[str, Callable[[Any], Any]]

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


@dataclass(frozen=True, kw_only=True)
class Sided(Algorithm):
    """The base class of multi-agent algorithms, with the config keys that split an env's agents into teams.

    A subclass is written for one team. With `teams`, each of its methods is called once for each team.

    Args:
        teams: Each team's name, with the names of its agents or shell patterns for them. Every agent must be in exactly
            one team, and each team gets its own networks. `null` puts all agents in one team.
        opponents: The teams that do not learn, each with its policy: `"random"`, `"frozen"`, the path of a run, or in
            Python a function.
        team_reward: Which agents a team's reward is the mean over. `"present"` counts those that acted or got a reward
            in the step, so a shared reward keeps its size as agents leave. `"possible"` counts all, so it is
            proportional to the sum.
    """

    teams: Teams | None = None
    opponents: Opponents | None = None
    team_reward: Literal["present", "possible"] = "present"

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in _FOR_TEAMS.keys() & vars(cls).keys():
            setattr(cls, name, _for_each_team(vars(cls)[name], _FOR_TEAMS[name]))

    def __post_init__(self) -> None:
        scripts = dict(getattr(self.opponents, "scripts", {}))
        if isinstance(self.teams, Mapping):
            vars(self)["teams"] = {name: _patterns(given) for name, given in self.teams.items()}
        if isinstance(self.opponents, Mapping):
            scripts |= {name: given for name, given in self.opponents.items() if callable(given)}
            vars(self)["opponents"] = {name: _as_text(given) for name, given in self.opponents.items()}
        super().__post_init__()
        for key in ("teams", "opponents"):
            vars(self)[key] = ByTeam(sorted(given.items())) if (given := getattr(self, key)) else None
        if isinstance(self.opponents, ByTeam):
            self.opponents.scripts = scripts
        self._check_teams()

    def _check_teams(self) -> None:
        teams, opponents = self.teams or {}, self.opponents or {}
        if opponents and not teams:
            raise InvalidHyperparameter("opponents names teams that do not learn, so it needs the key teams.")
        if len({name.lower() for name in teams if re.fullmatch(r"[\w-]+", name)}) < len(teams):
            raise InvalidHyperparameter(f"Teams need distinct names of letters, digits, _ and -; got {list(teams)}.")
        for name in opponents.keys() - teams.keys():
            raise unknown_name("team in opponents", name, teams)
        if teams and len(opponents) == len(teams):
            raise InvalidHyperparameter("opponents names every team, so none would learn. Leave one out.")
        if self.normalize_reward and self.normalization == "clipped" and len(teams) - len(opponents) > 1:
            raise InvalidHyperparameter("When several teams learn, normalize_reward needs normalization='unit-free'.")


def lineup_of(algorithm: Algorithm, spec: Spec) -> Lineup | None:
    """None for an env with one agent."""
    if not spec.team:
        return None
    if not isinstance(algorithm, Sided):
        return Lineup(spec.team, of_present=False)
    sides = sides_of(spec.team, algorithm.teams, algorithm.normalize_obs) if algorithm.teams else ()
    opponents = {**(algorithm.opponents or {}), **getattr(algorithm.opponents, "scripts", {})}
    return Lineup(spec.team, sides, opponents, algorithm.team_reward == "present")


def _patterns(given: Any) -> Any:
    given = [given] if isinstance(given, str | int) else given
    return [str(x) if isinstance(x, int) else x for x in given] if isinstance(given, list | tuple) else given


def _as_text(opponent: Any) -> Any:
    if hasattr(opponent, "save"):
        raise InvalidHyperparameter("A config holds no Trainer. Save it, and give opponents the file's path.")
    if isinstance(opponent, os.PathLike):
        return str(Path(opponent).absolute())
    if isinstance(opponent, str) and ".py:" in opponent:
        raise InvalidHyperparameter(
            f"A config never runs code that it names. Give opponents the function, or --opponent TEAM={opponent}."
        )
    return SCRIPT + own_name(opponent) if callable(opponent) else opponent


@stored_as("teams")
class Policies(eqx.Module):
    teams: dict[str, Any]
    sides: tuple[Side, ...] = eqx.field(static=True)


@stored_as("teams")
class States(eqx.Module):
    """`teams` has each one's state of the algorithm. That of a scripted team is never used."""

    teams: dict[str, Any]
    sides: tuple[Side, ...] = eqx.field(static=True)

    @property
    def policy(self) -> Policies:
        return Policies({name: state.policy for name, state in self.teams.items()}, self.sides)


class _Alone(NamedTuple):
    """The algorithm as each team has it."""

    algorithm: Any
    lineup: Lineup

    @classmethod
    def of(cls, algorithm: Sided, sides: tuple[Side, ...]) -> "_Alone":
        vars(alone := copy.copy(algorithm)).update(teams=None, opponents=None)
        return cls(alone, Lineup(sides[0].whole, sides, algorithm.opponents or {}, algorithm.team_reward == "present"))

    @classmethod
    def in_env(cls, algorithm: Sided, spec: Spec) -> "_Alone":
        assert spec.team and algorithm.teams
        return cls.of(algorithm, sides_of(spec.team, algorithm.teams, algorithm.normalize_obs))


def _for_each_team(for_one: Callable[..., Any], for_teams: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(for_one)
    def method(self: Sided, *arguments: Any, **keywords: Any) -> Any:
        return (for_teams if self.teams else for_one)(self, *arguments, **keywords)

    return method


def _init(algorithm: Sided, key: jax.Array, spec: Spec) -> States:
    alone, lineup = _Alone.in_env(algorithm, spec)
    states = {x.name: alone.init(jax.random.fold_in(key, i), x.spec) for i, x in enumerate(lineup.sides)}
    return States(states, lineup.sides)


def _initial_carry(algorithm: Sided, spec: Spec, n_envs: int) -> Tree:
    alone, lineup = _Alone.in_env(algorithm, spec)
    return {side.name: alone.initial_carry(side.spec, n_envs) for side in lineup.sides if side not in lineup.scripted}


def _act(algorithm: Sided, policy: Policies, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
    """A scripted team's actions are blanks, which `LinedUp` fills in."""
    alone, lineup = _Alone.of(algorithm, policy.sides)
    choices, reals, carries, extras = {}, {}, {}, dict[str, Tree]()
    for index, side in enumerate(lineup.sides):
        name, learns = side.name, side in lineup.learners
        if side in lineup.scripted:
            choices[name] = jnp.zeros((len(seen.first), len(side.spec.action_choices)), jnp.int32)
            reals[name] = jnp.zeros((len(seen.first), side.spec.action_size), jnp.float32)
            continue
        # A Q-learner's random actions are for exploring, and no part of its policy.
        is_greedy = deterministic or not (learns or alone.data().on_policy)
        own = policy.teams[name], carry[name] if carry else (), seen._replace(obs=side.observed(seen.obs))
        (choices[name], reals[name]), carries[name], noted = alone.act(*own, jax.random.fold_in(key, index), is_greedy)
        extras |= {name: noted} if learns else {}
    action = lineup.joined(choices, list(map(len, lineup.team.choices))), lineup.joined(reals, lineup.team.n_reals)
    return action, carries if carry else carry, extras


def _update(algorithm: Sided, state: States, batch: Batch, key: jax.Array) -> tuple[States, Feedback, Metrics]:
    alone, lineup = _Alone.of(algorithm, state.sides)
    states, feedback, metrics, n = dict(state.teams), {}, dict[str, jax.Array](), len(lineup.learners)
    for index, side in enumerate(lineup.learners):
        name, steps = side.name, steps_of(side, batch.steps)
        if n > 1:  # Otherwise the run's reward is this team's already.
            reward = team_reward(steps.obs[ACTIVE], steps.next_obs[REWARDS], lineup.of_present)
            reward = jnp.clip(reward, -1, 1) if alone.clip_reward else reward
            steps = steps._replace(reward=reward / batch.reward_scale)
        own_key = jax.random.fold_in(key, index)
        states[name], feedback[name], own = alone.update(states[name], batch._replace(steps=steps), own_key)
        kept = sorted(own, key=lambda metric: "loss" not in metric)[: _MOST_METRICS // n]
        metrics |= {f"{name}/{metric}" if n > 1 else metric: own[metric] for metric in kept}
    errors = [jnp.abs(x.td_errors) for x in feedback.values() if x.td_errors is not None]
    extras = {name: x.extras for name, x in feedback.items() if x.extras is not None}
    joined = Feedback(jnp.stack(errors).mean(axis=0) if errors else None, extras or None)
    return States(states, state.sides), joined, metrics


def steps_of(side: Side, steps: Steps) -> Steps:
    """One team's, with the run's reward. Its agents may terminate where others are cut off, or be cut off first."""
    obs, after = side.observed(steps.obs), side.observed(steps.next_obs)
    has_value, goes_on = ((after[key] != 0).any(axis=-1) for key in (ALIVE, ACTIVE))
    terminated = steps.terminated | (steps.truncated & ~has_value)
    truncated = (steps.truncated | (has_value & ~goes_on)) & ~terminated
    action, extras = side.acted(steps.action), steps.extras[side.name]
    return Steps(obs, action, steps.reward, terminated, truncated, after, steps.first, extras)


def _state_values(algorithm: Sided, state: States, obs: Tree) -> jax.Array:
    alone, lineup = _Alone.of(algorithm, state.sides)
    values = {side.name: alone.state_values(state.teams[side.name], side.observed(obs)) for side in lineup.sides}
    return lineup.joined(values, [1] * len(lineup.team))


def _action_probabilities(algorithm: Sided, policy: Policies, obs: Tree) -> jax.Array:
    alone, lineup = _Alone.of(algorithm, policy.sides)
    none = jnp.zeros((*obs[ACTIVE].shape[:-1], 0), jnp.float32)
    chances = {
        x.name: alone.action_probabilities(policy.teams[x.name], x.observed(obs)) if any(x.team.choices) else none
        for x in lineup.sides
    }
    return lineup.joined(chances, list(map(sum, lineup.team.choices)))


_FOR_TEAMS: dict[str, Callable[..., Any]] = {
    "init": _init,
    "initial_carry": _initial_carry,
    "act": _act,
    "update": _update,
    "state_values": _state_values,
    "action_probabilities": _action_probabilities,
}

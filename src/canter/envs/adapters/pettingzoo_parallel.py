"""Adapts a PettingZoo parallel env to one Gymnasium-style env, with a `Team`'s joint observation and action."""

import contextlib
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.envs.adapters.base import Adapted
from canter.envs.adapters.gymnasium_env import single
from canter.envs.returns import EPISODE
from canter.envs.values import BadValue, as_flag, as_leaf, as_reward
from canter.envs.vec_env import describe_error
from canter.errors import DimensionMismatch, EnvError, RlError
from canter.spaces import MASK, leaves, map_space, without_text
from canter.team import ACTIVE, REWARDS, STATE, Team


def adapt_pettingzoo(given: Any) -> Adapted | None:
    has_agents = any(hasattr(given, name) for name in ("possible_agents", "metadata"))
    if not (isinstance(given, TeamEnv) or (has_agents and callable(getattr(given, "observation_space", None)))):
        return None
    env = _as_team_env(given)
    return single(env)._replace(name=env.name, as_single=_as_team_env, renderer=env.unwrapped, team=env.team)


def _as_team_env(env: Any) -> Any:
    try:
        return env if isinstance(env, TeamEnv) else TeamEnv(env)
    except RlError:
        raise
    except Exception as error:
        raise EnvError(f"The PettingZoo env failed as it was first reset: {describe_error(error)}") from error


class TeamEnv:
    """A PettingZoo parallel env as a single env, whose reward is the mean over all possible agents.

    An episode ends when no agent is left. It is truncated if one of the last agents was truncated.
    """

    def __init__(self, env: Any) -> None:
        self._env, names = env, tuple(getattr(env, "possible_agents", ()))
        if not names or not all(isinstance(name, str | int) for name in names):
            raise EnvError(f"A PettingZoo env must list its possible_agents, as text or whole numbers; got {names}.")
        _, infos = env.reset(seed=0)  # PettingZoo's examples make their spaces from the seed.
        own = tuple(without_text(env.observation_space(name)) for name in names), tuple(map(env.action_space, names))
        leaves(spaces.Tuple([*own[0], *own[1]]))
        self.team = Team(names, *own, _state_space(env), bool(_masks(infos)), _step_limit(self.unwrapped))
        self.observation_space, self.action_space = self.team.observation_space, self.team.action_space
        self.name = getattr(env, "metadata", {}).get("name") or type(self.unwrapped).__name__

    @property
    def unwrapped(self) -> Any:
        return getattr(self._env, "unwrapped", self._env)

    def reset(self, *, seed: int | None = None, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        observations, infos = self._env.reset(seed=seed, **options)
        return self._joint(observations, infos, []), {}

    def step(self, actions: tuple[Any, ...]) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        names = self.team.names
        chosen = {name: action for name, action in zip(names, actions, strict=True) if name in self._env.agents}
        observations, rewards, terminations, truncations, infos = self._env.step(chosen)
        rewards = self._checked("rewards", rewards, as_reward)
        terminations = self._checked("terminations", terminations, lambda flag: as_flag("terminated", flag))
        truncations = self._checked("truncations", truncations, lambda flag: as_flag("truncated", flag))
        cut_off = [name for name in chosen if truncations.get(name) and not terminations.get(name)]
        gone = [name for name in self._env.agents if terminations.get(name) or truncations.get(name)]
        joint = self._joint(observations, infos, cut_off, gone)
        paid = np.array([rewards.get(name, 0) for name in names], np.float64)
        joint[REWARDS][:], is_over = paid, not joint[ACTIVE].any()
        return (
            joint,
            float(paid.mean()),
            is_over and not cut_off,
            is_over and bool(cut_off),
            _team_info(infos) if is_over else {},
        )

    def close(self) -> None:
        self._env.close()

    def _checked(self, kind: str, by_agent: Any, convert: Callable[[Any], Any]) -> dict[Any, Any]:
        if not isinstance(by_agent, Mapping) or (by_agent and by_agent.keys().isdisjoint(self.team.names)):
            raise BadValue(
                f"its {kind} must be a dict by agent, of {list(self.team.names)}; got {reprlib.repr(by_agent)}."
            )
        return {name: _blamed(name, convert, by_agent[name]) for name in self.team.names if name in by_agent}

    def _joint(self, observations: Any, infos: Any, cut_off: list[Any], gone: Any = ()) -> dict[str, Any]:
        active = [name for name in self._env.agents if name not in gone]
        if missing := [name for name in (*active, *cut_off) if name not in observations]:
            raise EnvError(f"it gave no observation for {missing[0]!r}, which has not terminated.")
        masks = _masks(infos)
        if masks and not self.team.mask_in_info:
            raise EnvError(f"an {MASK} appeared in infos, but the first reset gave none. Give one always, or never.")
        observations, masks = self.team.split({name: observations[name] for name in (*active, *cut_off)}, masks)
        for name, space in zip(self.team.names, self.team.observation_spaces, strict=True):
            if name in observations:
                observations[name] = _blamed(name, map_space, as_leaf, space, observations[name])
        joint = self.team.joined(observations, masks)
        if cut_off:
            joint[ACTIVE][:] = [name in active for name in self.team.names]
            if active and MASK in joint:  # One that has left must not block the others with its last, empty mask.
                joint[MASK] = self.team.joined({name: observations[name] for name in active}, masks)[MASK]
        return joint | ({} if self.team.state_space is None else {STATE: self._env.state()})


def _blamed(name: Any, check: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return check(*arguments)
    except (BadValue, DimensionMismatch) as error:
        raise BadValue(f"for the agent {name!r}, {error}") from None


def _team_info(infos: Any) -> dict[str, Any]:
    """One info for all agents: each agent's info under its name, and each number's mean over the agents."""
    own = {str(name): info for name, info in infos.items() if isinstance(info, Mapping)}
    numbers: dict[str, list[float]] = {}
    for key, value in (pair for info in own.values() for pair in info.items() if pair[0] != MASK):
        with contextlib.suppress(BadValue):
            numbers[key] = [*numbers.get(key, ()), as_reward(value)]
    return own | {key: np.mean(values) for key, values in numbers.items() if key != EPISODE}


def _masks(infos: Any) -> dict[Any, Any]:
    return {name: info[MASK] for name, info in infos.items() if isinstance(info, dict) and info.get(MASK) is not None}


def _step_limit(env: Any) -> int | None:
    """The env's time limit, under PettingZoo's name for it or Gymnasium's, or None."""
    given = (getattr(env, name, None) for name in ("max_cycles", "max_episode_steps"))
    return next((int(x) for x in given if isinstance(x, int | np.integer) and x > 0), None)


def _state_space(env: Any) -> spaces.Space | None:
    if not callable(getattr(getattr(env, "unwrapped", env), "state", None)):  # Many envs keep data under that name.
        return None
    try:
        state = env.state()
    except (NotImplementedError, AttributeError):
        return None
    if isinstance(declared := getattr(env, "state_space", None), spaces.Space):
        return declared
    if isinstance(state, dict):
        raise EnvError("The env's state() returns a dict. Declare its state_space, as a Dict space.")
    return None if state is None else spaces.Box(-np.inf, np.inf, np.shape(state))

"""Adds random and scripted teams to multi-agent envs, and tracks the return of each agent and team."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from canter.envs.values import BadValue, as_leaf
from canter.envs.vec_env import HostEnvs, VecStep, describe_error
from canter.errors import DimensionMismatch, EnvError, InvalidHyperparameter
from canter.sides import RANDOM, SCRIPT, Lineup, Side
from canter.spaces import MASK, leaves, map_space
from canter.steps import UNMASKED, Spec, Tree
from canter.team import ACTIVE, AGENTS, REWARDS


class Opponent(Protocol):
    """Chooses the actions of one team that does not learn, in a batch of envs."""

    def start(self, rng: np.random.Generator) -> None:
        """Called after every env has been reset."""

    def play(self, obs: Tree, actions: list[Any]) -> None:
        """Put its agents' actions, `[env, ...]`, in their places in the joint action."""


class RandomPlay:
    """A team that acts uniformly at random: among legal discrete actions, and within bounds or else [-1, 1]."""

    def __init__(self, side: Side) -> None:
        self._side = side

    def start(self, rng: np.random.Generator) -> None:
        self._rng = rng

    def play(self, obs: Tree, actions: list[Any]) -> None:
        side, n_envs = self._side, len(obs[ACTIVE])
        sizes = side.spec.action_choices
        choices = np.zeros((n_envs, len(sizes)), np.int32)
        if sizes:
            ranks = side.observed(obs)[MASK] + self._rng.random((n_envs, sum(sizes)))
            choices = np.stack([x.argmax(axis=1) for x in np.split(ranks, np.cumsum(sizes)[:-1], axis=1)], axis=1)
        reals = self._rng.uniform(-1, 1, (n_envs, side.spec.action_size)).astype(np.float32)
        for place, action in zip(side.places, side.spec.decode_action((choices, reals)), strict=True):
            actions[place] = action


class Script:
    """A team controlled by the user's `function`, which is called with the observation of each active agent."""

    def __init__(self, side: Side, function: Callable[[Any], Any]) -> None:
        self._side, self._function = side, function
        self._specs = {place: Spec(spaces.Discrete(1), side.whole.action_spaces[place]) for place in side.places}

    def start(self, rng: np.random.Generator) -> None:
        """Do nothing: the function keeps its own state, and draws its own random numbers."""

    def play(self, obs: Tree, actions: list[Any]) -> None:
        whole = self._side.whole
        ends = np.cumsum([0, *map(sum, whole.choices)])
        for place in self._side.places:
            space = whole.action_spaces[place]
            actions[place] = rows = map_space(lambda _, x: np.array(x), space, actions[place])
            for env in np.flatnonzero(obs[ACTIVE][:, place]):
                mask = obs[MASK][env, ends[place] : ends[place + 1]].copy() if whole.choices[place] else None
                for _, into, value in leaves(space, rows, self._action(place, obs[AGENTS][env, place], mask)):
                    into[env] = value[0]

    def _action(self, place: int, row: np.ndarray, mask: np.ndarray | None) -> Tree:
        """The function's checked action for the agent at `place`, with a batch axis of one."""
        whole, spec = self._side.whole, self._specs[place]
        who, seen = f"The script of {self._side.name}, for {whole.names[place]!r},", whole.own(place, row, mask)
        if whole.mask_in_info and mask is not None and not (isinstance(seen, dict) and MASK in seen):
            seen = {UNMASKED: seen, MASK: mask}
        try:
            given = self._function(seen)
        except Exception as error:
            raise EnvError(f"{who} failed: {describe_error(error)}") from error
        try:
            action = map_space(_within, spec.action_space, given)
        except (BadValue, DimensionMismatch) as error:
            raise EnvError(f"{who} gave a wrong action: {error}") from None
        if mask is not None:
            encoded = spec.encode_action(action)
            choices = np.ravel(encoded[0] if spec.action_kind == "composite" else encoded)
            if not mask[np.cumsum([0, *spec.action_choices[:-1]]) + choices].all():
                raise EnvError(f"{who} chose {given}, which its mask {mask} rules out.")
        return action


def _within(leaf: Any, value: Any) -> np.ndarray:
    value = as_leaf(leaf, value, (), "it")
    if isinstance(leaf, spaces.Box) and not leaf.contains(value):
        raise BadValue(f"{value} is outside its space, {leaf}.")
    return value[None]


def scripted_opponents(lineup: Lineup) -> list[Opponent]:
    found: list[Opponent] = []
    for side in lineup.scripted:
        given = lineup.opponents[side.name]
        if isinstance(given, str) and given != RANDOM:
            raise InvalidHyperparameter(
                f"{side.name} was played by your own function ({given.removeprefix(SCRIPT)}), which a checkpoint does "
                f"not hold. Pass it again: config={{'opponents': {{{side.name!r}: ...}}}} in Python, or "
                f"--opponent {side.name}=FILE.py:NAME on the command line."
            )
        found.append(RandomPlay(side) if isinstance(given, str) else Script(side, given) if callable(given) else given)
    return found


class LinedUp:
    """Wraps multi-agent envs so that scripted teams choose their own actions, and rewards follow `Lineup.pay`.

    Returns are reported when an episode ends, or with `always_reports`, after every step.
    """

    def __init__(self, envs: HostEnvs, lineup: Lineup, always_reports: bool = False) -> None:
        self._always_reports = always_reports
        self._inner, self._lineup, self._opponents = envs, lineup, scripted_opponents(lineup)
        self.envs, self.n_envs, self.close = envs.envs, envs.n_envs, envs.close
        self.observation_space, self.action_space = envs.observation_space, envs.action_space
        self.resetting, self.reset_infos = None, ()

    def reset_all(self, seed: int | None = None) -> Tree:
        rng = np.random.default_rng(None if seed is None else [seed, 1])  # The first env draws from the seed itself.
        for opponent in self._opponents:
            opponent.start(rng)
        self._returns = np.zeros((self.n_envs, len(self._lineup.keys)))
        self._obs = self._inner.reset_all(seed)
        return self._obs

    def step(self, actions: Tree) -> VecStep:
        actions, active = list(actions), self._obs[ACTIVE]
        for opponent in self._opponents:
            opponent.play(self._obs, actions)
        step = self._inner.step(tuple(actions))
        step.rewards, paid = self._lineup.pay(step.rewards, active, step.final_obs[REWARDS].astype(np.float64))
        self._obs, self._returns = step.obs, self._returns + paid
        for env in np.flatnonzero(step.dones | self._always_reports).tolist():
            returns = dict(zip(self._lineup.keys, self._returns[env].tolist(), strict=True))
            step.reported = {**step.reported, env: step.reported.get(env, {}) | returns}
        self._returns[step.dones] = 0
        return step


def lined_up(envs: HostEnvs, lineup: Lineup | None) -> HostEnvs:
    return LinedUp(envs, lineup) if lineup else envs


def open_lined_up(opener: Callable[[range], HostEnvs], lineup: Lineup | None, indices: range) -> HostEnvs:
    return lined_up(opener(indices), lineup)

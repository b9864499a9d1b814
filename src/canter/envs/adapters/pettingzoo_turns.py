"""A PettingZoo turn-based (AEC) env of two players as one Gymnasium-style env, in the form of `canter.game`."""

import functools
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.envs.adapters.base import Adapted
from canter.envs.adapters.game_trial import Trial
from canter.envs.adapters.gymnasium_env import single
from canter.envs.seeding import seeded_globals
from canter.envs.values import BadValue, as_reward
from canter.envs.vec_env import describe_error
from canter.errors import EnvError, RlError
from canter.game import BOARD, SEAT, TURN, game_space
from canter.spaces import MASK, split_mask, without_text


def adapt_turns(given: Any) -> Adapted | None:
    if isinstance(given, GameEnv):
        env = given
    elif hasattr(given, "agent_iter"):
        env = _as_game(given, shows_seat=None)
    else:
        return None
    as_single = functools.partial(_as_game, shows_seat=env.adds_seat)
    return single(env)._replace(name=env.name, as_single=as_single, renderer=env.unwrapped)


def _as_game(env: Any, shows_seat: bool | None) -> "GameEnv":
    """Wrap `env` as a `GameEnv`. If `shows_seat` is None, random games decide whether to add the seat entry."""
    try:
        if shows_seat is None:
            with seeded_globals(0):
                shows_seat = Trial(GameEnv(env, False)).needs_seat()
        return GameEnv(env, shows_seat)
    except BadValue as error:
        raise EnvError(f"This turn-based env cannot be used: {error}") from None
    except RlError:
        raise
    except Exception as error:
        raise EnvError(f"The PettingZoo env failed in a trial game: {describe_error(error)}") from error


class GameEnv:
    """A PettingZoo turn-based env as a single env, whose step is one move. It ends once neither player is left.

    Seats are in the order of `possible_agents`. `totals` are the seats' returns so far, and `paid` is the sum of the
    absolute values of their rewards.
    """

    observation_space: spaces.Space
    action_space: Any

    def __init__(self, env: Any, adds_seat: bool) -> None:
        self._env, self.adds_seat = env, adds_seat
        self._names = names = tuple(getattr(env, "possible_agents", ()))
        metadata = getattr(env, "metadata", {})
        if len(names) != 2 or metadata.get("is_parallelizable"):
            found = "agents that act at once" if len(names) == 2 else f"{len(names)} agents"
            raise EnvError(
                f"This turn-based (AEC) PettingZoo env has {found}, and self_play needs two who take turns. For mappo "
                "or qmix, use its module's parallel_env() if there is one."
            )
        env.reset(seed=0)  # PettingZoo's examples make their spaces from the seed.
        for kind in ("observation_space", "action_space"):
            if (first := getattr(env, kind)(names[0])) != (second := getattr(env, kind)(names[1])):
                raise EnvError(f"One policy plays both seats, so they need one {kind}; got {first} and {second}.")
        self.action_space, self._own = env.action_space(names[0]), without_text(env.observation_space(names[0]))
        if not isinstance(self.action_space, spaces.Discrete):
            raise EnvError(f"A turn-based game needs a Discrete action space, got {self.action_space}.")
        self._is_dict = isinstance(self._own, spaces.Dict)
        entries = dict(self._own.spaces) if isinstance(self._own, spaces.Dict) else {BOARD: self._own}
        if MASK in self.shown(env.agent_selection):
            entries.setdefault(MASK, spaces.MultiBinary(int(self.action_space.n)))
        self.observation_space = game_space(entries | ({SEAT: spaces.Discrete(2)} if adds_seat else {}))
        self.name = metadata.get("name") or type(self.unwrapped).__name__

    @property
    def unwrapped(self) -> Any:
        return getattr(self._env, "unwrapped", self._env)

    def reset(self, *, seed: int | None = None, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        self._env.reset(seed=seed, **options)
        self.totals, self.paid = [0.0, 0.0], 0.0
        return self._observed(), {}

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        env = self._env
        env.step(int(action))
        rewards, terminations, truncations = env.rewards, env.terminations, env.truncations
        paid = [as_reward(rewards.get(name, 0)) for name in self._names]
        self.totals = [total + reward for total, reward in zip(self.totals, paid, strict=True)]
        self.paid += abs(paid[0]) + abs(paid[1])
        reward = (paid[0] - paid[1]) / 2  # The two may be paid in different steps.
        left = [name for name in env.agents if not (terminations[name] or truncations[name])]
        if left:
            if env.agent_selection not in left:  # One player is out, and the other plays on.
                env.step(None)
            return self._observed(), reward, False, False, {}
        if abs(sum(self.totals)) > 1e-5 * self.paid:
            raise BadValue(
                f"self_play needs a zero-sum game, but one ended with the returns {self.totals[0]:g} and "
                f"{self.totals[1]:g}. Give each player its own reward minus the other's."
            )
        is_cut = any(not terminations[name] for name in env.agents)
        return self._observed(has_ended=True), reward, not is_cut, is_cut, dict(env.infos.get(self._names[0]) or {})

    def close(self) -> None:
        self._env.close()

    def shown(self, name: Any) -> dict[str, Any]:
        """What that player sees, with any mask, wherever the env keeps that."""
        obs, mask = split_mask(self._own, self._env.observe(name))
        if obs is None:
            return {}
        mask = (self._env.infos.get(name) or {}).get(MASK) if mask is None else mask
        return ({} if mask is None else {MASK: mask}) | (dict(obs) if self._is_dict else {BOARD: obs})

    def shown_to_waiting(self) -> dict[str, Any]:
        """What the player who is not to move sees; nothing, if it has left."""
        name = self._names[1 - self._last[TURN]]
        return self.shown(name) if name in self._env.agents else {}

    def told(self) -> tuple[int, float]:
        """The seat that is selected, and its reward as `last()` gives it; 0 if it has left."""
        if (name := self._env.agent_selection) not in self._env.agents:
            return 0, 0.0
        return self._names.index(name), as_reward(self._env.last(observe=False)[1])

    def _observed(self, has_ended: bool = False) -> dict[str, Any]:
        """The observation of the player to move. After the game ends, missing entries keep their last values."""
        name = self._env.agent_selection
        shown = self.shown(name) if name in self._env.agents else {}
        seat = self._names.index(name) if shown else self._last[TURN]
        obs = shown | {TURN: seat} | ({SEAT: seat} if self.adds_seat else {})
        if has_ended and MASK in self._last:
            obs.setdefault(MASK, np.ones_like(self._last[MASK]))
        self._last: dict[str, Any] = self._last | obs if has_ended else obs
        return self._last

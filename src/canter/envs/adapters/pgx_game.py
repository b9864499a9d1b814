"""Pgx's games of two players as `JaxEnv`s."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.envs.adapters.base import Adapted
from canter.envs.adapters.game_trial import HIDDEN
from canter.envs.identity.suites import record_arguments
from canter.envs.jax_env import JaxEnv
from canter.errors import EnvError, unknown_name
from canter.game import BOARD, TURN, game_space
from canter.steps import MASK, Tree

_POKER = ("kuhn_poker", "leduc_holdem")


def adapt_pgx(env: Any) -> Adapted | None:
    if not any(cls.__module__ == "pgx.core" and cls.__name__ == "Env" for cls in type(env).__mro__):
        return None
    game = PgxGame(env)
    return Adapted(game.name, jax_env=game)


def pgx_named(name: str) -> Any:
    import pgx

    if name not in pgx.available_envs():
        raise EnvError(str(unknown_name("Pgx game", name, pgx.available_envs())))
    return functools.partial(_make, name)


def _make(name: str) -> Any:
    import pgx

    record_arguments(env := pgx.make(name), {}, {})
    return env


class PgxGame(JaxEnv):
    """A Pgx game as a `JaxEnv`. The state is Pgx's state and the id of the player who started, who has seat 0."""

    key_impl = "philox4x32"

    def __init__(self, env: Any) -> None:
        self._env, self.name = env, f"pgx/{env.id}"
        if env.num_players != 2:
            raise EnvError(f"Of Pgx's games, Canter plays those for two players. {self.name} has {env.num_players}.")
        if env.id in _POKER:
            raise EnvError(f"In {self.name}, {HIDDEN}")
        start = jax.eval_shape(env.init, jax.random.key(0))
        board, (n_moves,) = start.observation, start.legal_action_mask.shape
        dtype: Any = board.dtype
        seen = spaces.Box(0, 1, board.shape, dtype) if dtype.kind == "b" else spaces.Box(-np.inf, np.inf, board.shape)
        self.observation_space = game_space({BOARD: seen, MASK: spaces.MultiBinary(n_moves)})
        self.action_space = spaces.Discrete(n_moves)

    def reset(self, key: jax.Array) -> tuple[Tree, Tree]:
        position = self._env.init(key)
        return (position, position.current_player), self._observed(position, position.current_player)

    def step(self, key: jax.Array, state: Tree, action: Tree) -> tuple[Any, ...]:
        position, starter = self._env.step(state[0], action, key), state[1]
        obs = self._observed(position, starter)
        return (position, starter), obs, position.rewards[starter], position.terminated, position.truncated

    def render(self, state: Tree) -> np.ndarray:
        raise EnvError("Pgx draws only SVG. Leave out --video to print the game.")

    def _observed(self, position: Any, starter: jax.Array) -> dict[str, jax.Array]:
        seat = (position.current_player != starter).astype(jnp.int32)
        return {BOARD: position.observation, MASK: position.legal_action_mask.astype(jnp.int8), TURN: seat}

"""Plays random games in a PettingZoo turn-based env, to find properties that its spaces do not declare."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import spaces

from canter.envs.values import BadValue
from canter.errors import EnvError
from canter.game import TURN
from canter.spaces import MASK, leaves

if TYPE_CHECKING:
    from canter.envs.adapters.pettingzoo_turns import GameEnv

HIDDEN = (
    "a player knows something that the other cannot see. Good play then mixes its moves at random, and self_play "
    "learns one best move for each position, so it needs a game in which both players see everything."
)
_GAMES, _MOVES, _LONGEST = 200, 2000, 500
_REPEATS = 10  # Chance pays one reward so often, and then another as often, twice in a million.


class _Turn(NamedTuple):
    """One move of a trial game.

    `board` is what the mover saw, and `waiting` what the other player saw, if anything. `position` is a hash of the
    board and the mask. `reward` is the mover's. `after` identifies the next position, and is None if the game was over.
    """

    seat: int
    board: np.ndarray
    waiting: np.ndarray | None
    position: int
    action: int
    reward: float
    after: Any
    is_cut: bool


class Trial:
    """Random games in `env`. Raises if the game is not zero-sum, has inconsistent rewards or hides information."""

    def __init__(self, env: "GameEnv") -> None:
        self._env, self._rng = env, np.random.default_rng(0)
        assert isinstance(env.observation_space, spaces.Dict)
        self._parts = {name: space for name, space in env.observation_space.items() if name not in (TURN, MASK)}
        self._games: list[list[_Turn]] = []
        while len(self._games) < _GAMES and sum(map(len, self._games)) < _MOVES:
            self._games.append(self._play(seed=len(self._games)))
        self._turns = [turn for game in self._games for turn in game]
        if self._waiting_sees_more():
            raise EnvError(f"In {env.name}, {HIDDEN}")
        if self._hides_moves():
            raise EnvError(f"In {env.name}, a reward depends on a move that no observation showed, so {HIDDEN}")

    def needs_seat(self) -> bool:
        """Whether a player must be told its seat, because its observation does not show which side it is on."""
        outcomes: dict[Any, tuple[set[Any], set[Any]]] = defaultdict(lambda: (set(), set()))
        for turn in self._turns:
            if not turn.is_cut:
                outcomes[turn.position, turn.action][turn.seat].add((turn.reward, turn.after))
        shared = [by_seat for by_seat in outcomes.values() if all(by_seat)]
        is_chancy = any(len(found) > 1 for by_seat in outcomes.values() for found in by_seat)
        if not is_chancy and any(first != second for first, second in shared):
            return True
        seats, boards = np.array([x.seat for x in self._turns]), np.array([x.board for x in self._turns])
        # An entry that is the same for every mover, such as "it is my turn", tells it nothing.
        if (self._differing_views() & (boards != boards[0]).any(axis=0)).any():
            return False  # Each sees the game from its own side.
        first, second = boards[seats == 0], boards[seats == 1]
        if not len(first) or not len(second) or ((first.min(0) > second.max(0)) | (first.max(0) < second.min(0))).any():
            return False  # An entry says whose turn it is.
        # As in Nim, moves may do the same for whoever makes them, which only those that pay can show.
        return is_chancy or not any(reward for first, _ in shared for reward, _ in first)

    def _differing_views(self) -> np.ndarray:
        """The entries that the players ever see differently. A view that has not changed may just be out of date."""
        differing = np.zeros(len(self._turns[0].board), bool)
        for game in self._games:
            seen: dict[int, np.ndarray] = {}
            for turn in game:
                if turn.waiting is not None:
                    if not np.array_equal(seen.get(1 - turn.seat, turn.waiting), turn.waiting):
                        differing |= turn.waiting != turn.board
                    seen[1 - turn.seat] = turn.waiting
                seen[turn.seat] = turn.board
        return differing

    def _waiting_sees_more(self) -> bool:
        """Whether the waiting player has private information.

        That is so if its view differs between games that were the same up to its own last move, and have looked the
        same to the mover since.
        """
        views: dict[int, bytes] = {}
        for game in self._games:
            past = 0
            for before, turn in zip([None, *game], game, strict=False):
                own_move = before.action if before and before.seat == turn.seat else None
                past = hash((past, own_move, turn.seat, turn.position))
                if turn.waiting is not None and views.setdefault(past, view := turn.waiting.tobytes()) != view:
                    return True
                past = hash((past, before and before.action))
        return False

    def _hides_moves(self) -> bool:
        """Whether the reward for a move in one position depends on the opponent's previous, unseen move."""
        paid: dict[Any, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for game in self._games:
            for before, turn in itertools.pairwise(game):
                if before.seat != turn.seat:
                    paid[turn.seat, turn.position, turn.action][before.action].append(turn.reward)
        certain = ({x[0] for x in by.values() if len(x) >= _REPEATS and len(set(x)) == 1} for by in paid.values())
        return any(len(rewards) > 1 for rewards in certain)

    def _play(self, seed: int) -> list[_Turn]:
        env, turns, at_last_move = self._env, list[_Turn](), [0.0, 0.0]
        obs, space = env.reset(seed=seed)[0], env.action_space
        while len(turns) < _LONGEST:
            seat, board, shown = obs[TURN], self._numbers(obs), env.shown_to_waiting()
            waiting = self._numbers(shown) if shown.keys() >= self._parts.keys() else None
            if not len(legal := np.flatnonzero(obs.get(MASK, np.ones(space.n)))):
                raise BadValue("its action mask leaves no legal move, but the game has not ended.")
            action, at_last_move[seat] = int(space.start + self._rng.choice(legal)), env.totals[seat]
            obs, reward, terminated, truncated, _ = env.step(action)
            self._check_payment(at_last_move)
            position = hash((board.tobytes(), legal.tobytes()))
            after = None if terminated else (hash(self._numbers(obs).tobytes()), obs[TURN] == seat)
            turns.append(_Turn(seat, board, waiting, position, action, -reward if seat else reward, after, truncated))
            if terminated or truncated:
                break
        return turns

    def _check_payment(self, at_last_move: list[float]) -> None:
        """Check that `last()` agrees with `rewards`, which training reads.

        It is harmless if `last()` never accumulates the rewards, or never restarts its sum.
        """
        seat, told = self._env.told()
        total = self._env.totals[seat]
        due, rounding = total - at_last_move[seat], 1e-5 * self._env.paid
        if told and not any(math.isclose(told, x, abs_tol=rounding) for x in (due, total)):
            raise BadValue(
                f"last() gave a player {told:g}, but its `rewards` since it last moved came to {due:g}. In each step, "
                "clear self.rewards, put that step's rewards there, and call self._accumulate_rewards()."
            )

    def _numbers(self, obs: Mapping[str, Any]) -> np.ndarray:
        parts = [x for name, space in self._parts.items() for _, x in leaves(space, obs[name])]
        return np.concatenate([np.zeros(0), *map(np.ravel, parts)], dtype=np.float32)

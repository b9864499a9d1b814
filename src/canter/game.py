"""The format in which a two-player turn-based game becomes an ordinary env, whose step is one move.

An observation is a Dict of what the player to move sees, any action mask, and that player's seat, 0 or 1, as `TURN`. No
network reads `TURN`. If the other entries do not reveal which player is moving, the seat is repeated as `SEAT`, which
networks do read. A reward is always seat 0's, whoever moved, and seat 1's reward is its negative.
"""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces
from gymnasium.spaces import Space

TURN, SEAT, BOARD = "seat_to_move", "seat", "observation"


def is_game(observation_space: Space) -> bool:
    return isinstance(observation_space, spaces.Dict) and TURN in observation_space.spaces


def game_space(entries: Mapping[str, Space]) -> spaces.Dict:
    return spaces.Dict({**entries, TURN: spaces.Discrete(2)})


def seen_entries(observation_space: Space) -> list[str]:
    """The names of the entries that a player observes."""
    assert isinstance(observation_space, spaces.Dict)
    return [name for name in observation_space.spaces if name != TURN]


def as_seen(obs: Mapping[str, Any]) -> Any:
    """The observation that a player gets: a dict, unless the game gives one array and no mask."""
    seen = {name: value for name, value in obs.items() if name != TURN}
    return seen[BOARD] if seen.keys() == {BOARD} else seen

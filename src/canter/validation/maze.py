"""A maze, and a dataset in which no episode goes from the start to the goal, so that episodes must be stitched."""

import itertools
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from canter.data.by_episode import Episode

MAZE_ID, DISCRETE_MAZE_ID = "canter/Maze-v0", "canter/DiscreteMaze-v0"
_PLAN = (
    "#######",
    "#...#.#",
    "#.#.#.#",
    "#.#...#",
    "#...#.#",
    "#######",
)
_IS_FREE = np.array([[mark == "." for mark in row] for row in _PLAN])
START, GOAL = (1, 1), (1, 5)
_MOVES = np.array([[-1, 0], [0, 1], [1, 0], [0, -1]])
_STRIDE, _PIECE_CELLS, _PIECE_STEPS = 0.3, 3, 40

Cell = tuple[int, int]


class Maze(gymnasium.Env):
    """A point moves by its action, or one of four ways. The goal is eight cells off, and pays 100."""

    def __init__(self, is_discrete: bool) -> None:
        self.observation_space = spaces.Box(0, 7, (2,))
        self.action_space: Any = spaces.Discrete(4) if is_discrete else spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.place = (options or {}).get("cell", START) + self.np_random.uniform(0.2, 0.8, 2)
        return self.place.astype(np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        move = _STRIDE * (np.clip(action, -1, 1) if np.ndim(action) else _MOVES[action])
        for along_one_axis in np.diag(move):  # So it slides along a wall.
            if _IS_FREE[_cell(self.place + along_one_axis)]:
                self.place = self.place + along_one_axis
        has_arrived = _cell(self.place) == GOAL
        return self.place.astype(np.float32), 100.0 * has_arrived, has_arrived, False, {}


def maze_pieces(env: gymnasium.Env, n_episodes: int, seed: int) -> Iterator[Episode]:
    """Noisy walks of at most three cells, from anywhere to anywhere. Continuous ones are at half speed."""
    rng = np.random.default_rng(seed)
    maze: Any = env.unwrapped
    routes = [route for cell in np.argwhere(_IS_FREE) for route in _routes([_cell(cell)]) if route[0] != GOAL]
    for index in range(n_episodes):
        cell, *ahead = routes[rng.integers(len(routes))]
        seen, terminated = [env.reset(seed=seed + index, options={"cell": cell})[0]], False
        taken: list[Any] = []
        paid = []
        while ahead and len(taken) < _PIECE_STEPS and not terminated:
            way = np.add(ahead[0], 0.5) - maze.place
            if isinstance(env.action_space, spaces.Discrete):
                taken.append(rng.integers(4) if rng.random() < 0.2 else (_MOVES @ way).argmax())
            else:
                taken.append(np.clip(rng.normal(0.5 * way / np.hypot(*way), 0.2), -1, 1).astype(np.float32))
            obs, reward, terminated, _, _ = env.step(taken[-1])
            seen.append(obs)
            paid.append(reward)
            if np.abs(np.add(ahead[0], 0.5) - maze.place).max() < _STRIDE:
                ahead.pop(0)
        yield Episode(np.array(seen), np.array(taken), np.array(paid), terminated)


def _cell(place: np.ndarray) -> Cell:
    return int(place[0]), int(place[1])


def _routes(so_far: list[Cell]) -> Iterator[list[Cell]]:
    for cell in map(_cell, so_far[-1] + _MOVES):
        if _IS_FREE[cell] and cell not in so_far:
            route = [*so_far, cell]
            yield from itertools.chain([route], _routes(route) if len(route) <= _PIECE_CELLS else ())


for _id in (MAZE_ID, DISCRETE_MAZE_ID):
    gymnasium.register(_id, f"{__name__}:Maze", max_episode_steps=150, kwargs={"is_discrete": _id == DISCRETE_MAZE_ID})

"""Playing whole episodes from the host: the loop under evaluation, recording, video and a world model's predictions."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from canter.envs.returns import true_ends
from canter.envs.vec_env import HostEnvs, VecStep, say_when
from canter.errors import EnvError
from canter.steps import Tree


class Player(Protocol):
    """What chooses the actions, such as a `Policy`."""

    def reset(self) -> None: ...

    def act_on_whole(self, obs: Tree, reward: np.ndarray, /) -> Tree: ...


class Move(NamedTuple):
    """One step of every env. `counted` marks the round's episodes that it is part of."""

    obs: Tree
    actions: Tree
    step: VecStep
    counted: np.ndarray


class Round:
    """One episode in each of the first `n_episodes` envs. Making it resets them, and `moves` plays it.

    `returns`, `lengths`, `infos` and `cut_off`, which marks those stopped at `max_steps`, have an entry for each.
    """

    def __init__(self, player: Player, envs: HostEnvs, n_episodes: int, seed: int, max_steps: int) -> None:
        self._player, self._envs, self._max_steps = player, envs, max_steps
        self.n_episodes = n_episodes
        self.returns = np.zeros(n_episodes)
        self.lengths = np.zeros(n_episodes, int)
        self.cut_off = np.zeros(n_episodes, bool)
        self.infos: list[dict[str, float]] = [{}] * n_episodes
        player.reset()
        self._first_obs = envs.reset_all(seed)

    def moves(self) -> Iterator[Move]:
        envs, n = self._envs, self.n_episodes
        obs, rewards, playing = self._first_obs, np.zeros(envs.n_envs), np.ones(n, bool)
        n_moves = 0
        while np.count_nonzero(playing):
            resetting = envs.resetting
            counted = playing if resetting is None else playing & ~resetting[:n]
            actions = self._player.act_on_whole(obs, rewards)
            try:
                step = envs.step(actions)
            except EnvError as error:
                say_when(error, f"step {self.lengths.max() + 1:,} of an episode played outside training")
                raise
            np.add(self.returns, step.rewards[:n], out=self.returns, where=counted)
            self.lengths += counted
            if np.count_nonzero(dones := step.dones):
                over = true_ends(step.recorded, dones[:n] & counted, self.returns)
                playing = playing & ~over
                for index in np.flatnonzero(over).tolist():
                    self.infos[index] = step.reported.get(index, {})
            if (n_moves := n_moves + 1) >= self._max_steps:
                for index in np.flatnonzero(playing & (self.lengths >= self._max_steps)).tolist():
                    self.cut_off[index], self.infos[index] = True, step.reported.get(index, {})
                playing = playing & ~self.cut_off
            yield Move(obs, actions, step, counted)
            obs, rewards = step.obs, step.rewards


def rounds(player: Player, envs: HostEnvs, n_episodes: int, seed: int, max_steps: int) -> Iterator[Round]:
    """The rounds that together play the episodes of an evaluation.

    Episode i starts from `seed + i`. Each env plays one episode in each round, so short ones gain no weight.
    """
    return (Round(player, envs, *share, max_steps) for share in shares(n_episodes, envs.n_envs, seed))


def shares(n_episodes: int, n_envs: int, seed: int) -> Iterator[tuple[int, int]]:
    """Each round's number of episodes, and its seed."""
    return ((min(n_envs, n_episodes - done), seed + done) for done in range(0, n_episodes, n_envs))

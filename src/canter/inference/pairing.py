"""A policy and its opponent as one player of turn-based games."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from canter.envs.vec_env import describe_error
from canter.errors import DimensionMismatch, InvalidHyperparameter, RlError
from canter.game import TURN, as_seen, is_game, seen_entries
from canter.inference.matches import read_opponent
from canter.inference.playing import Player
from canter.inference.policy import Inference, Policy
from canter.sides import RANDOM
from canter.spaces import leaves
from canter.steps import Spec, Tree

Opponent: TypeAlias = Policy | Callable[[Any], Any] | None
"""None plays at random."""


def opponent_for(given: Any, spec: Spec, deterministic: bool, seed: int) -> Opponent:
    """From None, or whatever `read_opponent` takes."""
    found = read_opponent(RANDOM if given is None else given)
    if isinstance(found, Inference):
        return _rival_policy(found, spec, deterministic, (seed, 5))
    return found if callable(found) else None


def _rival_policy(rival: Inference, spec: Spec, deterministic: bool, seed: tuple[int, ...]) -> Policy:
    """That of another run, if it plays a game of the same shapes."""

    def form(spec: Spec) -> Any:
        shapes = [leaf.shape for (leaf,) in leaves(spec.observation_space)]
        return sorted(seen_entries(spec.observation_space)), shapes, spec.action_space

    if not is_game(rival.spec.observation_space):
        raise InvalidHyperparameter(f"The opponent was trained by {rival.learner.algorithm.name}, and plays no game.")
    if form(rival.spec) != form(spec):
        theirs, ours = (f"{x.observation_space} and {x.action_space}" for x in (rival.spec, spec))
        raise DimensionMismatch(f"The opponent was made for a game with {theirs}, but this one has {ours}.")
    return Policy(rival, deterministic, seed, copy=False)


class Pairing:
    """A policy and its opponent, acting as one player.

    The policy has seat 0 in the even games and seat 1 in the odd ones, and each such pair shares its random opening.

    `moves` has, for each game, every step that its env took in that round, as `(hash of the position, action)`.
    """

    def __init__(self, spec: Spec, policy: Player, opponent: Opponent, seed: int, opening: int) -> None:
        self._spec, self._policy, self._opponent = spec, policy, opponent
        self._seed, self._opening = seed, opening
        self.moves: list[list[tuple[int, int]]] = []
        self.may_repeat = opponent is not None and not opening

    def reset(self) -> None:
        self._games = range(0)

    def _start(self, n_envs: int) -> None:
        self._games = range(len(self.moves), len(self.moves) + n_envs)
        self.moves += [[] for _ in self._games]
        self._openings = [np.random.default_rng([self._seed, game // 2, 1]) for game in self._games]
        self._dice = [np.random.default_rng([self._seed, game, 2]) for game in self._games]

    def act_on_whole(self, obs: Tree, reward: np.ndarray) -> np.ndarray:
        if not self._games:
            self._start(len(reward))
        actions, mask = self._policy.act_on_whole(obs, reward), self._spec.action_mask(obs)
        legal = np.ones((len(reward), *self._spec.action_choices), bool) if mask is None else mask
        options = self._spec.decode_action(np.arange(*self._spec.action_choices))
        theirs = self._opponent.act_on_whole(obs, 0.0) if isinstance(self._opponent, Policy) else None
        parts = jax.tree.leaves(obs)
        for env, game in enumerate(self._games):
            if len(self.moves[game]) < self._opening:
                actions[env] = self._openings[env].choice(options[legal[env]])
            elif obs[TURN][env] != game % 2:
                actions[env] = self._reply(obs, env, options[legal[env]]) if theirs is None else theirs[env]
            self.moves[game].append((hash(b"".join(x[env].tobytes() for x in parts)), int(actions[env])))
        return actions

    def _reply(self, obs: Tree, env: int, legal: np.ndarray) -> int:
        if not callable(self._opponent):
            return self._dice[env].choice(legal)
        try:
            reply = self._opponent(as_seen(jax.tree.map(lambda x: x[env].copy(), obs)))
        except Exception as error:
            raise RlError(f"The opponent failed: {describe_error(error)}") from error
        try:
            if (move := operator.index(reply)) in legal:
                return move
        except TypeError:
            pass
        raise InvalidHyperparameter(f"The opponent played {reply!r}, but the legal moves were {legal.tolist()}.")

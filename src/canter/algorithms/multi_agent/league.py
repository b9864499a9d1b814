"""The earlier versions of a self-play policy, and its Elo rating from games against them and against random play."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.algorithms.base import Metrics
from canter.networks import QNetwork
from canter.stored import stored_as

_ELO = 400 / math.log(10)
_REMEMBERED_GAMES = 500
_FIRST_JOINS, _GROWTH = 4, 1.5


@stored_as("rating", "ratings", "games", "points", "updates", "next_join", "joined")
class Standings(NamedTuple):
    """Opponent 0 is random play, whose rating is 0, and opponent i is the pool's member i - 1.

    `games` and `points` are of recent games against each. A member keeps the rating that it joined with.
    """

    rating: jax.Array
    ratings: jax.Array
    games: jax.Array
    points: jax.Array
    updates: jax.Array
    next_join: jax.Array
    joined: jax.Array

    @classmethod
    def start(cls, pool_size: int) -> "Standings":
        zeros = jnp.zeros(pool_size + 1, jnp.float32)
        return cls(jnp.float32(0), zeros, zeros, zeros, jnp.int32(0), jnp.int32(_FIRST_JOINS), jnp.int32(0))

    @property
    def n_opponents(self) -> jax.Array:
        return jnp.minimum(self.joined + 1, len(self.ratings))

    def after(self, opponents: jax.Array, points: jax.Array) -> "Standings":
        """With games that gave the player `points` of 0, 0.5 or 1. An opponent of -1 stands for no game.

        The rating is the one whose expected points are those won, with one draw against random play to keep it finite.
        """
        met = jax.nn.one_hot(opponents.ravel(), len(self.ratings), dtype=jnp.float32)
        kept = jnp.exp(-met.sum() / _REMEMBERED_GAMES)
        games, won = kept * self.games + met.sum(0), kept * self.points + (met * points.reshape(-1, 1)).sum(0)
        weights = games.at[0].add(1)

        def newton_step(_: int, rating: jax.Array) -> jax.Array:
            expected = jax.nn.sigmoid((rating - self.ratings) / _ELO)
            surplus, slope = won.sum() + 0.5 - (weights * expected).sum(), (weights * expected * (1 - expected)).sum()
            return rating + _ELO * jnp.clip(surplus / (slope + 1e-6), -1, 1)

        return self._replace(rating=jax.lax.fori_loop(0, 12, newton_step, self.rating), games=games, points=won)

    def standard_error(self) -> float:
        """That of `rating`, if no game were drawn. It is worked out on the host."""
        rating, ratings, games = jax.device_get((self.rating, self.ratings, self.games))
        expected = (1 + np.tanh((np.float64(rating) - ratings) / _ELO / 2)) / 2
        weights = games + (np.arange(len(games)) == 0)
        return _ELO / math.sqrt((weights * expected * (1 - expected)).sum() + 1e-6)

    def metrics(self) -> Metrics:
        def share(points: jax.Array, games: jax.Array) -> jax.Array:
            return jnp.where(games > 0, points / jnp.maximum(games, 1e-9), 0.5)

        return {
            "rating": self.rating,
            "score_vs_random": share(self.points[0], self.games[0]),
            "score_vs_pool": share(self.points[1:].sum(), self.games[1:].sum()),
        }


@stored_as("q", "pool", "standings")
class League(NamedTuple):
    """The policy that is being trained, and a pool of its earlier versions."""

    q: QNetwork
    pool: tuple[QNetwork, ...]
    standings: Standings

    def after_update(self) -> "League":
        """The player takes the oldest member's place whenever training has grown by half, so the pool spans the run."""
        old = self.standings._replace(updates=self.standings.updates + 1)
        joins = old.updates >= old.next_join
        is_taken = joins & (jnp.arange(len(old.ratings)) == 1 + old.joined % max(len(self.pool), 1))
        pool = tuple(
            jax.tree.map(lambda new, held, place=place: jnp.where(is_taken[place], new, held), self.q, member)
            for place, member in enumerate(self.pool, start=1)
        )
        standings = old._replace(
            ratings=jnp.where(is_taken, old.rating, old.ratings),
            games=jnp.where(is_taken, 0, old.games),
            points=jnp.where(is_taken, 0, old.points),
            next_join=jnp.where(joins, (old.updates.astype(jnp.float32) * _GROWTH).astype(jnp.int32), old.next_join),
            joined=old.joined + joins.astype(jnp.int32),
        )
        return League(self.q, pool, standings)

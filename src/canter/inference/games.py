"""Scoring a policy in a turn-based game, from both seats."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from canter.envs.vec_env import HostEnvs
from canter.inference.evaluation import Evaluation, evaluate
from canter.inference.matches import Compiler, Limits, Match, own_policy
from canter.inference.pairing import Pairing, opponent_for
from canter.inference.policy import Inference, Policy
from canter.training.best_rating import Score, rating_of

_ROUNDING = 1e-6


@dataclass(frozen=True, eq=False, kw_only=True)
class GameEvaluation(Evaluation):
    """The result of evaluating a policy in a turn-based game.

    Returns are the policy's own, and a game is won if that is above 0. `seats` and `moves` have an entry for each.

    `by_seat` has the three rates for seat 0 and for seat 1. `n_distinct` counts the games that differ from each other.
    `rating` is the policy's Elo rating from its games in training, whoever the opponent is here, and
    `rating_margin` is 1.5 of its standard errors.
    """

    win_rate: float
    draw_rate: float
    loss_rate: float
    n_distinct: int
    rating: float
    rating_margin: float
    by_seat: dict[int, dict[str, float]] = field(repr=False)
    seats: np.ndarray = field(repr=False)
    moves: list[list[int]] = field(repr=False)

    @property
    def score(self) -> float:
        """The rating, since a few games against one weak opponent soon stop telling policies apart."""
        return self.mean_reward if math.isnan(self.rating) else self.rating

    @property
    def _score(self) -> Score:
        return Score(self.score, 0.0 if math.isnan(self.rating) else self.rating_margin)

    def as_metrics(self, *prefixes: str) -> dict[str, float]:
        rates = {"_".join(filter(None, (*prefixes, name))): rate for name, rate in _rates(self.returns).items()}
        return super().as_metrics(*prefixes) | rates


class GameMatch(Match):
    """A policy against an opponent in a turn-based game.

    Two networks would repeat one game, so by default they get an opening.

    A function gets none, since a random opening may already be lost against perfect play.
    """

    player: Pairing

    def __init__(self, own: Inference, opponent: Any, opening: int | None, deterministic: bool, seed: int) -> None:
        other, self._learner = opponent_for(opponent, own.spec, deterministic, seed), own.learner
        if opening is None:
            opening = 2 if deterministic and isinstance(other, Policy) else 0
        self.player = Pairing(own.spec, own_policy(own, deterministic, seed), other, seed, opening)

    def own_return(self, episode: int, total: float) -> float:
        return 0.0 - total if episode % 2 else total

    def evaluate(self, envs: HostEnvs, limits: Limits, compiler: Compiler) -> Evaluation:
        return evaluate_game(self.player, envs, *limits, *rating_of(self._learner))


def evaluate_game(
    pairing: Pairing,
    envs: HostEnvs,
    n_games: int,
    seed: int,
    max_steps: int | None,
    progress: bool | None,
    info_keys: Sequence[str],
    rating: float,
    rating_margin: float = 0.0,
) -> GameEvaluation:
    """Play games from both seats, and summarize them.

    If neither player varies its moves, so that every game from a seat is the same, each of the two counts once.
    """
    played = evaluate(pairing, None, envs, n_games, seed, max_steps, progress, info_keys)
    games = [tuple(moves[:length]) for moves, length in zip(pairing.moves, played.lengths, strict=False)]
    n_distinct, n = len({(index % 2, game) for index, game in enumerate(games)}), played.n_episodes
    if pairing.may_repeat and n_distinct == 2 < n:
        warnings.warn(
            f"Neither player varied its moves, so the {n:,} games were one from each seat, and count as 2. For more, "
            "start each with random moves: opening_moves=2 in Python, or --opening-moves 2 on the command line.",
            stacklevel=4,
        )
        n = 2
    seats, lengths = np.arange(n) % 2, played.lengths[:n]
    returns = np.where(seats, -played.returns[:n], played.returns[:n]) + 0.0
    found: dict[str, Any] = {"returns": returns, "lengths": lengths}
    found |= {"infos": {key: x[:n] for key, x in played.infos.items()}}
    found |= {"mean_reward": float(returns.mean()), "std_reward": float(returns.std())}
    found |= {"min_reward": float(returns.min()), "max_reward": float(returns.max())}
    found |= {"mean_length": float(lengths.mean()), "n_episodes": n}
    found |= {"n_cut_off": round(played.n_cut_off * n / played.n_episodes)}
    found |= _rates(returns)
    return GameEvaluation(
        **vars(played) | found,
        n_distinct=n_distinct,
        rating=rating,
        rating_margin=rating_margin,
        by_seat={seat: _rates(returns[seat::2]) for seat in range(min(n, 2))},
        seats=seats,
        moves=[[action for _, action in game] for game in games[:n]],
    )


def outcomes(returns: Any) -> np.ndarray:
    """1 for a win, and -1 for a loss. Rewards that cancel may leave a little rounding, and that is a draw."""
    return np.where(np.abs(returns) > _ROUNDING, np.sign(returns), 0).astype(int)


def _rates(returns: np.ndarray) -> dict[str, float]:
    signs = outcomes(returns)
    return {f"{name}_rate": float((signs == sign).mean()) for name, sign in (("win", 1), ("draw", 0), ("loss", -1))}

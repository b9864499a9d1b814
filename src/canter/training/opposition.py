"""Telling from episodes' returns that agents who are trained as one team are opposed."""

import itertools
import json
import math
import re
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from canter.algorithms import QMIX, Algorithm
from canter.sides import Lineup
from canter.team import AGENT_RETURN
from canter.training.checkpoint.file import Header
from canter.training.episodes import EpisodeLog

LEAST_EPISODES, _MOST_EPISODES = 5, 1000
_LEAST_PAID = 50
_STANDARD_ERRORS = 5
"""Many pairs are looked at many times, so a correlation must be far from chance."""
_LEAST_FOR_MEANS, _ERRORS_OF_MEANS = 20, 3
_EARLY_STEPS = 100_000


class Opposition:
    """Looks for opposed agents in episodes that have any reward, and keeps what it finds in `record.opposed`.

    It stops once it has seen many, and each agent has been paid in some: a hunter may first have to learn to catch.
    It `is_in_doubt` while those are too few to judge, but look opposed.
    """

    def __init__(self) -> None:
        self._episodes: deque[Mapping[str, float]] = deque(maxlen=_MOST_EPISODES)
        self._count = self._judged = self._paid = self._unpaid = 0
        self.is_in_doubt = False

    def look(self, record: Header, log: EpisodeLog, lineup: Lineup, algorithm: Algorithm) -> None:
        if record.opposed is None or record.opposed:
            return
        new, self._count = itertools.islice(reversed(log.infos), max(0, log.count - self._count)), log.count
        whole = [x for x in new if all(k in x for k in lineup.keys)]
        paid = [x for x in whole if any(x[k] for k in lineup.keys)]
        self._episodes += paid
        self._paid, self._unpaid = self._paid + len(paid), self._unpaid + len(whole) - len(paid)
        if self._paid <= 1.1 * self._judged:
            return
        self._judged, episodes = self._paid, self._episodes
        found = opposed_agents(episodes, lineup, algorithm, self._unpaid * len(episodes) // self._paid)
        self.is_in_doubt = self._paid < LEAST_EPISODES and bool(opposed_agents(episodes, lineup, algorithm, least=1))
        all_were_paid = all(sum(x[key] != 0 for x in episodes) >= _LEAST_PAID for key in lineup.keys)
        record.opposed = found or (None if self._paid >= _MOST_EPISODES and all_were_paid else [])


def opposed_agents(
    episodes: Sequence[Mapping[str, float]],
    lineup: Lineup,
    algorithm: Algorithm,
    n_unpaid: int = 0,
    least: int = LEAST_EPISODES,
) -> list[str]:
    """Two of one team, if one gains where the other loses. If the user made them a team, their returns must cancel.

    It takes at `least` that many episodes that pay the team anything.
    """
    for team in [side.team for side in lineup.learners] if lineup.sides else [lineup.team]:
        names = [str(name) for name in team.names]
        returns = np.array([[x[AGENT_RETURN + name] for name in names] for x in episodes]).reshape(-1, len(names))
        returns = returns[returns.any(axis=1)]
        if len(names) < 2 or len(returns) < least:
            continue
        if (np.abs(returns.sum(axis=1)) <= 1e-4 * np.abs(returns).sum(axis=1)).all():
            return [names[returns[0].argmax()], names[returns[0].argmin()]]
        if _is_declared(algorithm):
            continue
        if found := _winner_and_loser(names, returns):
            return found
        # Without the episodes that paid nobody, one agent's 0 would mean another's gain, however independent they are.
        returns = np.pad(returns, ((0, len(episodes) - len(returns) + n_unpaid), (0, 0)))
        correlations = _rank_correlations(returns)
        if correlations.min() * math.sqrt(len(returns) - 1) < -_STANDARD_ERRORS:
            return [names[place] for place in divmod(int(correlations.argmin()), len(names))]
    return []


def _is_declared(algorithm: Algorithm) -> bool:
    return bool(getattr(algorithm, "teams", None) or getattr(algorithm, "shared_reward", False))


def _kind(name: str) -> str:
    """PettingZoo numbers the agents of a kind, as in `adversary_0`."""
    return re.sub(r"[_-]?\d+$", "", name)


def _winner_and_loser(names: Sequence[str], returns: np.ndarray) -> list[str]:
    """Two of unlike kinds, if one clearly gains on average and the other clearly loses; or if one only ever gains, the
    other only loses, and some episode did both.

    Rare catches show so at once, where the prey's other penalties would drown a correlation.
    """
    gains, losses, n = returns > 0, returns < 0, len(returns)
    both = (gains & ~losses.any(axis=0)).T @ (losses & ~gains.any(axis=0))
    if n >= _LEAST_FOR_MEANS:
        means, margins = returns.mean(axis=0), _ERRORS_OF_MEANS * returns.std(axis=0) / math.sqrt(n - 1)
        both |= np.outer(means > margins, means < -margins)
    return next(([names[i], names[j]] for i, j in np.argwhere(both) if _kind(names[i]) != _kind(names[j])), [])


def _rank_correlations(returns: np.ndarray) -> np.ndarray:
    """Spearman's, which one huge return cannot sway. An agent whose return never varies has 0."""
    pairs = zip(np.sort(returns, axis=0).T, returns.T, strict=True)
    ranks = np.array([np.searchsorted(ordered, x) + np.searchsorted(ordered, x, "right") for ordered, x in pairs])
    centred = ranks - ranks.mean(axis=1, keepdims=True)
    units = centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-12)
    return units @ units.T


def is_refused(algorithm: Algorithm, step: int) -> bool:
    """Whether a run with opposed agents must stop. Otherwise each learns from its own rewards, and there is no mean.

    That is left to a run that made them one team on purpose, or that has too much to lose by starting again.
    """
    learns_their_mean = isinstance(algorithm, QMIX) or getattr(algorithm, "shared_reward", False)
    return learns_their_mean or (not _is_declared(algorithm) and step <= _EARLY_STEPS)


def advice_on(opposed: Sequence[str], algorithm: Algorithm, lineup: Lineup) -> str:
    first, second = opposed
    teams = _likely_teams([str(name) for name in lineup.team.names], first, second)
    advice = (
        f"The rewards of {first} and {second} are opposed: one gains where the other loses, so their mean is no score. "
        f"Give each side its own policy and score with the key teams, as in --set 'teams={json.dumps(teams)}'."
    )
    return advice if _is_declared(algorithm) else f'{advice} If their mean is the aim, set teams={{"all": "*"}}.'


def _likely_teams(names: Sequence[str], first: str, second: str) -> dict[str, list[str]]:
    """One for each kind of agent, or else for each agent."""
    teams: dict[str, list[str]] = {}
    for name in names:
        team = _kind(name) if _kind(first) != _kind(second) else name
        teams.setdefault(re.sub(r"[^\w-]", "_", team) or "others", []).append(name)
    patterns = {team: [x for x in names if x.startswith(team)] == own and len(own) > 1 for team, own in teams.items()}
    return {team: [f"{team}*"] if patterns[team] else own for team, own in teams.items()}

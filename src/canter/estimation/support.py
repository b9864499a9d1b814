"""Support: whether the log has the policy's action, or a near one, in a similar state."""

import math

import numpy as np
from gymnasium.spaces import Space

from canter.data.rows import map_rows
from canter.estimation.codes import split, spread_of
from canter.estimation.kernels import relevance, squared_distances
from canter.estimation.log import Log
from canter.steps import Tree

_N_PROBES, _N_COMPARED, _MOST_NEIGHBOURS = 2000, 16_000, 1000
_LEAST_TOLERANCE = 0.25
_BLOCK = 250


class Support:
    """A nearest-neighbour model of the logged actions, at some of the log's states.

    States are alike if they are so in what the logged actions depend on. Real actions are near if they are within
    the distance that 95% of the logged ones are from their own neighbours', or a quarter of their spread.
    """

    def __init__(self, log: Log, space: Space, states: np.ndarray, actions: np.ndarray, rng: np.random.Generator):
        self._space, states = space, states[: len(log)]
        states = states * relevance(states, actions[:, :16], rng)
        self._choices, reals = split(space, log.actions)
        self._spread = spread_of(reals) * math.sqrt(reals.shape[1])
        self._reals = reals / self._spread
        compared = rng.permutation(len(log))[:_N_COMPARED]
        self._probes = compared[:_N_PROBES]
        # Enough to hold a typical choice several times, if the log chose among many.
        shares = np.unique(self._choices[compared], axis=0, return_counts=True)[1] / len(compared)
        wanted = max(math.sqrt(len(compared)), 5 / float(shares @ shares))
        k = max(1, int(min(wanted, len(compared) / 2, _MOST_NEIGHBOURS)))
        episodes, others, found = np.repeat(np.arange(log.n_episodes), log.lengths), states[compared], []
        for probes in np.array_split(self._probes, -(-len(self._probes) // _BLOCK)):
            distances = squared_distances(states[probes], others)
            distances[episodes[probes, None] == episodes[compared]] = np.inf  # They would be too much alike.
            found.append(compared[np.argpartition(distances, k - 1, axis=1)[:, :k]])
        self._neighbours = np.concatenate(found)
        own = self._gaps(log.actions)
        self._tolerance = np.quantile(np.append(own[np.isfinite(own)], 0), 0.95).clip(_LEAST_TOLERANCE)

    def share(self, actions: Tree, visits: np.ndarray) -> float:
        """The supported fraction of a policy's `actions` in the log's states, weighted by its `visits` to each."""
        seen, weights = self._gaps(actions) <= self._tolerance, np.maximum(visits[self._probes], 0)
        return float(np.average(seen, weights=weights if weights.any() else None))

    def _gaps(self, actions: Tree) -> np.ndarray:
        """From the action at each probe to the nearest of its neighbours', or infinity if none has its choices."""
        choices, reals = split(self._space, map_rows(lambda x: x[self._probes], actions))
        gaps = np.zeros(self._neighbours.shape)
        for mine, logged in zip((reals / self._spread).T, self._reals.T, strict=True):
            gaps += np.square(logged[self._neighbours] - mine[:, None])
        for mine, logged in zip(choices.T, self._choices.T, strict=True):
            gaps[logged[self._neighbours] != mine[:, None]] = np.inf
        return np.sqrt(gaps.min(axis=1))

"""Recognizing the episodes that a policy was trained on, which would bias its estimate upward."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from canter.data.dataset import Dataset, fingerprint, held_out_episodes
from canter.data.rows import blocks, named_rows

_MOST_EPISODES = 2**16
_ODD = np.uint64(0x9E3779B97F4A7C15)
_BEGINNING, _LEAST_UNIQUE, _LEAST_IN_ORDER = 8, 0.99, 20


class Marks(NamedTuple):
    """Hashes of a log's first 65,536 episodes, at most 1 MB.

    Where steps do not recur, `steps` are the first and last of the episodes that were trained on, and any episode with
    one of them is such an episode. Where they do, as among a few states and rewards, a fresh log has them too, and only
    their order tells. `beginnings` then has each episode's first steps.

    `split` is the log's fingerprint, its number of episodes, and the percentage and seed that held some out.
    """

    split: np.ndarray
    steps: np.ndarray
    beginnings: np.ndarray

    @classmethod
    def of(cls, dataset: Dataset, percent: int, seed: int) -> "Marks":
        split = np.array([int(fingerprint(dataset), 16), dataset.n_episodes, percent, seed], np.int64)
        lengths = dataset.episode_lengths[:_MOST_EPISODES]
        hashes, ends, steps = _hashes(dataset, lengths.sum()), np.cumsum(lengths), []
        ordered, is_trained = np.sort(hashes), _is_trained(split)[: len(lengths)]
        for marks in (hashes[ends - lengths], hashes[ends - 1]):
            is_unique = np.searchsorted(ordered, marks, "right") - np.searchsorted(ordered, marks) == 1
            steps += [marks[is_unique & is_trained]] * bool(is_unique.mean() >= _LEAST_UNIQUE)
        if steps:
            return cls(split, np.unique(np.concatenate(steps)), hashes[:0].copy())
        return cls(split, hashes[:0].copy(), _beginnings(hashes, lengths))

    def find(self, dataset: Dataset) -> np.ndarray:
        """A flag for each episode that was trained on. If some were and it cannot say which, all are flagged."""
        is_trained, n = _is_trained(self.split), dataset.n_episodes
        if (int(fingerprint(dataset), 16), n) == tuple(self.split[:2]):
            return is_trained
        hashes, lengths = _hashes(dataset, len(dataset)), dataset.episode_lengths
        has_all = len(is_trained) <= _MOST_EPISODES
        if len(self.steps):
            is_marked = self.steps[np.searchsorted(self.steps, hashes) % len(self.steps)] == hashes
            found = np.logical_or.reduceat(is_marked, np.cumsum(lengths) - lengths)
            return found if has_all else np.full(n, found.any())
        theirs, ours = _beginnings(hashes, lengths), self.beginnings
        start = ours.tobytes().find(theirs[:_LEAST_IN_ORDER].tobytes()) // ours.itemsize
        shared = min(n, len(ours) - start)
        if start >= 0 and shared >= _LEAST_IN_ORDER and np.array_equal(theirs[:shared], ours[start:][:shared]):
            return np.pad(is_trained[start:], (0, n))[:n]
        is_held_out = _share_in_order(theirs, ours[~is_trained[: len(ours)]]) == 1
        return np.full(n, not is_held_out and (_follows(theirs, ours) or _follows(ours, theirs)))


def trained_on(marks: Iterable[Marks], dataset: Dataset) -> np.ndarray:
    """A flag for each episode that any of them finds."""
    return np.any([np.zeros(dataset.n_episodes, bool), *(each.find(dataset) for each in marks)], axis=0)


def _is_trained(split: np.ndarray) -> np.ndarray:
    _, n_episodes, percent, seed = split.tolist()
    return ~held_out_episodes(n_episodes, percent / 100, seed)


def _hashes(dataset: Dataset, n_rows: int) -> np.ndarray:
    """Of each step's observation, action and reward, as float32."""
    found = np.zeros(n_rows, np.uint64)
    for _, rows in named_rows("", (dataset.observations, dataset.actions, dataset.rewards)):
        rows = rows[:n_rows].reshape(n_rows, -1)
        powers = np.full(rows.shape[1], _ODD).cumprod()
        for block in blocks(rows):
            bits = (rows[block].astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.uint64)
            found[block] = _mixed(found[block] + _mixed(bits + powers).sum(axis=1))
    return found


def _mixed(bits: np.ndarray) -> np.ndarray:
    for _ in range(2):
        bits = (bits ^ bits >> np.uint64(32)) * _ODD
    return bits


def _beginnings(hashes: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    found, starts = np.zeros(len(lengths), np.uint64), np.cumsum(lengths) - lengths
    for t in range(_BEGINNING):
        running = lengths > t
        found[running] = _mixed(found[running] + hashes[starts[running] + t])
    return found


def _follows(part: np.ndarray, whole: np.ndarray) -> bool:
    """Whether `part` occurs in `whole` in its order, and would not with each few of its episodes in another."""
    if not _LEAST_IN_ORDER <= len(part) <= len(whole) or _share_in_order(part, whole) < 1:
        return False
    places = np.arange(len(part))
    others = (part[np.lexsort((-places, places // size))] for size in (3, 5, 8))
    return all(_share_in_order(other, whole) < 0.9 for other in others)


def _share_in_order(part: np.ndarray, whole: np.ndarray) -> float:
    remaining = iter(whole.tolist())
    return sum(mark in remaining for mark in part.tolist()) / len(part)

"""Aggregates over few seeds, after Agarwal et al. (2021), "Deep RL at the Edge of the Statistical Precipice".

Scores are given as one array of seeds for each task. Tasks count equally, however many seeds each has.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from canter.runs.status import RESAMPLES, central_interval, resample

Scores: TypeAlias = Sequence[np.ndarray]


class Estimate(NamedTuple):
    """A statistic with its confidence interval.

    `interval` is a 95% percentile bootstrap interval, or None if a task has one seed, which shows no spread.
    """

    value: float
    interval: tuple[float, float] | None


def iqm(scores: Scores) -> Estimate:
    """The interquartile mean of all tasks' scores together. Seeds are resampled within each task."""
    rng = np.random.default_rng(0)
    return _estimate(_pooled_iqm(scores), _pooled_iqm([resample(seeds, rng) for seeds in scores]), scores)


def probability_of_improvement(first: Scores, second: Scores) -> Estimate:
    """The chance that a run of `first` beats one of `second` on a task drawn at random. A tie counts as half."""
    rng, values, resampled = np.random.default_rng(0), [], []
    for x, y in zip(first, second, strict=True):
        wins = (x[:, None] > y) + (x[:, None] == y) / 2
        # A resample only changes how often each seed counts, so no comparison need be made again.
        x_shares, y_shares = (rng.multinomial(n, np.full(n, 1 / n), RESAMPLES) / n for n in wins.shape)
        values.append(wins.mean())
        resampled.append((x_shares @ wins * y_shares).sum(axis=1))
    return _estimate(np.mean(values), np.mean(resampled, axis=0), [*first, *second])


def _pooled_iqm(scores: Scores) -> np.ndarray:
    pooled = np.concatenate(scores, axis=-1)
    weights = np.concatenate([np.full(x.shape[-1], 1 / x.shape[-1] / len(scores)) for x in scores])
    order, cut = pooled.argsort(axis=-1), len(weights) // 4 / len(weights)
    kept = np.diff(np.clip(weights[order].cumsum(axis=-1), cut, 1 - cut), prepend=cut, axis=-1)
    return np.average(np.take_along_axis(pooled, order, axis=-1), axis=-1, weights=kept)


def _estimate(value: np.ndarray | np.floating, resampled: np.ndarray, scores: Scores) -> Estimate:
    return Estimate(float(value), central_interval(resampled) if min(map(len, scores)) > 1 else None)

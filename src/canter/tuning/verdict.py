"""Whether a config beats the defaults, judged by runs of both on the same fresh seeds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Verdict(NamedTuple):
    """Mean scores, and the 95% interval of `score - default_score`. A side whose runs all failed has NaN."""

    score: float
    default_score: float
    interval: tuple[float, float]
    is_better: bool


def judge(scores: Sequence[float | None], default_scores: Sequence[float | None], sign: int) -> Verdict:
    """A paired t-test. A run that failed, None, counts as the worst that was seen.

    `sign` is -1 if lower is better. A config that fails more often than the defaults is never the better.
    """
    from scipy.special import stdtrit

    both = np.array([scores, default_scores], float)
    has_failed, n = np.isnan(both), len(scores)
    if not has_failed.all():
        both[has_failed] = sign * np.nanmin(sign * both)
    both[has_failed.all(axis=1)] = math.nan
    gains = both[0] - both[1]
    margin = stdtrit(n - 1, 0.975) * gains.std(ddof=1) / math.sqrt(n)
    failures, default_failures = has_failed.sum(axis=1)
    # Programs of different widths round differently, which is no gain however steady it is.
    is_clear = sign * gains.mean() > margin + 1e-6 * abs(both[1].mean()) or (default_failures == n and not failures)
    interval = float(gains.mean() - margin), float(gains.mean() + margin)
    return Verdict(
        float(both[0].mean()), float(both[1].mean()), interval, bool(is_clear and failures <= default_failures)
    )

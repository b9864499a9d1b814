"""Signs that a run is not learning, and their likely causes. Only what training has seen is used: no env is stepped."""

import math
import statistics
import warnings

from canter.algorithms.base import VALUE_METRICS
from canter.errors import LearningWarning
from canter.training.episodes import EpisodeLog
from canter.training.learner import Learner

LEAST_STEPS = 10_000
"""A shorter run is taken for a trial, and is not judged."""
_LEAST_EPISODES = 5
_COLLAPSED_STD = 0.02


class Diagnosis:
    """Warns of each finding once."""

    def __init__(self) -> None:
        self._told: set[str] = set()
        self._checked_at = 0

    def check(self, learner: Learner, episodes: EpisodeLog, horizon: int, is_last: bool) -> None:
        """Looks from an eighth of the `horizon` on, whenever the steps have doubled, and at the horizon's end."""
        step = learner.num_timesteps
        is_final = is_last and step >= horizon
        if is_final and step < (start := learner.rule.data.learning_starts):
            self._tell("start", step, f"It has had no update, since learning_starts is {start:,}. Train for longer.")
        if step < LEAST_STEPS or not (is_final or step >= max(2 * self._checked_at, horizon // 8)):
            return
        self._checked_at = step
        largest, stalled = _largest_return(learner, episodes), _no_gain(episodes)
        causes = {
            "values": _exploded(learner, largest),
            "reward": _no_reward(episodes, largest, is_final and bool(stalled)),
            "entropy": stalled and _collapsed(learner),
        }
        if is_final and stalled and not any(causes.values()):
            causes["score"] = (
                "Check that the observation shows what the best action depends on, and that the reward follows from "
                "the action. If both hold, train for longer, or try another algorithm."
            )
        for kind, cause in causes.items():
            if cause:
                self._tell(kind, step, f"{stalled} {cause}".strip())

    def _tell(self, kind: str, step: int, text: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            warnings.warn(f"At step {step:,}, this run is not learning. {text}", LearningWarning, stacklevel=2)


def _largest_return(learner: Learner, episodes: EpisodeLog) -> float | None:
    """In size: of any discounted sum, if rewards are normalized, and otherwise of a recent episode."""
    if (peak := learner.state.learning.scaling.peak_return) is not None:
        return float(peak)
    return max((abs(total) for total, _ in episodes.recent), default=None)


def _no_gain(episodes: EpisodeLog) -> str:
    """If nothing was learned, the latest returns and the first have one spread, and means within its error."""
    first = (episodes.first or [])[: episodes.count // 4]
    latest = [total for total, _ in episodes.recent][-(episodes.count // 4) :]
    if min(len(first), len(latest)) < _LEAST_EPISODES:
        return ""
    before, now = statistics.fmean(first), statistics.fmean(latest)
    if now - before > 2 * statistics.stdev(latest) * math.sqrt(1 / len(first) + 1 / len(latest)):
        return ""
    return f"Its mean return of {now:.4g} is no better than random play's: its first episodes had {before:.4g}."


def _exploded(learner: Learner, largest: float | None) -> str:
    metrics, gamma = learner.metrics, float(learner.algorithm.at(1.0).gamma)
    if metrics.get("clipped_share", 0) > 0.1:
        return "Its values lie beyond the critic's range. Raise max_value, or turn on normalize_reward."
    value = max((metrics[name] for name in VALUE_METRICS if name in metrics), key=abs, default=0)
    # No reward is more than twice the largest sum, and no value more than that reward for ever.
    if not largest or abs(value) * (1 - gamma) <= 2 * largest:
        return ""
    advice = "" if learner.algorithm.normalize_reward else ", or turn on normalize_reward"
    return (
        f"Its values have exploded: they are {value:.3g}, and no return has been larger than {largest:.3g}. "
        f"Lower learning_rate or gamma{advice}."
    )


def _no_reward(episodes: EpisodeLog, largest: float | None, ended_stalled: bool) -> str:
    totals = {*(episodes.first or ()), *(total for total, _ in episodes.recent)}
    advice = "Check the env's reward. If it is that rare, also reward progress, or start some episodes near the goal."
    if largest == 0 and totals <= {0}:
        return f"It has never seen a reward. {advice}"
    if ended_stalled and len(totals) == 1:
        return f"Every episode has had the same return, so nothing tells actions apart. {advice}"
    return ""


def _collapsed(learner: Learner) -> str:
    spec, entropy = learner.spec, learner.metrics.get("entropy")
    of_choices = 0.01 * sum(map(math.log, spec.action_choices))
    if (
        spec.team
        or entropy is None
        or entropy >= of_choices + spec.action_size * math.log(_COLLAPSED_STD * (math.tau * math.e) ** 0.5)
    ):
        return ""
    return (
        f"Its entropy has collapsed to {entropy:.3g}, so it no longer explores. Lower learning_rate, or raise ent_coef."
    )

"""Signs that a run is not learning, and their likely causes. Only what training has seen is used: no env is stepped."""

import math
import statistics

from canter.algorithms.base import VALUE_METRICS
from canter.training.episodes import EpisodeLog
from canter.training.learner import Learner
from canter.training.warm_start.rule import WarmRule

LEAST_STEPS = 10_000
"""A shorter run is taken for a trial, and is not judged."""
_LEAST_EPISODES = 5
_COLLAPSED_STD = 0.02
_MOST_DWARFED = 500


class Diagnosis:
    def __init__(self) -> None:
        self._told: set[str] = set()
        self._checked_at = 0

    def findings(self, learner: Learner, episodes: EpisodeLog, horizon: int, is_last: bool) -> list[str]:
        """The problems that have not been reported yet, each worded to follow "this run".

        Looks from an eighth of the `horizon` on, whenever the steps have doubled, and at the horizon's end.
        """
        step, found = learner.num_timesteps, {}
        is_final = is_last and step >= horizon
        if is_final and not learner.updates and step < (start := learner.rule.data.learning_starts):
            found["start"] = f"has had no update, since learning_starts is {start:,}."
        elif step >= LEAST_STEPS and (is_final or step >= max(2 * self._checked_at, horizon // 8)):
            self._checked_at, found = step, _judged(learner, episodes, is_final)
        new = [text for kind, text in found.items() if kind not in self._told]
        self._told |= found.keys()
        return new


def _judged(learner: Learner, episodes: EpisodeLog, is_final: bool) -> dict[str, str]:
    if learner.algorithm.plays_games:  # Returns against itself show no progress.
        return {}
    # The first episodes of a run with init_from are a trained policy's, which may leave nothing to gain.
    is_warm = isinstance(learner.rule, WarmRule)
    largest, stalled = _largest_return(learner, episodes), "" if is_warm else _no_gain(episodes)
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
    found = {kind: f"is not learning. {f'{stalled} {cause}'.strip()}" for kind, cause in causes.items() if cause}
    if is_final and (text := _fallen(episodes) if is_warm else _dwarfed(learner, episodes)):
        found["fall" if is_warm else "scale"] = text
    return found


def _largest_return(learner: Learner, episodes: EpisodeLog) -> float | None:
    """The largest absolute return: of any discounted sum if rewards are normalized, else of a recent episode."""
    if (peak := learner.state.learning.scaling.peak_return) is not None:
        return float(peak)
    return max((abs(total) for total, _ in episodes.recent), default=None)


def _no_gain(episodes: EpisodeLog) -> str:
    """A message if the latest returns are no better than the first, or else "".

    If nothing was learned, the latest returns and the first have one spread, and means within its error.

    A quick gain shows against the very first episodes, and one that is small beside the noise against many.
    """
    first = (episodes.first or [])[: episodes.count // 4]
    latest = list(episodes.latest)[-(episodes.count // 4) :]
    if min(len(first), len(latest)) < _LEAST_EPISODES:
        return ""
    now, spread = statistics.fmean(latest), statistics.stdev(latest)
    for earliest in (first[:20], first[:100], first):
        if now - statistics.fmean(earliest) > 2 * spread * math.sqrt(1 / len(earliest) + 1 / len(latest)):
            return ""
    return (
        f"Its mean return of {now:.4g} is, within noise, no better than random play's: its first episodes had "
        f"{statistics.fmean(first[:100]):.4g}."
    )


def _fallen(episodes: EpisodeLog) -> str:
    """A message if the mean return has fallen by a fifth and by more than noise, or else ""."""
    n = min(100, episodes.count // 4)
    first, latest = (episodes.first or [])[:n], list(episodes.latest)[-n:]
    if min(len(first), len(latest)) < _LEAST_EPISODES:
        return ""
    before, now = statistics.fmean(first), statistics.fmean(latest)
    error = math.sqrt(sum(statistics.variance(x) / len(x) for x in (first, latest)))
    if before - now <= max(0.2 * abs(before), 3 * error):
        return ""
    return (
        f"is worse than the policy that it started from: its mean return has fallen from {before:.4g} to {now:.4g}. "
        "Start it again with a lower learning_rate."
    )


def _dwarfed(learner: Learner, episodes: EpisodeLog) -> str:
    """A message if a rare return is far larger than the usual ones, or else "".

    Small returns are no sign of this if they have only become small, as a cost does that is learned away.
    """
    peak = learner.state.learning.scaling.peak_return
    if peak is None or not episodes.first or not episodes.latest:
        return ""
    before, now = (statistics.median(map(abs, x)) for x in (episodes.first[:20], episodes.latest))
    if not now or _MOST_DWARFED * max(before, now) > peak:
        return ""
    return (
        f"may not have learned from its usual returns, of size {now:.3g}, since a rare one of {float(peak):.3g} "
        "dwarfs them. If a smaller reward would serve in its place, start a new run with that."
    )


def _exploded(learner: Learner, largest: float | None) -> str:
    metrics, gamma = learner.metrics, float(learner.algorithm.at(1.0).gamma)
    if metrics.get("clipped_share", 0) > 0.1:
        return "Its values lie beyond the critic's range. Raise max_value, or turn on normalize_reward."
    if (scaling := learner.state.learning.scaling).clips and scaling.reward is not None:
        return ""  # Its values are not in the env's units.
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
    totals = {*(episodes.first or ()), *episodes.latest}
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

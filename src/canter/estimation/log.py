"""The episodes that an estimate uses, its horizon, and the behavior policy's value."""

import math
from functools import cached_property

import numpy as np

from canter.data.dataset import Dataset
from canter.data.rows import map_rows
from canter.errors import InvalidHyperparameter

_NEGLIGIBLE = 1e-4
_LONGEST_HORIZON = 2000
_DEADLINE_SHARE = 0.1


class Log:
    """A dataset's episodes, or as many drawn at random as fit in `max_rows`.

    `states` are the rows' observations, and then the final ones that a step `goes_on` to. A step `is_known` if it
    either does that or terminates. `closing` marks the steps on which the clock ended an episode.
    """

    def __init__(self, dataset: Dataset, gamma: float, horizon: int | None, max_rows: int, rng: np.random.Generator):
        assert dataset.rewards is not None
        whole = dataset.episode_lengths.astype(np.int64)
        ends = np.cumsum(whole)
        terminated, has_deadline = dataset.terminated[ends - 1], _has_deadline(whole)
        at_deadline = has_deadline & (whole == whole.max())
        # Many logs call their time limit a termination, which no observation would explain.
        by_clock = at_deadline & terminated[at_deadline].all()
        self.gamma, self.horizon = gamma, _horizon(whole, ~terminated | by_clock, gamma, horizon)
        self.ends_at_deadline = has_deadline and 1 < self.horizon == whole.max()

        kept = np.minimum(whole, max(self.horizon, max_rows // len(whole)))
        order = rng.permutation(len(whole))
        chosen = np.sort(order[: max(1, np.searchsorted(np.cumsum(kept[order]), max_rows, side="right"))])
        self.lengths = lengths = kept[chosen]
        self.starts = np.cumsum(lengths) - lengths
        self.timesteps = np.arange(lengths.sum()) - np.repeat(self.starts, lengths)
        rows, last = np.repeat((ends - whole)[chosen], lengths) + self.timesteps, self.starts + lengths - 1
        is_cut, by_clock = lengths < whole[chosen], by_clock[chosen]

        self.actions = map_rows(lambda x: x[rows], dataset.actions)
        self.rewards = dataset.rewards[rows].astype(np.float64)
        propensities = dataset.propensities
        self.propensities = None if propensities is None else propensities[rows].astype(np.float64)
        self.goes_on, self.terminated = dataset.has_next[rows] & ~dataset.terminated[rows], dataset.terminated[rows]
        self.terminated[last[by_clock]] = False
        self.is_known = self.goes_on | self.terminated
        self.closing = np.zeros(len(rows), bool)
        self.closing[last] = at_deadline[chosen] & ~is_cut & (lengths > 1)

        def with_finals(observations: np.ndarray, finals: np.ndarray) -> np.ndarray:
            following = finals[chosen]
            following[is_cut] = observations[rows[last[is_cut]] + 1]
            return np.concatenate([observations[rows], following[self.goes_on[last]]])

        self.states = map_rows(with_finals, dataset.observations, dataset.final_observations)
        self.next_row = np.arange(len(rows)) + self.goes_on
        self.next_row[last[self.goes_on[last]]] = len(rows) + np.arange(self.goes_on[last].sum())

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def n_episodes(self) -> int:
        return len(self.lengths)

    @cached_property
    def reward_range(self) -> tuple[float, float]:
        """The lowest and highest reward. It includes 0, the reward after a termination, if there is any."""
        rewards = [self.rewards.min(), self.rewards.max(), *[0.0] * bool(self.terminated.any())]
        return float(min(rewards)), float(max(rewards))

    @cached_property
    def worst_rate(self) -> float:
        """The mean reward of the worst episode, and at most 0 if episodes can terminate."""
        return float(min((self.by_episode(self.rewards) / self.lengths).min(), 0 if self.terminated.any() else np.inf))

    def by_episode(self, rows: np.ndarray) -> np.ndarray:
        return np.add.reduceat(rows, self.starts)

    def value(self) -> tuple[float, np.ndarray]:
        """The mean discounted return over the horizon, and each episode's influence on it.

        Where an episode was cut off sooner, those that went on stand in for it, as in Kaplan and Meier's estimate.
        """
        t, span = self.timesteps, int(self.lengths.max())
        n_running = np.bincount(t)
        rewards, hazards = (np.bincount(t, x) / n_running for x in (self.rewards, self.terminated))
        discounts = self.gamma ** np.arange(span) * (np.arange(span) < self.horizon)
        weights = discounts * np.cumprod(np.append(1, 1 - hazards[:-1]))
        earned = weights * rewards
        lost = (earned.sum() - earned.cumsum()) / np.where(hazards < 1, 1 - hazards, 1)
        influence = weights[t] * (self.rewards - rewards[t]) - lost[t] * (self.terminated - hazards[t])
        return float(earned.sum()), self.by_episode(influence / n_running[t])

    def bounds(self) -> tuple[float, float]:
        """The least and the greatest return that the logged rewards allow."""
        steps = float((self.gamma ** np.arange(self.horizon)).sum())
        spans = (1.0, steps) if self.terminated.any() else (steps,)
        returns = np.outer(spans, [self.rewards.min(), self.rewards.max()])
        return float(returns.min()), float(returns.max())


def _has_deadline(lengths: np.ndarray) -> bool:
    return bool((lengths == lengths.max()).sum() >= max(2, _DEADLINE_SHARE * len(lengths)))


def _horizon(lengths: np.ndarray, is_cut_off: np.ndarray, gamma: float, asked: int | None) -> int:
    """The length by which half of the episodes that could go on have been cut off: the median follow-up."""
    sizes, place, n_ending = np.unique(lengths, return_inverse=True, return_counts=True)
    followed = np.cumprod(1 - np.bincount(place, is_cut_off) / n_ending[::-1].cumsum()[::-1])
    if asked:
        if asked > sizes[-1] and is_cut_off[lengths == sizes[-1]].any():
            raise InvalidHyperparameter(
                f"horizon is {asked:,}, but the log follows no episode for more than {sizes[-1]:,} steps, so it cannot "
                "say what comes after. Ask for that many or fewer."
            )
        return asked
    if followed[-1] < 0.5:
        reach = sizes[np.argmax(followed < 0.5)]
    else:  # Episodes end by themselves, and a policy may make them last longer.
        reach = sizes[-1] * (1 if is_cut_off[lengths == sizes[-1]].any() else 10)
    fading = math.ceil(math.log(_NEGLIGIBLE, gamma)) if 0 < gamma < 1 else math.inf if gamma else 1
    return int(min(reach, fading, _LONGEST_HORIZON))

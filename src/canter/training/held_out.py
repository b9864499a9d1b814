"""The episodes of a dataset that a run does not train on."""

from dataclasses import dataclass

import numpy as np

from canter.algorithms import Algorithm
from canter.data.dataset import Dataset
from canter.estimation.marks import Marks, trained_on
from canter.training.replay.dataset import DatasetArrays

SPLIT_SEED = 0
"""All runs on a dataset hold out the same episodes, so that their scores on them can be compared."""


def validation_percent(algorithm: Algorithm) -> int:
    return getattr(algorithm.data(), "validation_percent", 0)


@dataclass(frozen=True)
class HeldOut:
    """A dataset's held-out episodes.

    `episodes` is None if none of the `total` is. `n_known` more are no use: earlier weights learned from them.
    """

    episodes: Dataset | None
    total: int
    percent: int
    n_known: int

    @classmethod
    def of(cls, dataset: Dataset, arrays: DatasetArrays, algorithm: Algorithm, earlier: list[Marks]) -> "HeldOut":
        lengths = dataset.episode_lengths
        is_held = np.isin(np.cumsum(lengths) - lengths, arrays.held_out)
        is_new = is_held & ~trained_on(earlier, dataset)
        episodes = dataset.take(is_new) if is_new.any() else None
        return cls(episodes, dataset.n_episodes, validation_percent(algorithm), int((is_held & ~is_new).sum()))

    @property
    def known(self) -> str:
        return f"The weights that it started from were trained on {self.n_known:,} of the episodes that it holds out."

    @property
    def count(self) -> int:
        return self.episodes.n_episodes if self.episodes else 0

    @property
    def absence(self) -> str | None:
        """Why there are none, if so."""
        if self.episodes:
            return None
        if self.n_known:
            return self.known
        if not self.percent:
            return "This run holds no episodes out. With others that have rewards: canter eval DIR --dataset FILE."
        episodes = f"{self.total:,} episode{'s' * (self.total > 1)}"
        return f"The dataset has {episodes}, too few to spare {self.percent}%, so none is held out."

"""The config keys of every algorithm that learns from replay."""

from dataclasses import dataclass
from typing import Any

from canter.algorithms.data import Replay, Storage
from canter.algorithms.neural import NeuralAlgorithm
from canter.config.kinds import Count, CountOrZero, Fraction, LargeCount, NonNegative, Percent
from canter.config.schedule import Schedule

_ANNEALED_BETA = Schedule(0.4, 1.0)
EARLY_EPISODES: Any = Schedule(0.4, 0.0, fraction=0.5)
"""The default of `held_noise_share`, a key of the algorithms that have it."""


@dataclass(frozen=True, kw_only=True)
class OffPolicy(NeuralAlgorithm):
    """An algorithm with the keys of networks and of replay, from which it makes `data`.

    Each env plays `train_freq` steps between rounds of `gradient_steps` updates. `n_steps` is the length of the return
    that a target sums before it bootstraps. Given a dataset, `dataset_percent` of each online batch comes from it.
    """

    buffer_size: LargeCount = 1_000_000
    replay_storage: Storage = "auto"
    learning_starts: CountOrZero = 100
    batch_size: Count = 256
    train_freq: Count = 1
    gradient_steps: Count = 1
    n_steps: Count = 1
    prioritized: bool = False
    priority_alpha: NonNegative = 0.6
    priority_beta: Fraction = _ANNEALED_BETA  # type: ignore[assignment]
    dataset_percent: Percent = 50

    def data(self) -> Replay:
        return Replay(
            n_steps=self.train_freq,
            capacity=self.buffer_size,
            batch_size=self.batch_size,
            window=self.n_steps,
            gradient_steps=self.gradient_steps,
            learning_starts=self.learning_starts,
            random_warmup=not self.starts_offline,
            held_noise_share=getattr(self, "held_noise_share", None),
            prioritized=self.prioritized,
            alpha=self.priority_alpha,
            beta=self.priority_beta,
            storage=self.replay_storage,
            dataset_percent=self.dataset_percent,
        )

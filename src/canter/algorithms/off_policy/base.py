"""The config keys of every algorithm that learns from replay."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from canter.algorithms.base import ROLE_KEYS
from canter.algorithms.data import Replay, Storage
from canter.algorithms.neural import Auto, NeuralAlgorithm
from canter.config.kinds import Count, CountOrZero, Fraction, LargeCount, NonNegative, Percent
from canter.config.schedule import Schedule
from canter.errors import InvalidHyperparameter
from canter.spaces import entry_paths
from canter.steps import DESIRED, Roles, Spec, goal_entries

_ANNEALED_BETA = Schedule(0.4, 1.0)
EARLY_EPISODES: Any = Schedule(0.4, 0.0, fraction=0.5)
"""The default of `held_noise_share`, a key of the algorithms that have it."""
RewardStatistics = Literal["dataset", "running"]
"""Whether `normalize_reward` centres and scales values once, by a dataset, or scales them as it does online."""


@dataclass(frozen=True, kw_only=True)
class OffPolicy(NeuralAlgorithm):
    """The base class of algorithms that learn from a replay buffer, with its config keys.

    It implements `data` from those keys: each env takes `train_freq` steps, and then `gradient_steps` updates follow.

    Args:
        buffer_size: The capacity of the replay buffer, in env steps over all envs.
        replay_storage: Where the replay buffer is kept: on the `"device"`, or in NumPy arrays on the `"host"`. `"auto"`
            chooses the host for a Python env whose observations are stacked frames, or whose buffer would exceed 1 GiB.
        learning_starts: The env steps, over all envs, that are collected before the first update. Most algorithms take
            uniformly random actions until then.
        batch_size: The number of transitions that each update samples.
        train_freq: The steps that each env takes between two rounds of updates.
        gradient_steps: The number of updates in each round.
        n_steps: The length of the n-step return: how many rewards a target sums before it bootstraps. A sum stops at
            the end of an episode.
        prioritized: Whether to sample transitions in proportion to their TD errors (prioritized experience replay). A
            dataset is always sampled uniformly.
        priority_alpha: The exponent of the priorities, if `prioritized`. 0 samples uniformly.
        priority_beta: The exponent of the importance weights, if `prioritized`. 1 corrects the bias of sampling in
            full.
        dataset_percent: The percentage of each batch that comes from the dataset, when a run with a dataset trains in
            an env.
        hindsight_goals: The number of relabeled goals for each real one (hindsight experience replay). `"auto"` is 4 in
            a goal env, and otherwise 0.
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
    hindsight_goals: CountOrZero | Auto = "auto"

    def sized_for(self, spec: Spec) -> Self:
        """Return this algorithm with its `"auto"` network keys and `hindsight_goals` resolved.

        Spaces alone do not make a goal env, so a `hindsight_goals` that is still `"auto"` here becomes 0.

        Args:
            spec: The env's spaces.
        """
        return replace(super().sized_for(spec), hindsight_goals=self.data().hindsight_goals)

    def roles(self, spec: Spec) -> Roles:
        roles = super().roles(spec)
        if self.data().hindsight_goals and goal_entries(spec.observation_space):
            for key, role in zip(ROLE_KEYS, roles, strict=True):
                if DESIRED not in entry_paths(role.own_observation_space):
                    raise InvalidHyperparameter(
                        f"{key} leaves out {DESIRED}, so that network could not tell a relabeled goal from the real "
                        "one. Add it, or set hindsight_goals=0."
                    )
        return roles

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
            validation_percent=getattr(self, "validation_percent", 0),
            hindsight_goals=0 if self.hindsight_goals == "auto" else self.hindsight_goals,
        )

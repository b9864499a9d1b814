"""An algorithm's status, "validated" or "experimental", computed from the records of its validation runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np

Status: TypeAlias = Literal["validated", "experimental"]
RECORDS = Path(__file__).parent / "records"
HELD_OUT_MEASURES = {"sft": ("loss", -1), "dpo": ("loss", -1), "grpo": ("mean_reward", 1)}
"""The metric of `evaluate` that chooses a language run's best weights, and 1 if more of it is better."""
LANGUAGE_ALGORITHMS = tuple(HELD_OUT_MEASURES)
RESAMPLES = 10_000


class TaskRecord(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The result of one algorithm on one validation task.

    Attributes:
        env: The env's id.
        raw: Whether the env was put in awkward units.
        score_to_reach: The score that the seeds' mean and interquartile mean must reach.
        scores: Each final policy's mean return, by seed from 0.
        iqm: The interquartile mean of `scores`.
        interval: The 95% bootstrap interval of `iqm`.
        episodes: The number of episodes, or held-out prompts, behind each score.
        steps: The length of each run.
        seconds: The wall time of all the seeds.
        config: The whole config that was trained.
        shrunk: The keys that made its networks or its completions smaller than the defaults.
        sizes: The numbers in the env's observation and in its action.
        versions: The versions of Canter and of its libraries.
        behaviour: The fingerprint of the code: the metrics of a few updates from a fixed seed.
        controls: The scores of policies that have learned nothing.
        ablations: The scores of the algorithm with a defining part turned off.
        dataset: The name of the dataset, and its origin.
        data_fingerprint: A checksum of the dataset.
        online_steps: The env steps for which an offline run then continued online.
        online: The seeds' mean discounted return as offline training ends, and at even stages of `online_steps`.
        online_beside: Other algorithms' curves of the same kind, for comparison.
        beside: Other scores, for comparison.
        is_accuracy: Whether scores are accuracies on held-out prompts. Each control is then its best over the seeds.
    """

    env: str
    raw: bool = False
    score_to_reach: float
    scores: list[float]
    iqm: float
    interval: tuple[float, float]
    episodes: int
    steps: int
    seconds: float
    config: dict[str, Any]
    shrunk: list[str] = []
    sizes: tuple[int, int] | None = None
    versions: dict[str, str]
    behaviour: dict[str, float] = {}
    controls: dict[str, float] = {}
    ablations: dict[str, float] = {}
    dataset: str | None = None
    data_fingerprint: str | None = None
    online_steps: int = 0
    online: list[float] = []
    online_beside: dict[str, list[float]] = {}
    beside: dict[str, float] = {}
    is_accuracy: bool = False

    @property
    def mean(self) -> float:
        return float(np.mean(self.scores))

    @property
    def standard_errors_clear(self) -> float:
        """How far the worst seed's accuracy is above the best control's, in standard errors of their difference."""
        worst, control = min(self.scores), max((self.controls | self.ablations).values(), default=1.0)
        variance = (worst * (1 - worst) + control * (1 - control)) / self.episodes
        return (worst - control) / max(variance**0.5, 1 / self.episodes)

    @property
    def passes(self) -> bool:
        """Whether the scores are reached. The mean counts too, since the interquartile mean hides a failed seed."""
        rises = not self.online or min(self.online) == self.online[0] < self.online[-1]
        is_clear = not self.is_accuracy or (len(self.scores) >= 3 and self.standard_errors_clear >= 3)
        return rises and is_clear and bool(min(self.mean, interquartile_mean(self.scores)) >= self.score_to_reach)

    @property
    def counts(self) -> bool:
        """Whether the record has a fingerprint, and every control and ablation stays under the score to reach."""
        others = (self.controls | self.ablations).values()
        return bool(self.behaviour and self.controls) and max(others) < self.score_to_reach


def interquartile_mean(scores: Sequence[float] | np.ndarray) -> Any:
    """The mean along the last axis, without the lowest and the highest quarter (rounded down)."""
    ordered = np.sort(scores, axis=-1)
    cut = ordered.shape[-1] // 4
    return ordered[..., cut : ordered.shape[-1] - cut].mean(axis=-1)


def resample(scores: Sequence[float] | np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Bootstrap draws, `[RESAMPLES, seeds]`."""
    return rng.choice(scores, (RESAMPLES, len(scores)))


def central_interval(values: np.ndarray) -> tuple[float, float]:
    """The range of the middle 95%."""
    low, high = np.quantile(values, [0.025, 0.975]).tolist()
    return low, high


def read_record(algorithm: str) -> list[TaskRecord]:
    path = RECORDS / f"{algorithm}.json"
    return msgspec.json.decode(path.read_bytes(), type=list[TaskRecord]) if path.exists() else []


def status_of(record: Sequence[TaskRecord]) -> Status:
    holds = all(task.passes and task.counts for task in record) and any(task.ablations for task in record)
    return "validated" if holds else "experimental"

"""A clone's best weights on held-out episodes, which stand in for its latest between `train` calls."""

import math
from collections.abc import Mapping

import numpy as np

from canter.runs.tensor_file import Tensors
from canter.training.checkpoint.file import Header, Kept
from canter.training.checkpoint.tensors import from_tensors, to_tensors
from canter.training.learner import Learner

MEASURE = "validation_action_error"
TOLERANCE = 0.02
"""Later weights win unless their error is this much above the least, so that an early step needs more than luck."""
_LEAST_GAP = 50


def next_check(step: int) -> int:
    """The first step after this one whose weights may be kept: 50, 100, ..., 1,000, 1,100, ..., 10,000, 11,000, ...

    No call's length enters into it, so a run keeps the same weights however it is stopped and resumed.
    """
    gap = max(_LEAST_GAP, 10 ** (len(str(step)) - 2))
    return (step // gap + 1) * gap


class BestWeights:
    """Keeps a behavior clone's best weights on held-out episodes.

    While it `serves`, the learner holds the best agent, and the latest waits here until training goes on.

    A checkpoint has what the learner holds as `agent`, which is all that its other readers see, and the other as `best`
    or `latest`.
    """

    def __init__(self, learner: Learner, record: Header) -> None:
        self._learner, self._record = learner, record
        self._best: Tensors = {}
        self._latest: Tensors = {}
        self._noted_at: int | None = None

    @property
    def serves(self) -> bool:
        return bool(self._latest)

    @property
    def is_up_to_date(self) -> bool:
        """Whether it has seen the error of the latest weights."""
        return self._noted_at == self._learner.updates

    def note(self, metrics: Mapping[str, float]) -> None:
        """Take in the latest weights' metrics on held-out episodes, if those have an error."""
        if MEASURE not in metrics or self.is_up_to_date:
            return
        error, step, kept = metrics[MEASURE], self._learner.updates, self._record.kept
        self._noted_at, least = step, kept.least if kept else math.inf
        is_good = math.isfinite(error) and error <= least + TOLERANCE * abs(least)
        if is_good and step == next_check(step - 1):
            self._best, self._record.kept = self._held(), Kept(step, error, min(error, least), latest_is_worse=False)
        elif kept:
            self._record.kept = Kept(kept.step, kept.error, least, latest_is_worse=not is_good)

    def serve(self) -> None:
        if self._record.kept and self._record.kept.latest_is_worse:
            self._latest = self._latest or self._held()
            self._put(self._best)

    def withdraw(self) -> None:
        """Give the learner its latest weights back."""
        if self.serves:
            self._put(self._latest)
            self._latest = {}

    def forget(self) -> None:
        """Go on from the weights that the learner holds. Errors on other data say nothing of what follows."""
        self._best, self._latest, self._noted_at, self._record.kept = {}, {}, None, None

    def tensors(self) -> Tensors:
        kept = self._record.kept
        if not kept or kept.step == self._learner.updates:
            return {}
        prefix, others = ("latest", self._latest) if self.serves else ("best", self._best)
        return {f"{prefix}.{name}": x for name, x in others.items()}

    def restore(self, tensors: Tensors) -> None:
        """From a checkpoint whose `agent` the learner holds."""
        if self._record.kept:
            best, self._latest = (
                {name.removeprefix(prefix): np.array(x) for name, x in tensors.items() if name.startswith(prefix)}
                for prefix in ("best.", "latest.")
            )
            self._best = best or self._held()

    def _held(self) -> Tensors:
        return {name: np.array(x) for name, x in to_tensors(self._learner.state.learning.agent, "agent").items()}

    def _put(self, tensors: Tensors) -> None:
        learner = self._learner
        agent = from_tensors(learner.rule.shapes.learning.agent, tensors, "agent", learner.device)
        learner.state = learner.state.with_learning(agent=agent)

"""Estimating a run's policy on the episodes that it holds out."""

import functools
import zlib
from typing import Literal, TypeAlias

from canter.data.dataset import Dataset, fingerprint
from canter.errors import DatasetError
from canter.estimation.estimate import MIN_EPISODES, Estimate
from canter.estimation.estimator import Estimator
from canter.inference.estimating import acting, refusal
from canter.inference.policy import Inference
from canter.training.held_out import HeldOut

Part: TypeAlias = Literal["all", "choosing", "judging"]
"""A study chooses on one half of the episodes, and judges its choice on the other."""
_VERDICTS = {"better": 1.0, "unclear": 0.0, "worse": -1.0}


def _cut_or_log(needed: int) -> str:
    return f"Log at least {needed} episodes, or cut a long record into that many, such as one for each month"


class HeldOutEstimates:
    """Estimates a run's value on its held-out episodes.

    What is prepared once for a run's episodes. Its clones share this, and pass their own `Inference`.
    """

    def __init__(self, held_out: HeldOut | None) -> None:
        self._held_out = held_out
        self._episodes = functools.cache(self._episodes_of)
        self._estimator = functools.cache(lambda part, gamma: Estimator(self._episodes(part), gamma))

    def check(self, inference: Inference) -> None:
        """Raises a `DatasetError` that says why there can be no estimate, if there cannot."""
        if (held_out := self._held_out) is None:
            raise DatasetError(
                "An estimate needs the run's dataset, which a checkpoint does not hold. Pass it: dataset= in Python, "
                "or --dataset on the command line."
            )
        if reason := refusal(inference, held_out.episodes) if held_out.episodes else held_out.absence:
            raise DatasetError(reason)

    def of(self, inference: Inference, part: Part = "all") -> Estimate:
        """For the weights that act now, at the run's own gamma."""
        self.check(inference)
        gamma = float(inference.learner.algorithm.at(1.0).gamma)
        return self._estimator(part, gamma).estimate(acting(inference))

    def as_metrics(self, estimate: Estimate, part: Part = "all") -> dict[str, float]:
        """Two estimates can be compared if their `estimate_basis`, a checksum, is the same."""
        basis = f"{fingerprint(self._episodes(part))} {estimate.gamma} {estimate.horizon}"
        verdict = {} if estimate.doubt else {"estimate_verdict": _VERDICTS[estimate.verdict]}
        return estimate.as_metrics() | verdict | {"estimate_basis": float(zlib.crc32(basis.encode()))}

    def shortfall(self, parts: int = 1) -> str | None:
        """What to do, if the episodes are too few for that many estimates that can be trusted."""
        held_out, needed = self._held_out, parts * MIN_EPISODES
        if held_out is None or held_out.count >= needed:
            return None
        if held_out.n_known:
            return f"{held_out.known} Estimate it on a later log."
        found, percent = f"{held_out.count} of {held_out.total:,} episodes", -(-100 * needed // held_out.total)
        remedy = f"Set validation_percent={percent}" if percent <= 50 else _cut_or_log(2 * needed)
        return f"The run holds out {found}, and needs {needed}. {remedy}."

    def notices(self, inference: Inference) -> list[str]:
        """What to say as a run with no env begins, while it costs nothing to start again."""
        held_out = self._held_out
        if not (held_out and held_out.percent and (advice := self.shortfall())):
            return []
        is_refused = held_out.episodes and refusal(inference, held_out.episodes)
        return [] if is_refused else [f"This run will end with no estimate to trust. {advice}"]

    def _episodes_of(self, part: Part) -> Dataset:
        assert self._held_out and self._held_out.episodes
        episodes = self._held_out.episodes
        return episodes if part == "all" else episodes.split(0.5)[part == "judging"]

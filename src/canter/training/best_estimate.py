"""With no env: estimating a run's value at a few steps, and keeping the best policy where an evaluation would."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from canter.errors import CheckpointError, RlError
from canter.runs import signals
from canter.runs.folder import BEST
from canter.training.checkpoint.file import CHECKPOINT_FILE, Header

if TYPE_CHECKING:
    from canter.trainer import Trainer

_ESTIMATES, _LEAST_GAP = 5, 100
_LABEL = "held-out episodes"


def is_by_estimate(path: Path) -> bool:
    """Whether the best policy in `path` was chosen without an env. One that is chosen in an env replaces it."""
    with contextlib.suppress(CheckpointError):
        return (CHECKPOINT_FILE.read_header(path).score_env or "").startswith(_LABEL)
    return False


class BestEstimate:
    """Estimates an offline run's value during training, and saves the best policy.

    For one `train` call. `path` is None if no policy is to be kept. `failure` says why there is no estimate.
    """

    def __init__(self, trainer: "Trainer", keeps: bool) -> None:
        path = trainer.log_dir / BEST if keeps and trainer.log_dir else None
        self._trainer, self.path = trainer, path if path and (not path.exists() or is_by_estimate(path)) else None
        self.failure: str | None = None

    def next_stop(self, step: int) -> int | None:
        """Before the call's last step. They follow from that, so a call that is resumed has the same."""
        target = self._trainer._run.record.target_timesteps
        gap = max(_LEAST_GAP, -(-target // _ESTIMATES))
        stop = (step // gap + 1) * gap
        can_choose = self.path and not (self.failure or self._trainer._estimates.shortfall())
        return stop if can_choose and stop < target else None

    def measure(self) -> dict[str, float]:
        """The metrics of an estimate of the policy as it is now, which is kept if it is the best so far."""
        trainer = self._trainer
        try:
            with signals.interruptible():
                estimate = trainer.estimate()
        except (RlError, np.linalg.LinAlgError) as error:
            self.failure = str(error)
            return {}
        metrics = trainer._estimates.as_metrics(estimate)
        label = f"{_LABEL} {metrics['estimate_basis']:.0f}"
        best = self._best(label)
        if self.path and not estimate.doubt and (best is None or best.score is None or estimate.score >= best.score):
            trainer._save(self.path, False, estimate.score, label)
        return metrics | ({"best_step": best.updates} if (best := self._best(label)) else {})

    def _best(self, label: str) -> Header | None:
        """Unless it is an earlier run's, or was estimated at another gamma."""
        if not (self.path and self.path.exists()):
            return None
        best = CHECKPOINT_FILE.read_header(self.path)
        return best if (best.score_env, best.first_step) == (label, self._trainer._run.record.first_step) else None

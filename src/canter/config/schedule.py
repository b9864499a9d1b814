"""Hyperparameters that change over a run."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from canter.arrays import Scalar, namespace


@dataclass(frozen=True)
class Schedule:
    """Goes from `start` to `end` over the first `fraction` of `schedule_steps`, and then holds `end`.

    Any config key that takes a real number takes one, written in a file as `{start: 1e-3, end: 0}`.
    """

    start: float
    end: float
    fraction: float = 1.0
    shape: Literal["linear", "cosine"] = "linear"

    def at(self, progress: Scalar) -> Scalar:
        """The value once the share `progress` of `schedule_steps` is done."""
        xp = namespace(progress)
        done = xp.clip(progress / self.fraction, 0, 1)
        if self.shape == "cosine":
            done = (1 - xp.cos(math.pi * done)) / 2
        return (1 - done) * self.start + done * self.end


def falling(rate: float) -> Any:
    """A learning rate that falls to a twentieth. It never reaches 0, so that a finished run can be trained further."""
    return Schedule(rate, float(f"{rate / 20:.6g}"))

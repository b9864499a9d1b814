"""Hyperparameters that change over a run."""

import math
from dataclasses import dataclass
from typing import Literal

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

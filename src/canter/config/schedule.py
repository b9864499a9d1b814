"""Hyperparameters that change over a run."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from canter.arrays import Scalar, namespace


@dataclass(frozen=True)
class Schedule:
    """A hyperparameter that changes over a run, from `start` to `end`.

    Any float key of a config takes one, except a key that is only an initial value. In a config file it is written as
    `{start: 1e-3, end: 0}`.

    Args:
        start: The value at the beginning of the run.
        end: The final value, which is held once it is reached.
        fraction: The fraction of `schedule_steps`, by default the run's length, after which `end` is reached.
        shape: `"linear"`, or `"cosine"` for half a cosine wave.
    """

    start: float
    end: float
    fraction: float = 1.0
    shape: Literal["linear", "cosine"] = "linear"

    def at(self, progress: Scalar) -> Scalar:
        """Return the schedule's value at a point in the run.

        Args:
            progress: The fraction of `schedule_steps` that is done, as a number or an array.
        """
        xp = namespace(progress)
        done = xp.clip(progress / self.fraction, 0, 1)
        if self.shape == "cosine":
            done = (1 - xp.cos(math.pi * done)) / 2
        return (1 - done) * self.start + done * self.end


def falling(rate: float) -> Any:
    """A learning rate that decays to a twentieth. It never reaches 0, so a finished run can be trained further."""
    return Schedule(rate, float(f"{rate / 20:.6g}"))

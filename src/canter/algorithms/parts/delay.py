"""A step that is taken only once in so many updates."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Metrics
from canter.algorithms.parts.optimize import Model


class Delay(NamedTuple):
    """The state of a delayed step: the updates since it was last taken, and the metrics that it then gave."""

    waited: jax.Array
    metrics: Metrics

    @classmethod
    def start(cls, metric_names: Iterable[str] = ()) -> "Delay":
        """`metric_names` are those that the step gives. They are 0 until it is first taken."""
        return cls(jnp.int32(0), dict.fromkeys(metric_names, jnp.float32(0)))

    def step(self, period: int, take: Callable[[Model], tuple[Model, Metrics]], state: Model) -> tuple[Model, "Delay"]:
        """Counts an update, and on each `period`th replaces `state` by `take(state) -> (state, metrics)`."""
        waited = (self.waited + 1) % period
        state, metrics = jax.lax.cond(waited == 0, take, lambda state: (state, self.metrics), state)
        return state, Delay(waited, metrics)

"""A training step that runs only once every few updates."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Metrics
from canter.algorithms.parts.optimize import Model


class Delay(NamedTuple):
    """The state of a step that runs only once every few updates, such as TD3's delayed actor update.

    Keep it in the algorithm's state. `start` makes the first one.

    Attributes:
        waited: The number of updates since the step last ran.
        metrics: The metrics from the last time that the step ran.
    """

    waited: jax.Array
    metrics: Metrics

    @classmethod
    def start(cls, metric_names: Iterable[str] = ()) -> "Delay":
        """Makes the state of a step that has not run yet.

        Args:
            metric_names: The names of the metrics that the step returns, such as `ACTOR_METRICS`. They are 0 until the
                step first runs.

        Returns:
            The `Delay`.
        """
        return cls(jnp.int32(0), dict.fromkeys(metric_names, jnp.float32(0)))

    def step(self, period: int, take: Callable[[Model], tuple[Model, Metrics]], state: Model) -> tuple[Model, "Delay"]:
        """Counts one update, and runs the delayed step if its turn has come.

        Args:
            period: The number of updates for each run of the step. The first run is in update number `period`.
            take: The step, a function from `state` to `(state, metrics)`.
            state: What the step changes, such as an actor and its target networks.

        Returns:
            `(state, delay)`: the state, which is unchanged if the step did not run, and the new `Delay`.
        """
        waited = (self.waited + 1) % period
        state, metrics = jax.lax.cond(waited == 0, take, lambda state: (state, self.metrics), state)
        return state, Delay(waited, metrics)

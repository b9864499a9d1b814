"""The user's code that runs as training goes."""

from collections.abc import Iterable, Mapping
from typing import Any

from canter.errors import InvalidHyperparameter


class Callback:
    """The base class for your own code that runs during training.

    Override any of the four methods, and pass an instance in a trainer's `callbacks`. Inside a method,
    `trainer.log(...)` adds metrics and `trainer.stop()` ends training. A checkpoint does not hold callbacks.

    Attributes:
        every: The number of steps between calls of `on_step`, which runs at the end of the first iteration that reaches
            each multiple. With None, `on_step` runs for each row of metrics, after the callbacks that have an `every`,
            and sees what they logged.
    """

    every: int | None = None

    def on_start(self, trainer: Any) -> None:
        """Called at the start of each `train` call.

        Args:
            trainer: The trainer that is running.
        """

    def on_step(self, trainer: Any, metrics: Mapping[str, float]) -> None:
        """Called between iterations: every `every` steps, or for each row of metrics if `every` is None.

        Args:
            trainer: The trainer that is running.
            metrics: The latest metrics, by name. An algorithm's own metrics may be missing before its first update.
        """

    def on_error(self, trainer: Any, error: BaseException) -> None:
        """Called when an exception or a signal ends the `train` call, after the run is saved and before `on_end`.

        Args:
            trainer: The trainer that was running.
            error: The exception that `train` is about to raise.
        """

    def on_end(self, trainer: Any, metrics: Mapping[str, float]) -> None:
        """Called last in each `train` call, whether it finished, was stopped or failed.

        Args:
            trainer: The trainer that was running.
            metrics: The last metrics, by name.
        """


def as_callbacks(given: Any) -> list[Callback]:
    callbacks = list(given) if isinstance(given, Iterable) else [] if given is None else [given]
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise InvalidHyperparameter(f"callbacks must be instances of canter.Callback, got {callback!r}.")
    return callbacks

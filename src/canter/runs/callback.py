"""The user's code that runs as training goes."""

from collections.abc import Iterable, Mapping
from typing import Any

from canter.errors import InvalidHyperparameter


class Callback:
    """Override any of the methods. In them, `trainer.stop()` ends training and `trainer.log(...)` adds metrics.

    `on_step` runs at the end of the first iteration that reaches each multiple of `every` steps. With `every=None` it
    runs for each row of metrics, after the callbacks that have an `every`.
    """

    every: int | None = None

    def on_start(self, trainer: Any) -> None:
        """Runs as each `train` call begins."""

    def on_step(self, trainer: Any, metrics: Mapping[str, float]) -> None:
        """Runs between iterations."""

    def on_error(self, trainer: Any, error: BaseException) -> None:
        """Runs before `on_end` if an error or a signal ends the call. The run has been saved by then."""

    def on_end(self, trainer: Any, metrics: Mapping[str, float]) -> None:
        """Runs when a `train` call ends, however it ends."""


def as_callbacks(given: Any) -> list[Callback]:
    callbacks = list(given) if isinstance(given, Iterable) else [] if given is None else [given]
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise InvalidHyperparameter(f"callbacks must be instances of canter.Callback, got {callback!r}.")
    return callbacks

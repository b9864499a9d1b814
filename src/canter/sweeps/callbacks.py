"""The callbacks of a sweep, of which each member has its own."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from canter.config.kinds import check_keys
from canter.errors import InvalidHyperparameter
from canter.runs.callback import Callback, as_callbacks
from canter.training.callbacks import EvalCallback

_STORED_KEYS = ("every", "n_episodes", "seed", "stop_at", "patience", "max_steps", "name")


class Callbacks:
    """Makes each member's callbacks.

    `given` are callbacks to copy, or a function that makes them. `evaluations` are arguments of `EvalCallback`s.
    """

    def __init__(self, given: Any = (), evaluations: Sequence[Mapping[str, Any]] = ()) -> None:
        self._given = given if callable(given) and not isinstance(given, Callback) else as_callbacks(given)
        self._evaluations = evaluations
        for arguments in evaluations:
            check_keys(arguments, _STORED_KEYS, "evaluation")
        found = [callback for callback in self.make() if isinstance(callback, EvalCallback)]
        if isinstance(self._given, list) and any(callback._best_path for callback in found):
            raise InvalidHyperparameter(
                "All members would write to the EvalCallback's best_path. Leave it out: with log_dir, each keeps its "
                "best policy in its own folder."
            )
        self.evaluates = bool(found)
        self.stored = list(filter(None, (callback._arguments(found) for callback in found)))

    def make(self) -> list[Callback]:
        evaluations = [EvalCallback(**arguments) for arguments in self._evaluations]
        if callable(self._given):
            return [*evaluations, *as_callbacks(self._given())]
        try:
            return [*evaluations, *copy.deepcopy(self._given)]
        except Exception as error:
            raise InvalidHyperparameter(
                f"Each member needs its own callbacks, but these cannot be copied ({error}). Pass a function that "
                "makes them: callbacks=lambda: [MyCallback()]."
            ) from error

    def resumed(self, stored: Sequence[Mapping[str, Any]]) -> "Callbacks":
        """With the evaluations that the sweep was started with, unless these have their own."""
        return self if self.evaluates else Callbacks(self._given, stored)


def evaluation_arguments(every: Any, stop_at: Any, n_episodes: int | None = None) -> list[dict[str, Any]]:
    """The arguments of the `EvalCallback` that `eval_every` and `stop_at` ask for, as a list of one or none."""
    given = {"every": every, "stop_at": stop_at, "n_episodes": n_episodes}
    return [] if every is None and stop_at is None else [{key: x for key, x in given.items() if x is not None}]

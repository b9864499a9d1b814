"""Which trackers a run has, and the id by which they know it again."""

import contextlib
import copy
import importlib
import os
import re
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from canter.errors import CheckpointError, InvalidHyperparameter, unknown_name
from canter.runs.folder import SWEEP, Description, RunFolder
from canter.runs.sinks import Sink
from canter.runs.trackers.courier import Delivered, courier_for
from canter.runs.trackers.mlflow_sink import MLflow
from canter.runs.trackers.wandb_sink import WeightsAndBiases

Trackers: TypeAlias = str | Sink | Iterable[str | Sink]

_BUILT_IN: Mapping[str, Callable[[Any], Sink]] = {"mlflow": MLflow, "wandb": WeightsAndBiases}
"""Each is named after its module and its extra, and is made of that module."""
_ID = re.compile("[0-9a-f]{32}")


def as_trackers(given: Trackers | None) -> list[str | Sink]:
    """The `trackers` argument as a list. Raises for an unknown name, a missing package, or what is not a `Sink`."""
    is_one = isinstance(given, str | Sink) or not isinstance(given, Iterable)
    trackers: list[str | Sink] = []
    for tracker in () if given is None else [given] if is_one else given:  # type: ignore[union-attr]
        if isinstance(tracker, str):
            _module(tracker)
        elif isinstance(tracker, type) or not isinstance(tracker, Sink):
            raise InvalidHyperparameter(
                f"A tracker is {' or '.join(map(repr, _BUILT_IN))}, or an object with the methods start, write and "
                f"close of canter.Sink; got {tracker!r}."
            )
        if not any(tracker is x or (isinstance(x, str) and x == tracker) for x in trackers):
            trackers.append(tracker)
    return trackers


def _module(name: str, other_way: str = "") -> Any:
    if name not in _BUILT_IN:
        raise unknown_name("tracker", name, _BUILT_IN)
    if name == "mlflow":  # It would report its use to its makers, even with a local store.
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    try:
        module = importlib.import_module(name)
        if getattr(module, "__file__", "") is None:  # A folder of that name, such as W&B leaves, is importable.
            raise ImportError(f"No module named {name!r}")
    except ImportError as error:
        raise InvalidHyperparameter(
            f'The tracker {name} needs its package ({error}): pip install ".[{name}]"{other_way}'
        ) from error
    return module


class Tracking:
    """A run's trackers. Its folder stores their names and the id; where they connect is set by the user alone."""

    def __init__(self, trackers: Sequence[str | Sink] = ()) -> None:
        self._trackers = list(trackers)
        self._couriers = [courier_for(tracker) for tracker in trackers]
        self._id = uuid.uuid4().hex if trackers else None

    @classmethod
    def resumed(cls, given: Trackers | None, folder: RunFolder | None) -> "Tracking":
        """Of the run in `folder`, by default with the trackers that it had. Those are needed only once it trains."""
        facts = folder and folder.facts()
        stored = list(dict.fromkeys(facts.trackers)) if facts else []
        tracking = cls(stored if given is None else as_trackers(given))
        tracking.continue_from(folder)
        return tracking

    def continue_if_started_again(self, folder: RunFolder, describe: Callable[[], Description]) -> None:
        """A run that was killed before its first checkpoint keeps its id."""
        with contextlib.suppress(CheckpointError):
            if self._trackers and folder.starts_again(describe()):
                self.continue_from(folder)

    def continue_from(self, folder: RunFolder | None) -> None:
        if folder and (facts := folder.facts()) and _ID.fullmatch(facts.tracking_id or ""):
            self._id = facts.tracking_id

    def clone(self) -> "Tracking":
        """For another run that is open at the same time. It has a shallow copy of each of the user's sinks."""
        clone = Tracking([copy.copy(tracker) for tracker in self._trackers])
        clone._couriers = self._couriers
        return clone

    @property
    def facts(self) -> dict[str, Any]:
        """For `run.json`."""
        names = [tracker for tracker in self._trackers if isinstance(tracker, str)]
        return {"trackers": names, "tracking_id": self._id} if self._id else {}

    def check(self) -> None:
        for name in self.facts.get("trackers", ()):
            _module(name, "\nTo go on without it: --track none, or trackers=[]")

    def start(
        self, describe: Callable[[], Description], step: int, title: str, folder: RunFolder | None
    ) -> list[Delivered]:
        if not self._trackers:
            return []
        run = describe()
        facts = {key: value for key, value in run.facts.items() if key not in self.facts}
        name = folder.path.name if folder else f"{title}, seed {facts['seed']}"
        group = folder.path.parent.name if folder and (folder.path.parent / SWEEP).exists() else None
        sinks = [
            Delivered(_BUILT_IN[tracker](_module(tracker)) if isinstance(tracker, str) else tracker, courier)
            for tracker, courier in zip(self._trackers, self._couriers, strict=True)
        ]
        for sink in sinks:
            sink.start(facts | {"id": self._id, "name": name, "group": group, "step": step}, run.config)
        return sinks

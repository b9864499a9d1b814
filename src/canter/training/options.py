"""How a run is driven."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from canter.config.kinds import CountOrZero, NonNegative, parse
from canter.config.paths import user_path
from canter.errors import InvalidHyperparameter
from canter.runs.callback import Callback, as_callbacks
from canter.runs.folder import RunFolder
from canter.runs.trackers.tracking import Tracking


@dataclass
class Options:
    """The Trainer's settings for logging, saving and callbacks. None of them changes what is learned.

    From a command line, `typed` holds the words that named the env and the data, for the advice on how to go on, and
    `episodes` those to play at the end. In a sweep, `spare_folder` is where a member with no `folder` is saved.
    """

    callbacks: Sequence[Callback]
    folder: RunFolder | None
    progress: bool | None
    checkpoint_seconds: float
    env_workers: int | None
    typed: Mapping[str, Sequence[str]] = field(default_factory=dict)
    episodes: int | None = None
    spare_folder: Callable[[], Path] | None = None
    tracking: Tracking = field(default_factory=Tracking)

    @classmethod
    def of(cls, callbacks: Any, log_dir: Any, progress: Any, checkpoint_seconds: Any, env_workers: Any) -> Self:
        """From the Trainer's arguments of these names."""
        return cls(
            as_callbacks(callbacks),
            None if log_dir is None else RunFolder(user_path(log_dir)),
            parse("progress", progress, bool | None),
            parse("checkpoint_seconds", checkpoint_seconds, NonNegative),
            parse("env_workers", env_workers, CountOrZero | None),
        )

    def ray_workers(self, n_workers: Any, ray_address: Any) -> tuple[int, str | None]:
        n_workers = parse("n_workers", n_workers, CountOrZero)
        if n_workers and self.env_workers:
            raise InvalidHyperparameter("env_workers and n_workers both share out the envs. Give one of them.")
        return n_workers, parse("ray_address", ray_address, str | None)

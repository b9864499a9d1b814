"""Every error that Canter raises on purpose, and its warning."""

import difflib
from collections.abc import Iterable


class RlError(Exception):
    """The base of Canter's errors."""


class DimensionMismatch(RlError, ValueError):
    """An array or a space has the wrong shape."""


class InvalidHyperparameter(RlError, ValueError):
    """A name, option or config value is unknown or out of range."""


class InvalidDistribution(RlError, ValueError):
    """The given parameters describe no probability distribution."""


class InsufficientTransitions(RlError):
    """A buffer holds too little for the sample that was asked for."""


class BufferStateError(RlError):
    """A buffer was used out of order, such as an append when it is full."""


class EnvError(RlError):
    """An env could not be made, raised, or broke its own interface."""


class DatasetError(RlError):
    """A dataset is malformed."""


class CheckpointError(RlError):
    """A checkpoint or a run folder cannot be read or written."""


class NonFiniteError(RlError):
    """An observation, reward, loss or priority is NaN or infinite."""


class LearningWarning(UserWarning):
    """A run is not learning. The message gives the likely cause."""


def unknown_name(kind: str, name: object, known: Iterable[str], hint: str | None = None) -> InvalidHyperparameter:
    """The error for a name that is not in `known`. The `hint` is by default the nearest one that is."""
    choices = sorted(known)
    if hint is None:
        spellings = {choice.lower(): choice for choice in choices}
        nearest = difflib.get_close_matches(str(name).lower(), spellings, n=1)
        hint = f"Did you mean {spellings[nearest[0]]!r}?" if nearest else ""
    return InvalidHyperparameter(f"Unknown {kind} {name!r}.{hint and ' '}{hint} Choose from: {', '.join(choices)}.")

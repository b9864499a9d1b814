"""Every error that Canter raises on purpose, and its warning."""

import difflib
from collections.abc import Iterable


class RlError(Exception):
    """The base class of every error that Canter raises on purpose.

    The `canter` command prints such an error's message, without a traceback, and exits with status 2.
    """


class DimensionMismatch(RlError, ValueError):
    """Raised when an array or a space has the wrong shape."""


class InvalidHyperparameter(RlError, ValueError):
    """Raised when an argument, a config key or a name is unknown, out of range, or incompatible with another."""


class InvalidDistribution(RlError, ValueError):
    """Raised when parameters define no valid action distribution, as with an action mask that has no legal action."""


class InsufficientTransitions(RlError):
    """Raised when a replay buffer holds too few transitions for the requested sample."""


class BufferStateError(RlError):
    """Raised when a rollout buffer's methods are called out of order, such as `append` when the buffer is full."""


class EnvError(RlError):
    """Raised when an env cannot be created, raises an exception, or returns something that its interface forbids."""


class DatasetError(RlError):
    """Raised when a dataset cannot be read, is malformed, or can be interpreted in more than one way."""


class CheckpointError(RlError):
    """Raised when a checkpoint or a run folder cannot be read or written."""


class NonFiniteError(RlError):
    """Raised when an observation, reward, loss, gradient or replay priority is NaN or infinite."""


class LearningWarning(UserWarning):
    """A warning that a run shows signs of not learning. The message gives the likely cause."""


def unknown_name(kind: str, name: object, known: Iterable[str], hint: str | None = None) -> InvalidHyperparameter:
    """The error for a name that is not in `known`. The `hint` is by default the nearest one that is."""
    choices = sorted(known)
    if hint is None:
        spellings = {choice.lower(): choice for choice in choices}
        nearest = difflib.get_close_matches(str(name).lower(), spellings, n=1)
        hint = f"Did you mean {spellings[nearest[0]]!r}?" if nearest else ""
    return InvalidHyperparameter(f"Unknown {kind} {name!r}.{hint and ' '}{hint} Choose from: {', '.join(choices)}.")

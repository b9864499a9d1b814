"""Seeding envs that draw from `np.random` or `random`, without disturbing the program's own use of those."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np


def seed_globals(*entropy: int) -> None:
    # Both are Mersenne Twisters, which would give the same numbers from the same words.
    first, second = np.random.SeedSequence(entropy).generate_state(8).reshape(2, 4)
    np.random.seed(first)
    random.seed(second.tobytes())


class GlobalStreams:
    """States of the two global generators, which are in force only inside `in_use`.

    Training has its own, so that neither an evaluation nor the user's code between calls changes what its envs draw.
    """

    def __init__(self) -> None:
        self._states: tuple[Any, Any] | None = None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        outer = _states()
        try:
            if self._states:
                _restore(self._states)
            yield
        finally:
            self._states = _states()
            _restore(outer)


@contextlib.contextmanager
def seeded_globals(*entropy: int) -> Iterator[None]:
    with GlobalStreams().in_use():
        seed_globals(*entropy)
        yield


def position() -> bytes:
    """A snapshot of both global generators, which changes whenever either is drawn from."""
    return pickle.dumps(_states())


def _states() -> tuple[Any, Any]:
    return np.random.get_state(legacy=False), random.getstate()


def _restore(states: tuple[Any, Any]) -> None:
    np.random.set_state(states[0])
    random.setstate(states[1])

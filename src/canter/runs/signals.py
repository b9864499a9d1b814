"""Signals, held back until training is at a point where it can save.

Inside `held` a signal is only noted. It can raise in an `interruptible` block alone, which is put around code that may
take long and that changes no trained state: an env's step, a callback, compiling.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

GRACE_SECONDS = 3.0
"""How long after a signal an `interruptible` block may go on."""

_ALWAYS_STOP = (signal.SIGINT, signal.SIGTERM)
_OTHERS = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGALRM", "SIGPIPE", "SIGBREAK")
_SIGNALS = (*_ALWAYS_STOP, *(getattr(signal, name) for name in _OTHERS if hasattr(signal, name)))


class _Reminder:
    """Once the grace has passed it sends a signal again and again, which wakes the main thread from any wait."""

    def __init__(self, number: int) -> None:
        self._cancelled = threading.Event()
        self._thread = threading.Thread(target=self._remind, args=(threading.get_ident(), number), daemon=True)
        self._thread.start()

    def cancel(self) -> None:
        self._cancelled.set()
        self._thread.join()

    def _remind(self, main: int, number: int) -> None:
        seconds = GRACE_SECONDS
        while not self._cancelled.wait(seconds) and hasattr(signal, "pthread_kill"):
            signal.pthread_kill(main, number)
            seconds = 0.1


class _State(threading.local):
    """Handlers run in the main thread, so training in another is never interrupted."""

    def __init__(self) -> None:
        self.previous: dict[int, Any] = {}
        self.received: int | None = None
        self.deferred: list[int] = []
        self.interruptible = self.releasing = False
        self.reminder: _Reminder | None = None


_state = _State()


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Hold signals back. One that came is raised as the outermost such block ends."""
    outermost = not _state.previous and threading.current_thread() is threading.main_thread()
    was_interruptible, _state.interruptible = _state.interruptible, False
    try:
        for number in _SIGNALS if outermost else ():
            if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                _state.previous[number] = handler
                signal.signal(number, _handle)
        yield
    finally:
        _state.interruptible = was_interruptible
        if outermost:
            number, deferred = _release()
    if outermost:
        for waiting in deferred:
            signal.raise_signal(waiting)
        _raise(number)


class interruptible:
    """In this block a second signal raises, as does the first once `GRACE_SECONDS` have passed."""

    def __enter__(self) -> None:
        self._before, _state.interruptible = _state.interruptible, True

    def __exit__(self, *exception: object) -> None:
        _state.interruptible = self._before


def hold_to_end_of_block() -> None:
    """The rest of this `interruptible` block changes trained state, and must run to its end."""
    _state.interruptible = False


def received() -> int | None:
    """The signal that asked to stop, if any. Call it where it is safe to raise: the program's own handlers run here."""
    while _state.deferred:
        number = _state.deferred.pop(0)
        _state.previous[number](number, None)
    return _state.received


def receive(number: int) -> None:
    """Stop as if this process had got the signal too."""
    _state.received = _state.received or number


def raise_if_received() -> None:
    _raise(received())


def end_grace() -> None:
    """Training has stopped. From here only a further signal interrupts."""
    if _state.reminder:
        _state.reminder.cancel()


def _raise(number: int | None) -> None:
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    if number is not None:
        raise SystemExit(128 + number)


def _handle(number: int, frame: FrameType | None) -> None:
    if number not in _ALWAYS_STOP and callable(own := _state.previous.get(number)):
        own(number, frame) if _state.interruptible else _state.deferred.append(number)
    elif _state.received is None:
        _state.received = number
        _state.reminder = None if _state.releasing else _Reminder(number)
    elif _state.interruptible:
        _state.interruptible = False  # The block may be left before it can say so itself.
        _raise(_state.received)


def _release() -> tuple[int | None, list[int]]:
    """Put the program's handlers back, and return the signals that wait."""
    _state.releasing = True
    try:
        end_grace()
        for number, handler in reversed(_state.previous.items()):  # Ctrl-C's last, since it may raise at once.
            signal.signal(number, handler)
        return _state.received, _state.deferred
    finally:
        _state.__init__()  # type: ignore[misc]


def _release_in_child() -> None:
    """A forked child must not hold back the signal that is to end it."""
    _state.reminder = None
    _release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)

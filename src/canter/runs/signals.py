"""Signals, held back until training is at a point where it can save.

Inside `held` a signal is only noted. It can raise in an `interruptible` block alone, which is put around code that may
take long and that changes no trained state: making, stepping and closing an env, or a callback.
"""

import contextlib
import os
import signal
import threading
import time
import traceback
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
        self.interruptible = self.holding = False
        self.unwinding_until = 0.0
        self.reminder: _Reminder | None = None


_state = _State()


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Hold signals back. One that came is raised as the outermost such block ends."""
    outermost = not _state.holding and threading.current_thread() is threading.main_thread()
    was_interruptible, _state.interruptible = _state.interruptible, False
    try:
        if outermost:
            _state.__init__()  # type: ignore[misc]
            _state.holding = True
        for number in _SIGNALS if outermost else ():
            if (handler := signal.getsignal(number)) not in (signal.SIG_IGN, None):
                _state.previous[number] = handler
                signal.signal(number, _handle)
        yield
    finally:
        _state.interruptible = was_interruptible
        if outermost:
            _state.holding = False  # First, since from here Ctrl-C may cut anything short.
            _release()
            stop, deferred, _state.received, _state.deferred = _state.received, _state.deferred, None, []
    if outermost:
        for waiting in deferred:
            signal.raise_signal(waiting)
        _raise(stop)


class interruptible:
    """In this block a second signal raises, as does the first once `GRACE_SECONDS` have passed.

    An error after a signal gives way to that signal, which has most likely ended an env's own processes too.
    """

    def __enter__(self) -> None:
        self._before, _state.interruptible = _state.interruptible, True

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        _state.interruptible = self._before
        if isinstance(error, Exception) and _state.holding:
            _raise(_state.received)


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
    _state.unwinding_until = 0.0
    if _state.reminder:
        _state.reminder.cancel()


def _raise(number: int | None) -> None:
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    if number is not None:
        raise SystemExit(128 + number)


def _handle(number: int, frame: FrameType | None) -> None:
    # A block that was left in the middle of its own bookkeeping would stay interruptible.
    edges = interruptible.__enter__.__code__, interruptible.__exit__.__code__
    on_edge = any(x.f_code in edges for x, _ in traceback.walk_stack(frame))
    may_raise = _state.holding and _state.interruptible and not on_edge
    if number not in _ALWAYS_STOP and callable(own := _state.previous.get(number)):
        own(number, frame) if may_raise else _state.deferred.append(number)
    elif _state.received is None:
        # A further signal must not raise in between, which would leave a reminder that nothing cancels.
        _state.received, was_interruptible, _state.interruptible = number, _state.interruptible, False
        _state.reminder = _Reminder(number) if _state.holding else None
        _state.interruptible = was_interruptible
    elif may_raise and time.monotonic() >= _state.unwinding_until:
        _state.unwinding_until = time.monotonic() + GRACE_SECONDS  # Its cleanup may hang too, or may swallow this.
        _raise(_state.received)


def _release() -> None:
    """Put the program's handlers back."""
    end_grace()
    for number, handler in reversed(_state.previous.items()):  # Ctrl-C's last, since it may raise at once.
        signal.signal(number, handler)


def _release_in_child() -> None:
    """A forked child must not hold back the signal that is to end it."""
    if _state.holding:
        _state.holding, _state.reminder = False, None
        _release()
    _state.__init__()  # type: ignore[misc]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)

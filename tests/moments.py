"""Trouble at a chosen moment of a call into Canter: a signal, an exception in the user's code, or a failing write.

A moment is a place in the code and the count of its visits, so that a seed finds it again, and so that a place which is
passed once is chosen as often as one in a loop.
"""

import errno
import inspect
import io
import os
import signal
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import canter

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_CANTER = str(Path(canter.__file__).parent) + os.sep
_TRACED = tuple(_CANTER + name for name in ("algorithms", "networks", "primitives", "arrays", "config"))
_USERS = {"step", "reset", "on_start", "on_step", "on_end", "count_yes"}
_WRITES = {id(write) for write in (io.open, os.fsync, os.replace, os.rename, os.mkdir)}


class Jammed(Exception):
    pass


class Place(NamedTuple):
    """`kind` is the trouble that can happen there."""

    kind: str
    file: str
    line: int
    at: str


def _place(frame, event, called):
    """Python runs a signal's handler as a function begins, and as a call to C returns."""
    code, caller = frame.f_code, frame.f_back
    if event == "c_call" and id(called) in _WRITES:
        while frame and not frame.f_code.co_filename.startswith(_CANTER):
            frame = frame.f_back
        if frame and frame.f_code.co_filename.startswith((_CANTER + "runs", _CANTER + "llm")):
            return _named("write", frame, called.__name__)
    elif event == "c_return" and code.co_filename.startswith(_CANTER):
        return _named("signal", frame, called.__name__)
    elif event == "call" and caller and caller.f_code.co_filename.startswith(_CANTER):
        is_users = (
            code.co_name in _USERS and not code.co_filename.startswith(_CANTER) and "torch" not in code.co_filename
        )
        if not code.co_flags & inspect.CO_GENERATOR:  # One that is thrown into runs no handler first.
            return _named("exception" if is_users else "signal", caller, code.co_qualname)
    return None


def _named(kind, frame, at):
    file = frame.f_code.co_filename
    return None if file.startswith(_TRACED) else Place(kind, file.removeprefix(_CANTER), frame.f_lineno or 0, at)


def _watched(work, visit):
    def profile(frame, event, called):
        if event != "return" and (place := _place(frame, event, called)):
            visit(place)

    sys.setprofile(profile)
    try:
        return work()
    finally:
        sys.setprofile(None)


def survey(work):
    """How often `work` visits each place."""
    visits = Counter()
    _watched(work, lambda place: visits.update([place]))
    return visits


class Trouble:
    """One of `visits`, at random. A second signal may follow the first, at once or up to 3,000 moments later."""

    def __init__(self, rng, visits):
        kinds = [kind for kind in ("signal",) * 4 + ("exception", "write") if any(x.kind == kind for x in visits)]
        self.kind = rng.choice(kinds)
        self.place = rng.choice(sorted(place for place in visits if place.kind == self.kind))
        self.visit = rng.randint(1, visits[self.place])
        self.delay = rng.choice([None, 0, int(3000 ** rng.random())]) if self.kind == "signal" else None
        self._numbers, self.sent = rng.choices(SIGNALS, k=2), []
        self.happened, self.result, self.raised = False, None, None

    def __repr__(self):
        return f"{self.place}, visit {self.visit}: {self.sent}, {self.delay} apart, raised {self.raised!r}"

    def during(self, work):
        seen, since = 0, 0

        def visit(place):
            nonlocal seen, since
            if self.happened:
                since += 1
            elif place == self.place and (seen := seen + 1) == self.visit:
                self.happened = True
                self._strike()
            if self.happened and since == self.delay:
                self._strike()

        def ignored(_):
            """Python drops what is raised in a finalizer."""
            self.sent = self.sent[:-1]
            self.happened = bool(self.sent)

        try:
            with mock.patch("sys.unraisablehook", ignored):
                self.result = _watched(work, visit)
        except BaseException as error:
            self.raised = error

    def _strike(self):
        if self.kind == "exception":
            raise Jammed("the gripper jammed")
        if self.kind == "write":
            raise OSError(errno.ENOSPC, "No space left on device")
        number = self._numbers[len(self.sent)]
        # Before and after training, any other would end the tests' process.
        self.sent.append(signal.SIGINT if signal.getsignal(number) == signal.SIG_DFL else number)
        signal.raise_signal(self.sent[-1])

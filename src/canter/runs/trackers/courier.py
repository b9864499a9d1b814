"""The thread that calls a tracker, so that one which fails or hangs costs training nothing."""

import collections
import copy
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from canter.runs.progress import say
from canter.runs.sinks import Sink

PATIENCE_SECONDS = 10.0
"""The longest that the end of a `train` call waits for a tracker."""
STALL_SECONDS = 30.0
"""The end of the process waits for a tracker until one call to it has taken this long."""
MOST_WAITING = 100_000
_WAITING_SHARE = 0.05


class Courier:
    """Makes the calls to one tracker in order, for all the runs that share it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._calls = collections.deque[tuple[Callable[[], None], int]]()
        self._changed = threading.Condition()
        self._n_open, self._is_running, self._is_kept = 0, False, False
        self._patience = PATIENCE_SECONDS
        self._waited_at = self._moved_at = time.monotonic()

    @property
    def is_full(self) -> bool:
        return len(self._calls) >= MOST_WAITING

    def post(self, call: Callable[[], None], opens: int = 0) -> None:
        """`opens` is 1 for a run's first call and -1 for its last. All between are made on the same thread."""
        with self._changed:
            if not self._calls:
                self._moved_at = time.monotonic()
            self._calls.append((call, opens))
            self._changed.notify_all()
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name=f"canter-{self.name}", daemon=True).start()

    def wait(self) -> None:
        """Until all is delivered, or patience is spent. That grows back slowly, so many short calls lose little."""
        with self._changed:
            began = time.monotonic()
            patience = min(PATIENCE_SECONDS, self._patience + _WAITING_SHARE * (began - self._waited_at))
            self._changed.wait_for(lambda: not self._calls, patience)
            self._waited_at = time.monotonic()
            self._patience = max(0.0, patience - (self._waited_at - began))
            if self._calls and not self._is_kept:  # Python waits for this thread before any library's exit handler.
                self._is_kept = True
                threading.Thread(target=self.drain, name=f"canter-{self.name}-drain", daemon=False).start()

    def drain(self) -> None:
        """Wait for as long as the tracker keeps answering."""
        with self._changed:
            while self._calls and (left := self._moved_at + STALL_SECONDS - time.monotonic()) > 0:
                self._changed.wait(left)
            self._is_kept = False
            if self._calls:
                say(f"warning: The tracker {self.name} does not answer, and may lack the latest metrics.")

    def _run(self) -> None:
        while True:
            with self._changed:
                if not self._calls and not self._n_open:
                    self._is_running = False
                    return
                self._changed.wait_for(lambda: self._calls)
                call, opens = self._calls[0]
            call()
            with self._changed:
                self._calls.popleft()
                self._n_open += opens
                self._moved_at = time.monotonic()
                self._changed.notify_all()


_COURIERS = weakref.WeakValueDictionary[str | int, Courier]()


def courier_for(tracker: str | Sink) -> Courier:
    if isinstance(tracker, str):
        return _COURIERS.setdefault(tracker, Courier(tracker))
    return _COURIERS.setdefault(id(tracker), Courier(type(tracker).__name__))


def drain_trackers() -> None:
    """For a process that will be ended from outside, as a Ray task's is."""
    for courier in list(_COURIERS.values()):
        courier.drain()


class Delivered:
    """A sink whose calls a `Courier` makes. Its first failure is reported, and none is raised."""

    def __init__(self, sink: Sink, courier: Courier) -> None:
        self._sink, self.courier = sink, courier
        self._has_started = self._has_failed = False

    def start(self, facts: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        def start(*copies: Any) -> None:
            self._sink.start(*copies)
            self._has_started = True

        self._post(start, copy.deepcopy(facts), copy.deepcopy(config), opens=1)

    def write(self, row: Mapping[str, float]) -> None:
        if self.courier.is_full:
            self._report(f"{MOST_WAITING:,} rows are waiting for it, so further ones are dropped")
        else:
            self._post(self._sink.write, dict(row))

    def close(self, error: BaseException | None) -> None:
        self._post(self._sink.close, error, opens=-1)

    def _post(self, method: Callable[..., None], *arguments: Any, opens: int = 0) -> None:
        def call() -> None:
            try:
                if self._has_started or opens == 1:
                    method(*arguments)
            except BaseException as error:
                self._report(f"{type(error).__name__}: {error}")

        self.courier.post(call, opens)

    def _report(self, cause: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            say(f"warning: The tracker {self.courier.name} failed, and training goes on. {cause}")

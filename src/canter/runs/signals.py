"""Ctrl-C and SIGTERM, held back until training is at a point where it can save."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class Interrupts:
    """In the block the first signal only sets `received`, and a second takes effect at once unless `patient`."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.patient = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def raise_if_received(self) -> None:
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is not None:
            raise SystemExit(128 + self.received)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.patient:
            self.raise_if_received()
        self.received = number

"""The process between the trainer and an env worker, which ends the worker and all that the worker's envs started.

The worker cannot do that itself, since a hung env may hold the GIL. Nor can the kernel: its parent-death signal follows
the thread that started the worker, and reaches none of the worker's children.
"""

import contextlib
import ctypes
import math
import os
import signal
import sys
import time

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_GRACE_SECONDS, _POLL_SECONDS, _MOST_KILL_ROUNDS = 1.0, 0.05, 20


def fork_supervised(trainer: int) -> None:
    """Fork, and return in the child, which is the worker. Call it in a fresh interpreter, before any thread starts.

    The supervisor kills all its descendants on SIGTERM, or a grace period after the worker or the process `trainer` has
    ended. It then exits with the worker's status.
    """
    if not hasattr(os, "fork"):
        return
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans come to this process, even those that left the worker's session.
    supervisor = _Supervisor()
    before = signal.signal(signal.SIGTERM, supervisor.stop)
    if worker := os.fork():
        supervisor.watch(trainer, worker)
        supervisor.kill_descendants(worker)
        os._exit(supervisor.status or 0)
    signal.signal(signal.SIGTERM, before)
    os.setpgid(0, 0)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class _Supervisor:
    def __init__(self) -> None:
        self.status: int | None = None
        self._is_stopped = False

    def stop(self, *_: object) -> None:
        self._is_stopped = True

    def watch(self, trainer: int, worker: int) -> None:
        deadline = math.inf
        while self._reap(worker) and not self._is_stopped and time.monotonic() < deadline:
            if self.status is not None or os.getppid() != trainer:
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            time.sleep(_POLL_SECONDS)

    def kill_descendants(self, worker: int) -> None:
        """In rounds, since one may start another meanwhile; and not for ever, since one may be unkillable."""
        for _ in range(_MOST_KILL_ROUNDS):
            if not self._reap(worker):
                break
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(_POLL_SECONDS)
        with contextlib.suppress(OSError):  # Outside Linux, only their process group leads to orphans.
            os.killpg(worker, signal.SIGKILL)

    def _reap(self, worker: int) -> bool:
        """Collect the children that have ended, and return whether any is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == worker:
                    code = os.waitstatus_to_exitcode(ended[1])
                    self.status = code if code >= 0 else 128 - code  # A signal, as shells report it.
        except ChildProcessError:
            return False
        return True


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))

"""Parts that go wrong in each way that one can on a GPU."""

import os
import signal
import subprocess
import sys
import time

from benchmarks.gpu.rows import need


def sound(rows):
    print("a library's chatter")
    rows.measure({"only": lambda: {"Speed": [1.0, 2.0, 3.0], "Return": float("nan")}})


def failing(rows):
    rows.measure({"first": lambda: 1 / 0, "second": lambda: need("no_such_package"), "third": lambda: {"Speed": 7}})


def killed(rows):
    rows.measure({"first": lambda: {"Speed": 5}, "second": lambda: os.kill(os.getpid(), signal.SIGKILL), "third": dict})


def hanging(rows):
    worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
    rows.measure({"first": lambda: {"Worker": worker.pid}, "second": lambda: time.sleep(100)})


def lacking(rows):
    need("no_such_package")

import contextlib
import random
import signal
import threading
import time

import pytest

from canter.runs import signals
from tests.moments import Trouble, survey


@pytest.fixture
def handler():
    """Sets a signal's handler for one test."""
    previous = {}
    yield lambda number, given: previous.setdefault(number, signal.signal(number, given))
    for number, own in previous.items():
        signal.signal(number, own)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_signals_wait_for_the_end_of_the_outermost_block(name, handler):
    number, done = getattr(signal, name), []
    handler(number, signal.SIG_DFL)
    with pytest.raises(SystemExit) as stopped, signals.held():
        with signals.held():
            signal.raise_signal(number)
            signal.raise_signal(signal.SIGINT)
        done.append(signals.received())
    assert done == [number] and stopped.value.code == 128 + number
    assert signal.getsignal(number) == signal.SIG_DFL and signals.received() is None


def test_a_second_signal_raises_only_where_that_is_allowed():
    done = []
    with pytest.raises(KeyboardInterrupt), signals.held(), signals.interruptible():
        signal.raise_signal(signal.SIGINT)
        with signals.held():
            signal.raise_signal(signal.SIGINT)
        done.append("a save")
        signal.raise_signal(signal.SIGINT)
        done.append("too much")
    assert done == ["a save"]


def test_one_signal_ends_a_wait_that_never_would(monkeypatch):
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.01)
    waited = []
    with pytest.raises(KeyboardInterrupt), signals.held(), signals.interruptible():
        signal.raise_signal(signal.SIGINT)
        waited.append(threading.Event().wait(60))
    time.sleep(0.25)  # No reminder may come late.
    assert not waited


def test_a_second_signal_just_as_the_reminder_starts_leaves_none_running(monkeypatch):
    start, started = threading.Thread.start, []

    def start_and_signal(thread):
        start(thread)
        started.append(thread)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(threading.Thread, "start", start_and_signal)
    with pytest.raises(KeyboardInterrupt), signals.held(), signals.interruptible():
        signal.raise_signal(signal.SIGINT)
    assert [thread.is_alive() for thread in started] == [False]


def test_the_programs_own_handlers_run_at_a_safe_point_and_stop_nothing(handler):
    calls = []
    handler(signal.SIGUSR1, lambda number, frame: calls.append(number))
    handler(signal.SIGHUP, signal.SIG_IGN)
    with signals.held():
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGHUP)
        assert calls == []
        assert signals.received() is None and calls == [signal.SIGUSR1]
        signal.raise_signal(signal.SIGUSR1)
    assert calls == [signal.SIGUSR1] * 2


def test_a_wait_that_follows_a_swallowed_signal_ends_too(monkeypatch):
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.01)
    waited = []
    with pytest.raises(KeyboardInterrupt), signals.held(), signals.interruptible():
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
            time.sleep(5)
        waited.append(threading.Event().wait(5))
    assert not waited


def test_ctrl_c_at_any_moment_leaves_the_next_block_working():
    def block():
        with signals.held(), signals.interruptible():
            signals.received()

    visits, rng = survey(block), random.Random(0)
    for _ in range(1000):
        (trouble := Trouble(rng, visits)).during(block)
        assert isinstance(trouble.raised, KeyboardInterrupt | SystemExit) or not trouble.happened, trouble
        done = []
        with pytest.raises(KeyboardInterrupt), signals.held():
            done.append(signals.received())
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
            done.append("held")
        assert done == [None, "held"] and signal.getsignal(signal.SIGINT) is signal.default_int_handler, trouble

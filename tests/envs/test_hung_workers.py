import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from gymnasium.vector import AsyncVectorEnv

from canter import EnvError
from canter.envs.making import Reading, open_share
from canter.envs.source import EnvSource
from canter.envs.workers import WorkerEnvs
from tests.envs.host_envs import Simulator
from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can follow orphans into other sessions")


def opened(folder, fault, n_workers=1, **options):
    make = functools.partial(Simulator, folder, os.getpid(), fault, **options)
    envs = WorkerEnvs(functools.partial(open_share, make, Reading(False, False), (0,)), n_workers + 1, n_workers)
    envs.reset_all(0)
    return envs


def marked(folder, mark):
    return [int(path.name) for path in folder.glob(f"{mark}/*")]


def alive(pids):
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [pid] * (psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return found


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def interrupted_when(condition, exception, reaches_main_thread=True):
    def interrupt(*_):
        raise exception

    def send():
        wait_until(condition)
        target = threading.main_thread() if reaches_main_thread else threading.current_thread()
        signal.pthread_kill(target.ident, signal.SIGUSR1)

    before, thread = signal.signal(signal.SIGUSR1, interrupt), threading.Thread(target=send)
    try:
        with pytest.raises(exception):
            thread.start()
            yield
    finally:
        thread.join()
        signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("fault", ["sleep", "hold the GIL", None])
def test_a_killed_parent_leaves_no_worker_and_nothing_that_its_env_started(fault, tmp_path):
    # The fork outlives the parent and holds the workers' pipes open, as a data loader's process would.
    script = f"""
import functools, os, pathlib, time, numpy
from canter.envs.making import Reading, open_share
from canter.envs.workers import WorkerEnvs
from tests.envs.host_envs import Simulator, mark
folder = pathlib.Path({str(tmp_path)!r})
make = functools.partial(Simulator, folder, os.getpid(), {fault!r})
envs = WorkerEnvs(functools.partial(open_share, make, Reading(False, False), (0,)), 2, 1)
envs.reset_all(0)
if not (fork := os.fork()):
    time.sleep(100)
    os._exit(0)
mark(folder, "fork", fork)
envs.step(numpy.zeros((2, 1)))
time.sleep(100)
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT) as parent:
        try:
            wait_until(lambda: marked(tmp_path, "stepped") or parent.poll() is not None)
            children = {child.pid for child in psutil.Process(parent.pid).children(recursive=True)}
        finally:
            parent.kill()
    (fork,) = marked(tmp_path, "fork")
    try:
        assert children >= {*marked(tmp_path, "stepped"), *marked(tmp_path, "server")} and marked(tmp_path, "server")
        wait_until(lambda: not alive(children - {fork}))
    finally:
        os.kill(fork, signal.SIGKILL)


@pytest.mark.parametrize(
    ("fault", "exception", "reaches_main_thread"),
    [("sleep", KeyboardInterrupt, True), ("hold the GIL", SystemExit, False)],
)
def test_closing_after_an_interrupted_step_ends_every_hung_worker(fault, exception, reaches_main_thread, tmp_path):
    envs = opened(tmp_path, fault, n_workers=3)
    with interrupted_when(lambda: len(marked(tmp_path, "stepped")) == 3, exception, reaches_main_thread):
        envs.step(np.zeros((4, 1)))
    started = marked(tmp_path, "stepped") + marked(tmp_path, "server")
    assert len(alive(started)) == 6
    envs.close()
    assert not alive(started)


def test_closing_does_not_wait_to_send_the_rest_of_a_message_and_survives_an_interrupt(tmp_path):
    envs, actions = opened(tmp_path, "sleep", action_size=100_000), np.zeros((2, 100_000))
    with interrupted_when(lambda: marked(tmp_path, "stepped"), KeyboardInterrupt):
        envs.step(actions)
    for call in (lambda: envs.step(actions), envs.close):
        with interrupted_when(lambda: time.sleep(0.2) or True, KeyboardInterrupt):
            call()
            time.sleep(60)
    assert not alive(marked(tmp_path, "stepped") + marked(tmp_path, "server"))


def test_a_terminals_signals_reach_the_parent_alone(tmp_path):
    script = f"""
import os, pathlib, signal, numpy
from tests.envs.test_hung_workers import opened
envs, heard = opened(pathlib.Path({str(tmp_path)!r}), None, has_server=False), []
for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM):
    signal.signal(number, lambda number, _: heard.append(number))
    os.killpg(os.getpid(), number)
    assert envs.step(numpy.zeros((2, 1))).rewards.tolist() == [1, 1] and heard[-1] == number
envs.close()
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, start_new_session=True, check=True)
    assert marked(tmp_path, "closed") == marked(tmp_path, "stepped") != []


def test_a_worker_outlives_the_thread_that_started_it_and_closes_its_env(tmp_path):
    made = []
    thread = threading.Thread(target=lambda: made.append(opened(tmp_path, None)))
    thread.start()
    thread.join()
    with contextlib.closing(made[0]) as envs:
        assert envs.step(np.zeros((2, 1))).rewards.tolist() == [1, 1]
    assert marked(tmp_path, "closed") == marked(tmp_path, "stepped") != []
    assert not alive(marked(tmp_path, "server"))


def test_a_crash_is_reported_though_the_envs_own_process_holds_the_pipe(tmp_path):
    with contextlib.closing(opened(tmp_path, "crash")) as envs, pytest.raises(EnvError, match="exit status 137"):
        envs.step(np.zeros((2, 1)))
    assert marked(tmp_path, "server") and not alive(marked(tmp_path, "server"))


@pytest.mark.filterwarnings("ignore:.*pending call")
def test_closing_after_an_interrupted_step_ends_gymnasiums_hung_worker(tmp_path):
    make = functools.partial(Simulator, tmp_path, os.getpid(), "sleep", has_server=False)
    with contextlib.closing(EnvSource(lambda: AsyncVectorEnv([make], context="spawn"))) as source:
        envs = source.open(1)
        envs.reset_all(0)
        with interrupted_when(lambda: marked(tmp_path, "stepped"), KeyboardInterrupt):
            envs.step(np.zeros((1, 1)))
    assert not alive(marked(tmp_path, "stepped"))

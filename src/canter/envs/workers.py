"""Steps a batch of envs in parallel, in this process and in worker processes.

A worker is a fresh interpreter: never a fork, which JAX's threads would not survive, and never a second import of the
user's script. It closes its envs and ends when its input closes. If it hangs, its supervisor kills it.
"""

import contextlib
import itertools
import os
import pickle
import select
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from gymnasium.spaces import Space

from canter.envs import pickling
from canter.envs.vec_env import CLOSE_SECONDS, HostEnvs, VecStep, env_failure
from canter.errors import EnvError
from canter.gpu_memory import JAX_ON_CPU
from canter.spaces import leaves, map_space
from canter.steps import Tree

_BOOT = """
import pickle, sys
sys.path[:], trainer = pickle.load(sys.stdin.buffer)
from canter.envs.supervisor import fork_supervised
fork_supervised(trainer)
from canter.envs.workers import serve
serve()
"""
_SPIN_SECONDS = 1e-3
_WAKE_MILLISECONDS = 100


def _send(pipe: IO[bytes], message: Any) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _receive(pipe: IO[bytes], wake: bool = False) -> Any:
    """Read a message. It polls briefly before it blocks, since waking a core takes as long as an env's step.

    With `wake` it blocks in short spells, so that the handler of a signal that reached another thread can run. That
    suits only a pipe that holds one message at a time, since polling does not see what has been read ahead.
    """
    if hasattr(os, "sched_yield"):
        poller, deadline = select.poll(), time.perf_counter() + _SPIN_SECONDS
        poller.register(pipe, select.POLLIN)
        while not poller.poll(0) and time.perf_counter() < deadline:
            os.sched_yield()
        while wake and not poller.poll(_WAKE_MILLISECONDS):
            pass
    return pickle.load(pipe)


def _to_bytes(space: Space, batch: Tree) -> list[bytes]:
    """Each array of a batch as raw bytes, which is much faster than pickling it."""
    return [np.asarray(x, leaf.dtype).tobytes() for leaf, x in leaves(space, batch)]


def _from_bytes(space: Space, *shares: list[bytes]) -> Tree:
    """Decode batches from `_to_bytes`, and concatenate them."""
    parts = zip(*shares, strict=True)
    return map_space(lambda leaf: _joined(next(parts), leaf.dtype).reshape(-1, *leaf.shape), space)


def _joined(parts: Any, dtype: Any) -> np.ndarray:
    return np.frombuffer(bytearray().join(parts), dtype)


def _encode_step(space: Space, step: VecStep, first_index: int) -> tuple[Any, ...]:
    scalars = (step.rewards.tobytes(), step.terminated.tobytes(), step.truncated.tobytes())
    ends = [[(first_index + index, x) for index, x in found.items()] for found in (step.recorded, step.reported)]
    return _to_bytes(space, step.obs), *scalars, _to_bytes(space, step.final_obs), *ends


def serve() -> None:
    """A worker's main loop: make the envs, then answer calls to them."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What an env prints must stay out of the replies.
    envs = None
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # The parent has hung up.
        recipe, indices = pickle.load(requests)
        while True:
            method, argument = _receive(requests)
            try:
                if envs is None:
                    envs = pickle.loads(recipe)(indices)
                if method == "step":
                    step = envs.step(_from_bytes(envs.action_space, argument))
                    reply: Any = _encode_step(envs.observation_space, step, indices.start)
                else:
                    reply = _to_bytes(envs.observation_space, envs.reset_all(argument))
            except Exception as error:
                reply = error if isinstance(error, EnvError) else env_failure(indices[0], "its worker process", error)
            _send(replies, reply)
    if envs is not None:
        envs.close()


class _Worker:
    """The training process's handle on one worker, which steps the envs at `indices`."""

    def __init__(self, indices: range) -> None:
        self.indices = indices
        # Its own session keeps the terminal's Ctrl-C from it, so that the parent can finish the step and save.
        self.process: subprocess.Popen[bytes] = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            env=os.environ | JAX_ON_CPU,
        )
        self.send((sys.path, os.getpid()))

    def send(self, message: Any) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):  # `receive` reports the death.
            _send(self.process.stdin, message)

    def receive(self) -> Any:
        assert self.process.stdout
        try:
            reply = _receive(self.process.stdout, wake=True)
        except (EOFError, pickle.UnpicklingError):
            span = f"{self.indices[0]} to {self.indices[-1]}"
            raise EnvError(f"The process of envs {span} died with exit status {self.process.wait()}.") from None
        if isinstance(reply, EnvError):
            raise reply
        return reply

    def hang_up(self) -> None:
        """Close the pipes under their buffers: to flush half a message to a hung worker would block."""
        for pipe in (self.process.stdin, self.process.stdout):
            pipe.raw.close()  # type: ignore[union-attr]


def _stop(workers: list[_Worker]) -> None:
    try:
        for worker in workers:
            worker.hang_up()
        _wait_for(workers)
    finally:
        for worker in workers:
            worker.process.terminate()  # This reaches the supervisor, which kills the rest.
        _wait_for(workers)


def _wait_for(workers: list[_Worker]) -> None:
    deadline = time.monotonic() + CLOSE_SECONDS
    for worker in workers:
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.process.wait(deadline - time.monotonic())


class WorkerEnvs:
    """`n_envs` envs, divided equally among this process and `n_workers` others. Results equal `VecEnv`'s.

    Whole infos are not sent back, so `open_share` must handle its envs' masks. After a call raises, the workers may be
    out of step, and the batch must be closed.
    """

    resetting, reset_infos = None, ()

    def __init__(self, open_share: Callable[[range], HostEnvs], n_envs: int, n_workers: int) -> None:
        self.n_envs = n_envs
        own, *shares = (range(x[0], x[-1] + 1) for x in np.array_split(range(n_envs), min(n_workers + 1, n_envs)))
        try:
            recipe = pickling.dumps(open_share)
        except Exception as error:
            raise EnvError(f"The env cannot be sent to a worker process ({error}); use env_workers=0.") from error
        self._workers: list[_Worker] = []
        self._stop_workers = weakref.finalize(self, _stop, self._workers)
        with contextlib.ExitStack() as on_error:
            on_error.callback(self._stop_workers)
            self._workers.extend(map(_Worker, shares))
            for worker in self._workers:
                worker.send((recipe, worker.indices))
            self._own = open_share(own)
            on_error.pop_all()
        self.envs = self._own.envs
        self.observation_space, self.action_space = self._own.observation_space, self._own.action_space

    def reset_all(self, seed: int | None = None) -> Tree:
        for worker in self._workers:
            worker.send(("reset", None if seed is None else seed + worker.indices.start))
        own = _to_bytes(self.observation_space, self._own.reset_all(seed))
        return _from_bytes(self.observation_space, own, *(worker.receive() for worker in self._workers))

    def step(self, actions: Tree) -> VecStep:
        def share(indices: range) -> Tree:
            return map_space(lambda _, x: x[indices.start : indices.stop], self.action_space, actions)

        for worker in self._workers:
            worker.send(("step", _to_bytes(self.action_space, share(worker.indices))))
        space = self.observation_space
        own = _encode_step(space, self._own.step(share(range(self._own.n_envs))), 0)
        replies = [own, *(worker.receive() for worker in self._workers)]
        obs, rewards, terminated, truncated, final_obs, *ends = zip(*replies, strict=True)
        recorded, reported = (dict(itertools.chain(*shares)) for shares in ends)
        flags = _joined(terminated, bool), _joined(truncated, bool)
        seen, final = _from_bytes(space, *obs), _from_bytes(space, *final_obs)
        return VecStep(seen, _joined(rewards, float), *flags, final, (), recorded, reported)

    def close(self) -> None:
        self._stop_workers()
        self._own.close()

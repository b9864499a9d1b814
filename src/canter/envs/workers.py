"""Envs shared out between this process and worker processes.

A worker is a fresh interpreter: never a fork, which JAX's threads would not survive, and never a second import of the
user's script. It ends when its input closes, so it cannot outlive its parent.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import cloudpickle
import numpy as np

from canter.envs.vec_env import Env, VecEnv, VecStep, env_failure
from canter.errors import EnvError
from canter.spaces import map_space
from canter.steps import Tree

_BOOT = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); from canter.envs.workers import serve; serve()"
)


def serve() -> None:
    """A worker's life: make the envs, then answer calls to them."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What an env prints must stay out of the replies.
    recipe, indices = pickle.load(requests)
    envs = None
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            method, argument = pickle.load(requests)
            try:
                if envs is None:
                    make = pickle.loads(recipe)
                    envs = VecEnv([make() for _ in indices], first_index=indices[0])
                reply = getattr(envs, method)(argument)
                reply = replace(reply, infos=()) if method == "step" else reply
            except Exception as error:
                reply = error if isinstance(error, EnvError) else env_failure(indices[0], "its worker process", error)
            pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
    if envs is not None:
        envs.close()


class _Worker:
    def __init__(self, recipe: bytes, indices: range) -> None:
        self.indices = indices
        # Its own session keeps the terminal's Ctrl-C from it, so that the parent can finish the step and save.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT], stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self.send(sys.path)
        self.send((recipe, indices))

    def send(self, message: Any) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):  # `receive` reports the death.
            pickle.dump(message, self.process.stdin, pickle.HIGHEST_PROTOCOL)
            self.process.stdin.flush()

    def receive(self) -> Any:
        assert self.process.stdout
        try:
            reply = pickle.load(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            span = f"{self.indices[0]} to {self.indices[-1]}"
            raise EnvError(f"The process of envs {span} died with exit status {self.process.wait()}.") from None
        if isinstance(reply, EnvError):
            raise reply
        return reply


def _stop(workers: list[_Worker]) -> None:
    for worker in workers:
        try:
            worker.process.communicate(timeout=2)
        except subprocess.TimeoutExpired:
            worker.process.kill()
            worker.process.communicate()


class WorkerEnvs:
    """`n_envs` envs from `make`, in equal shares over this process and `n_workers` others. Results equal `VecEnv`'s."""

    def __init__(self, make: Callable[[], Env], n_envs: int, n_workers: int) -> None:
        self.n_envs = n_envs
        own, *shares = (range(x[0], x[-1] + 1) for x in np.array_split(range(n_envs), min(n_workers + 1, n_envs)))
        try:
            recipe = cloudpickle.dumps(make)
        except Exception as error:
            raise EnvError(f"The env cannot be sent to a worker process ({error}); use env_workers=0.") from error
        self._workers = [_Worker(recipe, share) for share in shares]
        self._stop_workers = weakref.finalize(self, _stop, self._workers)
        with self._stopping_on_error():
            self._own = VecEnv([make() for _ in own])
        self.envs = self._own.envs
        self.observation_space, self.action_space = self._own.observation_space, self._own.action_space

    def reset_all(self, seed: int | None = None) -> Tree:
        return self._join(*self._call("reset_all", lambda share: None if seed is None else seed + share.start))

    def step(self, actions: Tree) -> VecStep:
        steps = self._call("step", lambda s: map_space(lambda _, x: x[s.start : s.stop], self.action_space, actions))
        return VecStep(
            self._join(*(step.obs for step in steps)),
            np.concatenate([step.rewards for step in steps]),
            np.concatenate([step.terminated for step in steps]),
            np.concatenate([step.truncated for step in steps]),
            self._join(*(step.final_obs for step in steps)),
        )

    def close(self) -> None:
        self._stop_workers()
        self._own.close()

    def _call(self, method: str, argument_for: Callable[[range], Any]) -> list[Any]:
        with self._stopping_on_error():
            for worker in self._workers:
                worker.send((method, argument_for(worker.indices)))
            own = getattr(self._own, method)(argument_for(range(self._own.n_envs)))
            return [own, *(worker.receive() for worker in self._workers)]

    def _join(self, *observations: Tree) -> Tree:
        return map_space(lambda _, *parts: np.concatenate(parts), self.observation_space, *observations)

    @contextlib.contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._stop_workers()
            raise

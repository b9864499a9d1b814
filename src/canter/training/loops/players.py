"""Playing a rollout in Python envs: from inside one compiled loop, or with a compiled call for each step."""

import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np

from canter.kernels.xla.exchange import Mailbox
from canter.steps import Seen, Tree
from canter.training.backend import jit_for
from canter.training.executables import Executable
from canter.training.jax_internals import has_one_thread
from canter.training.loops.collector import HostCollector

Act: TypeAlias = Callable[[Any, Any, Seen], tuple[Any, Tree, Tree]]
"""From the weights, the memory and what the policy sees, to `(memory, action, extras)`. It is traced."""


class Player:
    """It makes a compiled call for each step, which suits any device."""

    def __init__(self, act: Act, collector: HostCollector, device: Any) -> None:
        self._act, self._collector, self.device = act, collector, device
        self._program = jit_for(device, act)

    def choose(self, weights: Any, memory: Any) -> tuple[Any, Tree, Tree]:
        """`act` on what the collector last saw, with the action and the extras as NumPy arrays."""
        memory, *chosen = self._program(weights, memory, self._collector.seen)
        return memory, *jax.tree.map(np.asarray, chosen)

    def play(self, weights: Any, memory: Any) -> Any:
        """Step the collector while it wants more, and return the memory."""
        while self._collector.wants_more():
            memory, action, extras = self.choose(weights, memory)
            self._collector.step(action, extras)
        return memory


class LoopingPlayer(Player):
    """Its program loops, and calls Python to step the envs. `device` is a CPU client of one thread.

    XLA may move a program to a thread of its own. The program then returns its action instead, so that envs are stepped
    only on the caller's thread, with the same results. A program that also learned would move in every iteration.
    """

    def __init__(self, act: Act, collector: HostCollector, device: Any) -> None:
        super().__init__(act, collector, device)
        self._mailbox: Any = None
        self._error: BaseException | None = None
        self._has_unplayed_action = False

    def choose(self, weights: Any, memory: Any) -> tuple[Any, Tree, Tree]:
        return self._run(weights, memory, None), *self._chosen()

    def play(self, weights: Any, memory: Any) -> Any:
        while self._collector.wants_more():
            memory = self._run(weights, memory, threading.get_ident())
            if self._has_unplayed_action:
                self._collector.step(*self._chosen())
        return memory

    def _run(self, weights: Any, memory: Any, thread: int | None) -> Any:
        if self._mailbox is None:
            self._prepare(weights, memory)
        self._show()
        self._has_unplayed_action = False
        next(stepping := self._stepping(thread))
        memory, _ = self._mailbox.run(stepping.__next__, self._loop.get(), weights, memory, self._ticket)
        if self._error:
            try:
                raise self._error
            finally:
                self._error = None
        return memory

    def _stepping(self, thread: int | None) -> Iterator[None]:
        """The program resumes this for each action. A function could meet a signal's exception before its `try`."""
        collector, answer = self._collector, self._mailbox.answer
        try:
            yield
            while threading.get_ident() == thread:
                collector.step(*self._chosen())
                if collector.wants_more():
                    self._show()
                    answer()
                yield
            self._has_unplayed_action = True
        except GeneratorExit:
            raise
        except BaseException as error:
            self._error = error
        yield

    def _show(self) -> None:
        for place, value in zip(self._mailbox.incoming, self._seen.flatten_up_to(self._collector.seen), strict=True):
            place[...] = value

    def _chosen(self) -> tuple[Tree, Tree]:
        return self._decision.unflatten([array.copy() for array in self._mailbox.outgoing])

    def _prepare(self, *given: Any) -> None:
        arrays, self._seen = jax.tree.flatten(self._collector.seen)
        mailbox, shapes = Mailbox(arrays), jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), given)

        def play(weights: Any, memory: Any, ticket: jax.Array) -> Any:
            def step(carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
                ticket, seen = mailbox.receive(carry[1])
                memory, *chosen = self._act(weights, carry[0], self._seen.unflatten(seen))
                arrays, self._decision = jax.tree.flatten(tuple(chosen))
                return memory, mailbox.send(ticket, arrays)

            return jax.lax.while_loop(lambda carry: carry[1][-1] > 0, step, (memory, ticket))

        self._ticket = jax.device_put(mailbox.ticket, self.device)
        self._loop = Executable(lambda: jit_for(self.device, play).lower(*shapes, self._ticket), self.device)
        self._mailbox = mailbox


def player_on(device: Any, act: Act, collector: HostCollector) -> Player:
    return (LoopingPlayer if has_one_thread(device) else Player)(act, collector, device)

"""Playing a rollout in Python envs: from inside one compiled loop, or with a compiled call for each step."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from canter.kernels.xla.exchange import LEAVE, Mailbox
from canter.steps import Seen, Tree
from canter.training.backend import jit_for, shapes_of
from canter.training.executables import Executable
from canter.training.jax_internals import has_one_thread
from canter.training.loops.collector import HostCollector
from canter.training.loops.record import Record, assign

PLAY = LEAVE + 1
Act: TypeAlias = Callable[[Any, Any, Seen], tuple[Any, Tree, Tree]]
"""From the weights, the memory and what the policy sees, to `(memory, action, extras)`. It is traced."""


class Player:
    """Collects a rollout from Python envs with a compiled call for each step, which suits any device."""

    def __init__(self, act: Act, collector: HostCollector, device: Any) -> None:
        self._act, self._collector, self.device = act, collector, device
        self._program = jit_for(device, act)
        self._decision: Any = None

    def choose(self, weights: Any, memory: Any) -> Any:
        """`act` on what the collector last saw, and return the memory."""
        # The memory may be one of these arrays, on a device that shares the host's.
        memory, *chosen = self._program(weights, memory, jax.tree.map(np.array, self._collector.seen))
        self._decision = self._decision or Record(chosen)
        assign(self._decision.tree, chosen)
        return memory

    def step(self) -> None:
        """Play what was chosen last."""
        self._collector.step(self._decision)

    def play(self, weights: Any, memory: Any) -> Any:
        """Step the collector while it wants more, and return the memory."""
        while self._collector.wants_more():
            memory = self.choose(weights, memory)
            self.step()
        return memory


class LoopingPlayer(Player):
    """Collects a rollout in one compiled loop that calls Python to step the envs, on a one-thread CPU `device`."""

    def __init__(self, act: Act, collector: HostCollector, device: Any) -> None:
        super().__init__(act, collector, device)
        self._mailbox: Any = None

    def choose(self, weights: Any, memory: Any) -> Any:
        return self._run(weights, memory, None)

    def play(self, weights: Any, memory: Any) -> Any:
        while self._collector.wants_more():
            memory = self._run(weights, memory, self._respond)
            if self._mailbox.is_unanswered:
                self.step()
        return memory

    def _respond(self) -> int:
        self._collector.step(self._decision)
        return PLAY if self._collector.wants_more() else LEAVE

    def _run(self, weights: Any, memory: Any, respond: Callable[[], int] | None) -> Any:
        if self._mailbox is None:
            self._prepare(weights, memory)
        return self._mailbox.run(respond, self._loop.get(), weights, memory, self._ticket)[0]

    def _prepare(self, *given: Any) -> None:
        arrays, structure = jax.tree.flatten(self._collector.seen)
        mailbox, shapes = Mailbox(arrays), shapes_of(given)

        def play(weights: Any, memory: Any, ticket: jax.Array) -> Any:
            def step(carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
                ticket, seen = mailbox.receive(carry[1])
                memory, *chosen = self._act(weights, carry[0], jax.tree.unflatten(structure, seen))
                self._decision = self._decision or Record(chosen)
                return memory, mailbox.send(ticket, jax.tree.leaves(chosen), self._decision.leaves)

            return jax.lax.while_loop(lambda carry: carry[1][-1] == PLAY, step, (memory, ticket))

        self._ticket = jax.device_put(mailbox.ticket(PLAY), self.device)
        self._loop = Executable(lambda: jit_for(self.device, play).lower(*shapes, self._ticket), self.device)
        self._mailbox = mailbox


def player_on(device: Any, act: Act, collector: HostCollector) -> Player:
    return (LoopingPlayer if has_one_thread(device) else Player)(act, collector, device)

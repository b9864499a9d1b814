"""Training on Python envs in one program, which collects and learns, and calls Python only to step them."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canter.kernels.xla.exchange import LEAVE, Mailbox
from canter.runs import signals
from canter.training.jax_internals import keyed_like, unkeyed
from canter.training.learner import Learner
from canter.training.loops.collector import HostCollector
from canter.training.loops.players import PLAY
from canter.training.loops.record import Record, assign
from canter.training.state import LearnerState, Report

_LEARN_AND_LEAVE, _LEARN_AND_PLAY = PLAY + 1, PLAY + 2


class CallingOut:
    """Collects and learns in one compiled program, which calls Python to step the envs.

    The learner's device is a CPU client of one thread, and has its store.

    The program owns the state as it runs, so it lends that to an env or a signal's handler that asks the trainer.
    """

    def __init__(self, learner: Learner, collector: HostCollector) -> None:
        self._learner, self._collector = learner, collector
        rule, leading = learner.rule, (learner.rule.data.n_steps, learner.algorithm.n_envs)
        self._steps = [np.zeros(leading + x.shape, x.dtype) for x in jax.tree.leaves(rule.step_shapes)]
        self._of_seen, self._of_steps = Mailbox(jax.tree.leaves(collector.seen)), Mailbox(self._steps)
        self._tickets = [
            jax.device_put((self._of_seen.ticket(answer), self._of_steps.ticket(LEAVE)), learner.device)
            for answer in range(_LEARN_AND_PLAY + 1)
        ]
        self._report = Record(jax.eval_shape(Report.empty))
        self._decision: Any = None
        self._program = learner.program(
            self._iterate_calling_out, jax.tree.leaves(rule.shapes.memory), *self._tickets[0]
        )
        self._is_running, self._interruptible = threading.Lock(), signals.interruptible()
        self._has_learned, self._n_left = False, 0

    @functools.cached_property
    def can_run(self) -> bool:
        """Not if the algorithm calls Python too: an exception from there would take the state with it."""
        return not self._program.calls_python

    def run(self, n_iterations: int) -> None:
        learner, answer, self._n_left = self._learner, PLAY, n_iterations
        with self._interruptible:
            self._collector.begin(learner.rule.data.n_steps, learner.num_timesteps, signals.received)
        memory = jax.device_put(learner.memory(), learner.device, may_alias=False)
        while answer != LEAVE:
            with self._is_running, learner.lent(self._borrow):
                memory, report = self._of_seen.run(self._respond, self._program, memory, *self._tickets[answer])
            self._count(report)
            answer = self._step() if self._of_seen.is_unanswered else LEAVE

    def _respond(self) -> int:
        self._is_running.release()
        try:
            if self._has_learned:
                self._count(self._report.tree)
            return self._step()
        finally:
            self._is_running.acquire()

    def _count(self, report: Report) -> None:
        if self._has_learned:
            self._has_learned = False
            self._learner.record(1, report)

    def _step(self) -> int:
        learner, collector = self._learner, self._collector
        with self._interruptible:
            collector.step(self._decision)
            if collector.wants_more():
                return PLAY
            goes_on = self._n_left > 1 and not signals.received()
        if (steps := collector.finish()) is None:
            return LEAVE
        assign(self._steps, steps)
        if goes_on:
            collector.begin(len(steps.reward), learner.num_timesteps + steps.reward.size, signals.received)
        self._has_learned, self._n_left = True, self._n_left - 1
        return _LEARN_AND_PLAY if goes_on else _LEARN_AND_LEAVE

    def _borrow(self, places: Sequence[int]) -> list[jax.Array] | None:
        with self._is_running:  # Another thread waits here until the program does.
            if not self._learner.is_lent:
                return None
            arrays = jax.device_put([self._of_seen.borrow(place) for place in places], self._learner.device)
        shapes = jax.tree.leaves(self._learner.rule.shapes)
        return [keyed_like(shapes[place], array) for place, array in zip(places, arrays, strict=True)]

    def _iterate_calling_out(
        self, hyper: jax.Array, state: LearnerState, dataset: Any, memory: list[jax.Array], *tickets: jax.Array
    ) -> tuple[LearnerState, Any]:
        """`memory` joins the state only once its rollout is learned from."""
        rule = self._learner.rule

        def iterate(carry: Any) -> Any:
            state, report, memory, ticket, steps_ticket = carry

            def play(carry: Any) -> Any:
                ticket, seen = self._of_seen.receive(carry[1])
                memory, *chosen = rule.behaviour(hyper, state).act(carry[0], _as(self._collector.seen, seen))
                self._decision = self._decision or Record(chosen)
                lent = [unkeyed(x) for x in jax.tree.leaves(state)]
                sent, outgoing = jax.tree.leaves((chosen, report)), self._decision.leaves + self._report.leaves
                return memory, self._of_seen.send(ticket, sent, outgoing, lent)

            def learn(_: Any, carry: Any) -> Any:
                steps_ticket, steps = self._of_steps.receive(carry[2])
                remembering = carry[0]._replace(memory=memory)
                return *rule.learn(hyper, remembering, dataset, _as(rule.step_shapes, steps)), steps_ticket

            memory, ticket = jax.lax.while_loop(lambda carry: carry[1][-1] == PLAY, play, (memory, ticket))
            # A loop of one turn or none: unlike `lax.cond`, it leaves replay in place.
            turns, start = jnp.where(ticket[-1] > PLAY, 1, 0), (state, report, steps_ticket)
            state, report, steps_ticket = jax.lax.fori_loop(0, turns, learn, start)
            answer = jnp.where(ticket[-1:] == _LEARN_AND_PLAY, jnp.uint32(PLAY), jnp.uint32(LEAVE))
            return state, report, memory, jnp.concatenate([ticket[:-1], answer]), steps_ticket

        start: Any = state, Report.empty(), _as(state.memory, memory), *tickets
        state, report, memory, *_ = jax.lax.while_loop(lambda carry: carry[3][-1] != LEAVE, iterate, start)
        return state, (jax.tree.leaves(memory), report)


def _as(like: Any, leaves: Sequence[Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(like), leaves)

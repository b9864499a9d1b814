"""Training on envs that run in Python: a compiled call to play each rollout, and one for all of its updates."""

from typing import Any

import jax
import numpy as np

from canter.algorithms.multi_agent.sided import lineup_of
from canter.envs.opponents import lined_up, scripted_opponents
from canter.envs.seeding import GlobalStreams
from canter.envs.source import EnvSource
from canter.runs import signals
from canter.steps import Seen, Steps, Tree
from canter.training.backend import device_for_acting, is_large, stepping_on
from canter.training.episodes import EpisodeLog
from canter.training.jax_internals import has_one_thread, keyed_like, unkeyed
from canter.training.learner import Learner
from canter.training.loops.calling_out import CallingOut
from canter.training.loops.collector import HostCollector
from canter.training.loops.loop import Loop
from canter.training.loops.players import player_on
from canter.training.replay.updates import batch_shares
from canter.training.state import LearnerState, Report

_FEW_STEPS = 32


class HostLearning:
    """Learns from steps that were collected outside the compiled program."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._learn, self._learn_round = learner.program(self._traced_learn), learner.program(learner.rule.learn_round)
        self._batch_size = batch_shares(learner.rule.data, learner.dataset)[1]
        self._report: Report | None = None

    def start(self, steps: Steps, memory: list[jax.Array] | None = None) -> None:
        """`memory` has the leaves of the learner's `Memory` after the steps, if it played them itself.

        The updates may still be running when it returns, so `settle` before the next.
        """
        report, store, shares = self._learn(steps, memory), self._learner.store, []
        for drawing in store.rounds(steps, report.updated, self._batch_size):
            metrics, changes = self._learn_round(drawing)
            shares.append(np.asarray(metrics))  # Waiting here keeps calls from queueing up, each with its batches.
            store.settle(changes)
        self._learner.iterations += 1
        self._report = Report(np.sum(shares, axis=0), np.bool_(bool(shares))) if store.is_on_host else report

    def settle(self) -> None:
        """Wait for the updates, and take in their report."""
        report, self._report = self._report, None
        if report:
            self._learner.record(0, report)

    def _traced_learn(
        self, hyper: jax.Array, state: LearnerState, dataset: Any, steps: Steps, memory: list[jax.Array] | None
    ) -> tuple[LearnerState, Report]:
        if memory is not None:
            state = state._replace(memory=jax.tree.unflatten(jax.tree.structure(state.memory), memory))
        return self._learner.rule.learn(hyper, state, dataset, steps)


class HostLoop(Loop):
    """The training loop for Python envs.

    With replay and large networks, the envs take an iteration's first step while the updates before it run.

    That one action comes from the weights before those updates. It is so whatever the env's speed, so that runs repeat.
    """

    def __init__(
        self, learner: Learner, source: EnvSource, episodes: EpisodeLog, seed: int, workers: int | None
    ) -> None:
        self._learner, self._source, self._learning = learner, source, HostLearning(learner)
        rule, n_envs = learner.rule, learner.algorithm.n_envs
        if lineup := lineup_of(learner.algorithm, learner.spec):
            scripted_opponents(lineup)  # One that is missing is refused before any env is made.
        self.envs = self._opened = source.open(n_envs, workers, seed)
        self._streams = GlobalStreams()
        self._collector = HostCollector(lined_up(self.envs, lineup), learner.spec, episodes, seed)
        device = device_for_acting(learner.device, rule.largest_in_act * n_envs, rule.data.n_steps)
        self._player = player_on(device, self._traced_act, self._collector)
        self._overlaps = rule.store.keeps_steps and not rule.store.is_on_host and is_large(rule.multiplications)
        is_brief = has_one_thread(learner.device) and not rule.store.is_on_host and rule.data.n_steps <= _FEW_STEPS
        calls_out = is_brief and not self._overlaps and not rule.calls_env
        self._calling_out = CallingOut(learner, self._collector) if calls_out else None
        self._ahead: list[jax.Array] | None = None
        """The memory after an action that is chosen and not yet played."""

    def run(self, n_iterations: int) -> None:
        with self._streams.in_use(), stepping_on(self._learner.device, self._source):
            if self._calling_out and self._calling_out.can_run:
                self._calling_out.run(n_iterations)
                return
            try:
                for _ in range(n_iterations):
                    if signals.received() or not self._iterate():
                        return
            finally:
                self._learning.settle()

    def restart_episodes(self) -> None:
        self._collector.can_go_on, self._ahead = False, None

    def close(self) -> None:
        self._source.release(self._opened)

    def _iterate(self) -> bool:
        learner, collector, player = self._learner, self._collector, self._player
        ahead, self._ahead = self._ahead, None
        with signals.interruptible():
            collector.begin(learner.rule.data.n_steps, learner.num_timesteps, signals.received)
            if ahead:
                player.step()
        self._learning.settle()
        weights = self._moved((learner.hyper, learner.weights()), player.device)
        with signals.interruptible():
            memory = player.play(weights, ahead or self._moved(learner.memory(), player.device))
        if (steps := collector.finish()) is None:
            return False
        self._ahead = player.choose(weights, memory) if self._overlaps else None
        self._learning.start(steps, self._moved(memory, learner.device))
        return True

    def _moved(self, tree: Tree, device: Any) -> Tree:
        """Between the learner and the player. JAX moves arrays from one client to another only through the host."""
        if self._player.device is self._learner.device:
            return tree
        return jax.tree.map(
            keyed_like, tree, jax.device_put(jax.tree.map(lambda x: np.array(unkeyed(x)), tree), device)
        )

    def _traced_act(self, weights: tuple[jax.Array, list[jax.Array]], leaves: list[jax.Array], seen: Seen) -> Any:
        memory = jax.tree.unflatten(jax.tree.structure(self._learner.rule.shapes.memory), leaves)
        memory, action, extras = self._learner.behaviour(*weights).act(memory, seen)
        return jax.tree.leaves(memory), action, extras

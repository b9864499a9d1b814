"""Training on envs that run in Python: one compiled call for each step, and one for all of an iteration's updates."""

from typing import Any

import jax
import numpy as np

from canter.envs.seeding import GlobalStreams
from canter.envs.source import EnvSource
from canter.runs import signals
from canter.steps import Seen, Steps, Tree
from canter.training.backend import jit_for
from canter.training.episodes import EpisodeLog
from canter.training.learner import Learner
from canter.training.loops.collector import HostCollector, to_numpy
from canter.training.loops.loop import Loop
from canter.training.replay.updates import batch_shares
from canter.training.state import LearnerState, Report


class HostLearning:
    """Learns from steps that were collected outside the compiled program."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._learn, self._learn_round = learner.program(self._traced_learn), learner.program(learner.rule.learn_round)
        self._batch_size = batch_shares(learner.rule.data, learner.dataset)[1]

    def learn(self, steps: Steps, memory: list[jax.Array] | None = None) -> None:
        """`memory` has the leaves of the learner's `Memory` after the steps, if it played them itself."""
        report, store, shares = self._learn(steps, memory), self._learner.store, []
        for drawing in store.rounds(steps, report.updated, self._batch_size):
            metrics, priorities = self._learn_round(drawing)
            shares.append(np.asarray(metrics))  # Waiting here keeps calls from queueing up, each with its batches.
            store.settle(priorities)
        self._learner.record(1, Report(np.sum(shares, axis=0), np.bool_(bool(shares))) if store.is_on_host else report)

    def _traced_learn(
        self, hyper: jax.Array, state: LearnerState, dataset: Any, steps: Steps, memory: list[jax.Array] | None
    ) -> tuple[LearnerState, Report]:
        if memory is not None:
            state = state._replace(memory=jax.tree.unflatten(jax.tree.structure(state.memory), memory))
        return self._learner.rule.learn(hyper, state, dataset, steps)


class HostLoop(Loop):
    def __init__(
        self, learner: Learner, source: EnvSource, episodes: EpisodeLog, seed: int, workers: int | None
    ) -> None:
        self._learner, self._source, self._learning = learner, source, HostLearning(learner)
        self.envs = source.open(learner.algorithm.n_envs, workers, seed)
        self._streams = GlobalStreams()
        self.collector = HostCollector(self.envs, learner.spec, episodes, seed)
        self._act = jit_for(learner.device, self._traced_act)
        self._memory: list[jax.Array] = []

    def run(self, n_iterations: int) -> None:
        with self._streams.in_use():
            for _ in range(n_iterations):
                if signals.received() or (steps := self._collect()) is None:
                    return
                self._learning.learn(steps, self._memory)

    def restart_episodes(self) -> None:
        self.collector.restart_episodes()

    def close(self) -> None:
        self._source.release(self.collector.envs)

    def _collect(self) -> Steps | None:
        learner = self._learner
        hyper, weights, self._memory = learner.hyper, learner.weights(), learner.memory()

        def act(seen: Seen) -> tuple[Tree, Tree]:
            self._memory, action, extras = self._act(hyper, weights, self._memory, seen)
            return to_numpy(action), to_numpy(extras)

        with signals.interruptible():
            return self.collector.collect(act, learner.rule.data.n_steps, learner.num_timesteps, signals.received)

    def _traced_act(self, hyper: jax.Array, weights: list[jax.Array], leaves: list[jax.Array], seen: Seen) -> Any:
        memory = jax.tree.unflatten(jax.tree.structure(self._learner.rule.shapes.memory), leaves)
        memory, action, extras = self._learner.behaviour(hyper, weights).act(memory, seen)
        return jax.tree.leaves(memory), action, extras

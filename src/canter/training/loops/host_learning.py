"""Learning from steps that were collected outside the compiled program: one call for all of an iteration's updates."""

from typing import Any

import jax
import numpy as np

from canter.algorithms import Replay
from canter.steps import Steps
from canter.training.backend import jit_for
from canter.training.learner import Learner, Report
from canter.training.replay.host import HostReplay
from canter.training.replay.updates import Drawn


class HostLearning:
    """`replay` is given if the learner keeps none of its own."""

    def __init__(self, learner: Learner, replay: HostReplay | None) -> None:
        self._learner, self._replay = learner, replay
        self._learn = jit_for(learner.device, self._traced_learn, donate_argnums=1)
        self._learn_drawn = jit_for(learner.device, self._traced_learn_drawn, donate_argnums=1)

    def learn(self, steps: Steps, memory: list[jax.Array] | None = None) -> None:
        """`memory` has the leaves of the learner's `Memory` after the steps, if it played them itself."""
        learner = self._learner
        learner.leaves, report = self._learn(learner.hyper, learner.leaves, memory, steps, learner.dataset)
        learner.record(1, self._learn_from(self._replay, steps, report) if self._replay else report)

    def _learn_from(self, replay: HostReplay, steps: Steps, noted: Report) -> Report:
        learner = self._learner
        assert isinstance(learner.data, Replay)
        replay.add(steps)
        if not (replay.is_ready and np.asarray(noted.updated)):
            return noted._replace(updated=np.False_)
        shares = []
        for done in range(0, learner.data.gradient_steps, replay.batches_per_draw):
            count = min(replay.batches_per_draw, learner.data.gradient_steps - done)
            drawn, indices = replay.draw(count, 0 if done else steps.reward.size)
            learner.leaves, metrics, masses = self._learn_drawn(learner.hyper, learner.leaves, drawn, learner.dataset)
            # Waiting here keeps calls from queueing up, each with its batches.
            shares.append(np.asarray(metrics))
            if indices is not None:
                replay.set_masses(indices, masses)
        return noted._replace(metrics=np.sum(shares, axis=0))

    def _traced_learn(
        self, hyper: jax.Array, leaves: list[jax.Array], memory: list[jax.Array] | None, steps: Steps, store: Any
    ) -> tuple[list[jax.Array], Report]:
        state = self._learner.unflatten(leaves)
        if memory is not None:
            state = state._replace(memory=jax.tree.unflatten(jax.tree.structure(state.memory), memory))
        state, report = self._learner.learn(hyper, state, steps, store)
        return jax.tree.leaves(state), report

    def _traced_learn_drawn(
        self, hyper: jax.Array, leaves: list[jax.Array], drawn: Drawn, store: Any
    ) -> tuple[Any, ...]:
        state, *results = self._learner.learn_drawn(hyper, self._learner.unflatten(leaves), drawn, store)
        return jax.tree.leaves(state), *results

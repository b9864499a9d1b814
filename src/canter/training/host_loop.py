"""Training on envs that run in Python: one compiled call for each step, and one for all of an iteration's updates."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from canter.algorithms import Replay
from canter.envs.source import EnvSource
from canter.steps import Seen, Steps, Tree
from canter.training.checkpoint import Tensors
from canter.training.compiling import jit_for
from canter.training.episodes import EpisodeLog
from canter.training.feeds import Drawn
from canter.training.host_collector import HostCollector
from canter.training.host_replay import HostReplay
from canter.training.learner import Learner, LearnerState, Report


class HostLoop:
    """`replay` is given if the learner keeps none of its own."""

    def __init__(
        self,
        learner: Learner,
        source: EnvSource,
        episodes: EpisodeLog,
        seed: int,
        workers: int | None,
        replay: HostReplay | None = None,
    ) -> None:
        self._learner, self._source, self._replay = learner, source, replay
        self.collector = HostCollector(source.open(learner.algorithm.n_envs, workers), learner.spec, episodes, seed)
        self._memory_places = jax.tree.leaves(learner.places.memory)
        self._memory: list[jax.Array] = []
        self._act = jit_for(learner.device, self._traced_act)
        self._learn = jit_for(learner.device, self._traced_learn, donate_argnums=1)
        self._learn_drawn = jit_for(learner.device, self._traced_learn_drawn, donate_argnums=1)
        self._read_places = self._places_read_by_act()

    def run(self, n_iterations: int, stop_requested: Callable[[], bool]) -> None:
        learner = self._learner
        for _ in range(n_iterations):
            steps = None if stop_requested() else self._collect(stop_requested)
            if steps is None:
                return
            learner.leaves, report = self._learn(learner.hyper, learner.leaves, self._memory, steps)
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
            learner.leaves, metrics, masses = self._learn_drawn(learner.hyper, learner.leaves, drawn)
            # Waiting here keeps calls from queueing up, each with its batches.
            shares.append(np.asarray(metrics))
            if indices is not None:
                replay.set_masses(indices, masses)
        return noted._replace(metrics=np.sum(shares, axis=0))

    def _collect(self, stop_requested: Callable[[], bool]) -> Steps | None:
        learner = self._learner
        hyper, read = learner.hyper, [learner.leaves[place] for place in self._read_places]
        self._memory = [learner.leaves[place] for place in self._memory_places]

        def act(seen: Seen) -> tuple[Tree, Tree]:
            self._memory, action, extras = self._act(hyper, read, self._memory, seen)
            return _to_numpy(action), _to_numpy(extras)

        return self.collector.collect(act, learner.data.n_steps, learner.num_timesteps, stop_requested)

    def restart_episodes(self) -> None:
        self.collector.restart_episodes()

    def tensors(self) -> Tensors:
        """A Python env's own state cannot be saved."""
        return {}

    def close(self) -> None:
        self._source.release(self.collector.envs)

    def _places_read_by_act(self) -> list[int]:
        """Each argument of a compiled call costs time, used or not, and most of the state is optimizers."""
        learner, leaves = self._learner, jax.tree.leaves(self._learner.shapes)
        jaxpr = jax.make_jaxpr(
            lambda leaves, hyper: jax.tree.leaves(learner.behaviour(hyper, learner.unflatten(leaves)))
        )(leaves, learner.hyper).jaxpr
        read = {
            id(variable) for variables in (jaxpr.outvars, *(e.invars for e in jaxpr.eqns)) for variable in variables
        }
        return [place for place in range(len(leaves)) if id(jaxpr.invars[place]) in read]

    def _state(self, leaves: dict[int, jax.Array], memory: list[jax.Array]) -> LearnerState:
        leaves = leaves | dict(zip(self._memory_places, memory, strict=True))
        return jax.tree.map(leaves.get, self._learner.places)

    def _traced_act(self, hyper: jax.Array, read: list[jax.Array], memory: list[jax.Array], seen: Seen) -> Any:
        state = self._state(dict(zip(self._read_places, read, strict=True)), memory)
        new_memory, action, extras = self._learner.behaviour(hyper, state).act(state.memory, seen)
        return jax.tree.leaves(new_memory), action, extras

    def _traced_learn(
        self, hyper: jax.Array, leaves: list[jax.Array], memory: list[jax.Array], steps: Steps
    ) -> tuple[list[jax.Array], Report]:
        state, report = self._learner.learn(hyper, self._state(dict(enumerate(leaves)), memory), steps)
        return jax.tree.leaves(state), report

    def _traced_learn_drawn(self, hyper: jax.Array, leaves: list[jax.Array], drawn: Drawn) -> tuple[Any, ...]:
        state, *results = self._learner.learn_drawn(hyper, self._learner.unflatten(leaves), drawn)
        return jax.tree.leaves(state), *results


def _to_numpy(tree: Tree) -> Tree:
    return np.asarray(tree) if hasattr(tree, "dtype") else jax.tree.map(np.asarray, tree)

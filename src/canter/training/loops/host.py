"""Training on envs that run in Python: one compiled call for each step, and one for all of an iteration's updates."""

from collections.abc import Callable
from typing import Any

import jax

from canter.envs.source import EnvSource
from canter.steps import Seen, Steps, Tree
from canter.training.backend import jit_for
from canter.training.checkpoint.file import Tensors
from canter.training.episodes import EpisodeLog
from canter.training.learner import Learner, LearnerState
from canter.training.loops.collector import HostCollector, to_numpy
from canter.training.loops.host_learning import HostLearning
from canter.training.replay.host import HostReplay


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
        self._learner, self._source, self._learning = learner, source, HostLearning(learner, replay)
        self.collector = HostCollector(source.open(learner.algorithm.n_envs, workers), learner.spec, episodes, seed)
        self._memory_places = jax.tree.leaves(learner.places.memory)
        self._memory: list[jax.Array] = []
        self._act = jit_for(learner.device, self._traced_act)
        self._read_places = self._places_read_by_act()

    def run(self, n_iterations: int, stop_requested: Callable[[], bool]) -> None:
        for _ in range(n_iterations):
            steps = None if stop_requested() else self._collect(stop_requested)
            if steps is None:
                return
            self._learning.learn(steps, self._memory)

    def _collect(self, stop_requested: Callable[[], bool]) -> Steps | None:
        learner = self._learner
        hyper, read = learner.hyper, [learner.leaves[place] for place in self._read_places]
        self._memory = [learner.leaves[place] for place in self._memory_places]

        def act(seen: Seen) -> tuple[Tree, Tree]:
            self._memory, action, extras = self._act(hyper, read, self._memory, seen)
            return to_numpy(action), to_numpy(extras)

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

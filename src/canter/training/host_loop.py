"""Training on envs that run in Python: one compiled call for each step, and one for all of an iteration's updates."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from canter.envs.source import EnvSource
from canter.envs.vec_env import HostEnvs
from canter.steps import Seen, Steps, Tree
from canter.training.checkpoint import Tensors
from canter.training.compiling import jit_for
from canter.training.episodes import EpisodeLog
from canter.training.host_collector import HostCollector
from canter.training.learner import Learner, Report


class HostLoop:
    def __init__(
        self, learner: Learner, source: EnvSource, episodes: EpisodeLog, seed: int, workers: int | None
    ) -> None:
        self._learner, self._source = learner, source
        self.collector = HostCollector(source.open(learner.algorithm.n_envs, workers), learner.spec, episodes, seed)
        self._memory_places = jax.tree.leaves(learner.places.memory)
        self._memory: list[jax.Array] = []
        self._act = jit_for(learner.device, self._traced_act)
        self._learn = jit_for(learner.device, self._traced_learn, donate_argnums=1)

    def run(self, n_iterations: int, stop_requested: Callable[[], bool]) -> None:
        learner = self._learner
        for _ in range(n_iterations):
            steps = None if stop_requested() else self.collect(stop_requested)
            if steps is None:
                return
            learner.leaves, report = self._learn(learner.hyper, learner.leaves, self._memory, steps)
            learner.record(1, report)

    def collect(self, stop_requested: Callable[[], bool]) -> Steps | None:
        learner = self._learner
        hyper, leaves = learner.hyper, learner.leaves
        self._memory = [leaves[index] for index in self._memory_places]

        def act(seen: Seen) -> tuple[Tree, Tree]:
            self._memory, outputs = self._act(hyper, leaves, self._memory, seen)
            return jax.tree.map(np.asarray, outputs)

        return self.collector.collect(act, learner.data.n_steps, learner.num_timesteps, stop_requested)

    def steps_in(self, envs: HostEnvs) -> bool:
        """Whether `envs` share an env object with training."""
        mine, theirs = ({id(env) for env in batch.envs} for batch in (self.collector.envs, envs))
        return not mine.isdisjoint(theirs)

    def restart_episodes(self) -> None:
        self.collector.restart_episodes()

    def tensors(self) -> Tensors:
        """A Python env's own state cannot be saved."""
        return {}

    def close(self) -> None:
        self._source.release(self.collector.envs)

    def _with_memory(self, leaves: list[jax.Array], memory: list[jax.Array]) -> Any:
        replaced = dict(zip(self._memory_places, memory, strict=True))
        return self._learner.unflatten([replaced.get(index, leaf) for index, leaf in enumerate(leaves)])

    def _traced_act(self, hyper: jax.Array, leaves: list[jax.Array], memory: list[jax.Array], seen: Seen) -> Any:
        state = self._with_memory(leaves, memory)
        new_memory, action, extras = self._learner.behaviour(hyper, state).act(state.memory, seen)
        return jax.tree.leaves(new_memory), (action, extras)

    def _traced_learn(
        self, hyper: jax.Array, leaves: list[jax.Array], memory: list[jax.Array], steps: Steps
    ) -> tuple[list[jax.Array], Report]:
        state, report = self._learner.learn(hyper, self._with_memory(leaves, memory), steps)
        return jax.tree.leaves(state), report

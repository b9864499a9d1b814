"""Training on a dataset: many updates in one compiled call, or one fit on the host."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.algorithms import Batch, Fitted
from canter.envs.jax_env import key_from, seed_words
from canter.training.backend import jit_for
from canter.training.learner import Learner, Report, as_words, count_on
from canter.training.replay.dataset import DatasetStore
from canter.training.replay.updates import Learning, dataset_batch

VALIDATION_BATCHES = 4


class Updates(NamedTuple):
    """What one compiled call has done."""

    done: jax.Array
    report: Report

    @classmethod
    def none(cls) -> "Updates":
        return cls(jnp.int32(0), Report.empty())

    @property
    def is_sound(self) -> jax.Array:
        return jnp.isfinite(self.report.metrics).all()

    def report_to(self, learner: Learner) -> None:
        """Raises `NonFiniteError` unless it is sound."""
        learner.record_offline(int(self.done), learner.named(self.report))


class OfflineLoop:
    def __init__(self, learner: Learner) -> None:
        assert learner.dataset
        self._learner, self._store = learner, learner.dataset
        # Replay is left out: it waits, untouched, for an online phase.
        self._places = learner.places.learning._replace(replay=None)
        self._indices = jax.tree.leaves(self._places)
        self.can_validate = len(self._store.held_out) > 0
        self._validate = jit_for(
            learner.device, lambda hyper, leaves, store: self.validation(hyper, self._learning(leaves), store)
        )

    @functools.cached_property
    def program(self) -> Any:
        learner = self._learner
        shapes = jax.tree.leaves(learner.shapes.learning._replace(replay=None))
        return jit_for(learner.device, self._iterate, donate_argnums=1).trace(
            learner.hyper, shapes, self._store, as_words(0), np.int32(0)
        )

    @functools.cached_property
    def _run(self) -> Any:
        return self.program.lower().compile()

    def run(self, n_iterations: int, stop_requested: Callable[[], bool]) -> None:
        learner, program = self._learner, self._run
        leaves, before = [learner.leaves[index] for index in self._indices], as_words(learner.num_timesteps)
        leaves, updates = program(learner.hyper, leaves, self._store, before, np.int32(n_iterations))
        for index, leaf in zip(self._indices, leaves, strict=True):
            learner.leaves[index] = leaf
        updates.report_to(learner)

    def validate(self) -> dict[str, float]:
        if not self.can_validate:
            return {}
        leaves = [self._learner.leaves[index] for index in self._indices]
        return {name: float(x) for name, x in self._validate(self._learner.hyper, leaves, self._store).items()}

    def update(
        self, hyper: jax.Array, store: DatasetStore, before: jax.Array, learning: Learning, updates: Updates
    ) -> tuple[Learning, Updates]:
        learning, report = self._learner.learn_offline(hyper, learning, store, count_on(before, updates.done))
        return learning, Updates(updates.done + 1, report)

    def validation(self, hyper: jax.Array, learning: Learning, store: DatasetStore) -> dict[str, jax.Array]:
        """Always on the same windows and noise, so that a change in the result is a change in the policy."""
        done = jnp.float32(1)
        algorithm, (draw_key, key) = self._learner.algorithm_at(hyper, done), jax.random.split(key_from(seed_words(0)))
        data: Any = algorithm.data()
        drawn = store.draw(draw_key, VALIDATION_BATCHES * data.batch_size, data, held_out=True)
        found = algorithm.validate(learning.agent, dataset_batch(algorithm, learning.scaling, *drawn, done), key)
        return {f"validation_{name}": value for name, value in found.items()}

    def _learning(self, leaves: list[jax.Array]) -> Learning:
        return jax.tree.unflatten(jax.tree.structure(self._places), leaves)

    def _iterate(
        self, hyper: jax.Array, leaves: list[jax.Array], store: DatasetStore, before: jax.Array, n_updates: jax.Array
    ) -> tuple[list[jax.Array], Updates]:
        learning, updates = jax.lax.while_loop(
            lambda carry: (carry[1].done < n_updates) & carry[1].is_sound,
            lambda carry: self.update(hyper, store, before, *carry),
            (self._learning(leaves), Updates.none()),
        )
        return jax.tree.leaves(learning), updates


class FitLoop:
    def __init__(self, learner: Learner, seed: int) -> None:
        self._learner, self._seed = learner, seed

    def run(self, n_iterations: int, stop_requested: Callable[[], bool]) -> None:
        learner, state = self._learner, self._learner.state
        algorithm, store = learner.algorithm.at(1.0), learner.dataset
        assert store and isinstance(algorithm, Fitted)

        def whole(store: DatasetStore, scaling: Any) -> Batch:
            return dataset_batch(algorithm, scaling, *store.at(store.training), jnp.float32(1))

        batch = jax.device_get(jit_for(learner.device, whole)(store, state.learning.scaling))
        agent, metrics = algorithm.fit(jax.device_get(state.learning.agent), batch, self._seed)
        learning = state.learning._replace(agent=jax.device_put(agent, learner.device))
        learner.leaves = jax.tree.leaves(state._replace(learning=learning))
        learner.record_offline(1, metrics)

"""The pure functions that lead from one learner state to the next. Every loop is built from them."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canter.algorithms import Algorithm
from canter.arrays import targets_cpu
from canter.envs.goals import Goals
from canter.envs.jax_env import key_from, seed_words, strongly_typed
from canter.steps import Seen, Spec, Steps
from canter.training.acting import Behaviour, Memory
from canter.training.backend import as_default, check_memory
from canter.training.jax_internals import largest_product
from canter.training.normalization import Scaling
from canter.training.replay.choice import Placement, choose_store
from canter.training.replay.dataset import DatasetArrays, DatasetStore
from canter.training.replay.hindsight import SHARE, Endings, Relabeller, with_pooled_goals, with_pooled_moments
from canter.training.replay.store import Round, Store
from canter.training.replay.updates import clipped, run_updates
from canter.training.state import LearnerState, Learning, MetricSlots, Report, as_real, chosen, count_on


def hyperparameters(algorithm: Algorithm, updates: int, horizon: int | None = None) -> np.ndarray:
    """The schedules' length, the updates done on a dataset alone, then the algorithm's floats."""
    horizon = horizon or algorithm.schedule_steps
    return np.array([horizon or math.inf, updates, *jax.tree.leaves(algorithm)], np.float32)


class LearningRule:
    """The pure functions that initialize a run's state, act with it and update it.

    It takes float hyperparameters as an argument, `hyper`, so one rule serves all runs that differ only in those.
    """

    # These are found while the initial state is traced.
    step_shapes: Steps
    store: Store
    largest_in_act: int
    _relabeller: Relabeller | None = None

    def __init__(self, algorithm: Algorithm, spec: Spec, placement: Placement, device: Any) -> None:
        self.spec, self.slots, self._placement, self._device = spec, MetricSlots(), placement, device
        self.data: Any = algorithm.data()
        self.hindsight_goals: int = getattr(self.data, "hindsight_goals", 0)
        self.steps_per_iteration = self.data.n_steps * algorithm.n_envs
        # No traced code reads schedule_steps, which as a constant would tie the compiled program to one run length.
        self._structure = jax.tree.structure(dataclasses.replace(algorithm, schedule_steps=None))
        self._plain = algorithm
        self.initial_state = jax.jit(self._initial_state)  # So that one trace serves for its shapes and for compiling.
        with as_default(device):
            self.shapes: LearnerState = jax.eval_shape(self.initial_state, hyperparameters(algorithm, 0), seed_words(0))

    @property
    def multiplications(self) -> int:
        """In an update's largest matrix product. A convolution uses its weights many times, as only its trace shows."""
        widest = max((x.size for x in jax.tree.leaves(self.shapes.learning.agent) if x.ndim > 1), default=0)
        is_recurrent = bool(jax.tree.leaves(self.shapes.memory.carry)) and not self._plain.carries_only_noise
        rows = self.store.rows_in_a_pass(self._plain, is_recurrent)
        return max(widest, self.largest_in_act) * rows

    @property
    def calls_env(self) -> bool:
        """Whether an update calls goal functions that are written in Python."""
        return self._relabeller is not None and not self._relabeller.goals.is_traceable

    def relabel_with(self, goals: Goals) -> None:
        """With `hindsight_goals`, call it before an update is traced. A loaded run has no env until it trains."""
        self._relabeller = Relabeller(goals, self.spec, self.hindsight_goals)
        self.slots.faults[SHARE] = self._relabeller.fault

    def scaling_of(self, dataset: DatasetArrays, algorithm: Algorithm) -> Scaling:
        """The statistics that a run on it starts with."""
        scaling = self.shapes.learning.scaling.of_dataset(dataset, algorithm)
        return with_pooled_moments(scaling, self.spec) if self.hindsight_goals else scaling

    def algorithm_at(self, hyper: jax.Array, progress: Any) -> Algorithm:
        return jax.tree.unflatten(self._structure, list(hyper[2:])).at(progress)

    def behaviour(self, hyper: jax.Array, state: LearnerState, collecting: bool = True) -> Behaviour:
        warms_up = collecting and self.data.random_warmup and self.spec.action_kind == "continuous"
        warming_up = ~self._has_started(state.iterations) if warms_up else None
        algorithm = self.algorithm_at(hyper, self._progress(hyper, state.iterations))
        return Behaviour(algorithm, state.learning.agent.policy, state.learning.scaling, warming_up)

    def learn(
        self, hyper: jax.Array, state: LearnerState, dataset: DatasetArrays | None, steps: Steps
    ) -> tuple[LearnerState, Report]:
        """One iteration's steps. A store on the host has no updates here: the report says whether its rounds may."""
        progress, iterations = self._progress(hyper, state.iterations), count_on(state.iterations, 1)
        algorithm, started = self.algorithm_at(hyper, progress), self._has_started(iterations)
        scaling = state.learning.scaling.with_rewards(clipped(algorithm, steps), algorithm.gamma)  # type: ignore[arg-type]
        moved = scaling.with_obs(with_pooled_goals(steps, self.spec) if self.hindsight_goals else steps)
        # An on-policy update must see the very inputs that the policy acted on.
        learning = state.learning._replace(scaling=scaling if self.data.on_policy else moved)
        report = Report.empty()._replace(updated=started)
        if drawing := self.store.add(algorithm, learning.replay, steps, started):
            learning, drawing, total = run_updates(
                algorithm, self.store, learning, drawing, progress, self.slots, dataset, self._relabeller
            )
            learning = learning._replace(replay=self.store.held_after(drawing))
            report = Report(total / self.data.gradient_steps, jnp.asarray(drawing.is_ready))
        learning = learning._replace(scaling=moved) if self.data.on_policy else learning
        return LearnerState(learning, state.memory, iterations), report

    @property
    def learns_without_branching(self) -> bool:
        """Whether a loop that is being traced should guard with `learn_if`. On a GPU, a branch makes the host wait."""
        return not targets_cpu() and self.store.can_undo(self._plain)

    def learn_if(
        self, is_wanted: jax.Array, hyper: jax.Array, state: LearnerState, dataset: DatasetArrays | None, steps: Steps
    ) -> tuple[LearnerState, Report]:
        """`learn`, which runs either way, but leaves the state as it was unless that `is_wanted`."""
        held = state.learning.replay
        after, report = self.learn(hyper, state, dataset, self.store.add_only_if(is_wanted, held, steps))
        before = state.with_learning(replay=self.store.undone(held, after.learning.replay))
        return chosen(is_wanted, after, before), report

    def learn_round(
        self, hyper: jax.Array, state: LearnerState, dataset: DatasetArrays | None, drawing: Round
    ) -> tuple[LearnerState, tuple[jax.Array, Any]]:
        """Updates of the iteration that `learn` has just counted. Gives their share of its metrics, and `changes`."""
        high, low = state.iterations
        progress = self._progress(hyper, jnp.stack([high - (low == 0).astype(jnp.uint32), low - 1]))
        algorithm = self.algorithm_at(hyper, progress)
        learning, drawing, total = run_updates(
            algorithm, self.store, state.learning, drawing, progress, self.slots, dataset, self._relabeller
        )
        return state._replace(learning=learning), (total / self.data.gradient_steps, drawing.changes)

    def learn_offline(
        self, hyper: jax.Array, state: LearnerState, dataset: DatasetArrays, steps_before: jax.Array
    ) -> tuple[LearnerState, Report]:
        """One update on the dataset alone, which counts as one step."""
        progress = jnp.minimum(as_real(steps_before) / hyper[0], 1)
        algorithm, drawing = self.algorithm_at(hyper, progress), Round(dataset, 1, 1)
        learning, _, metrics = run_updates(
            algorithm, DatasetStore(), state.learning, drawing, progress, self.slots, None, self._relabeller
        )
        return state._replace(learning=learning), Report(metrics, jnp.asarray(True))

    def _progress(self, hyper: jax.Array, iterations: jax.Array) -> jax.Array:
        return jnp.minimum((hyper[1] + as_real(iterations) * float(self.steps_per_iteration)) / hyper[0], 1)

    def _has_started(self, iterations: jax.Array) -> jax.Array:
        return (iterations[0] > 0) | (iterations[1] >= -(-self.data.learning_starts // self.steps_per_iteration))

    def _initial_state(self, hyper: jax.Array, words: jax.Array) -> LearnerState:
        algorithm, n_steps = self.algorithm_at(hyper, jnp.float32(0)), self.steps_per_iteration
        init_key, learn_key, act_key = jax.random.split(key_from(words), 3)
        agent, scaling = algorithm.init(init_key, self.spec), Scaling.create(algorithm, self.spec)
        check_memory("Networks of these hidden_sizes", agent, 1, self._device)
        memory = Memory.start(jax.random.key_data(act_key), algorithm, self.spec, algorithm.n_envs)
        acting, step = self._one_step(Behaviour(algorithm, agent.policy, scaling), memory.key)
        self.step_shapes, self.largest_in_act = step, largest_product(acting.jaxpr)
        check_memory(f"A rollout of {n_steps:,} steps", step, n_steps, self._device)
        self.store = choose_store(self._plain, step, self._placement, self._device)
        endings = Endings.unknown() if self.hindsight_goals else None
        learning = Learning(agent, scaling, self.store.empty(algorithm, step), learn_key, endings)
        return jax.tree.map(strongly_typed, LearnerState(learning, memory, jnp.zeros(2, jnp.uint32)))

    def _one_step(self, behaviour: Behaviour, key: jax.Array) -> tuple[Any, Steps]:
        """The trace of acting in one env, and the shapes of its step."""

        def step() -> Steps:
            obs, flag, reward = self.spec.blank_observation(1), jnp.zeros(1, bool), jnp.zeros(1, jnp.float32)
            memory = Memory(key, behaviour.algorithm.collecting_carry(self.spec, 1))
            _, action, extras = behaviour.act(memory, Seen(obs, flag, reward))
            return jax.tree.map(lambda x: x[0], Steps(obs, action, reward, flag, flag, obs, flag, extras))

        return jax.make_jaxpr(step, return_shape=True)()

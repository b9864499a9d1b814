"""The learner: an algorithm's state, and the pure step from collected experience to the next state."""

import copy
import dataclasses
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.algorithms import Algorithm, Recorded, Replay
from canter.arrays import Array
from canter.envs.jax_env import key_from, seed_words, strongly_typed
from canter.errors import NonFiniteError
from canter.primitives import checks
from canter.steps import Seen, Spec, Steps
from canter.training.acting import Behaviour, Memory
from canter.training.backend import RUNS_ONCE, fastest_for, first_of, jit_for, largest_product
from canter.training.normalization import Scaling
from canter.training.replay.dataset import DatasetStore
from canter.training.replay.updates import (
    MAX_METRICS,
    Drawn,
    Learning,
    MetricSlots,
    learn_from_dataset,
    learn_from_drawn,
    learn_from_replay,
    learn_from_rollout,
    replay_for,
    steps_before_updates,
    with_statistics,
)


class LearnerState(NamedTuple):
    """`iterations` is a 64-bit count as two uint32, high then low."""

    learning: Learning
    memory: Memory
    iterations: jax.Array


class Report(NamedTuple):
    """The mean metrics of an iteration's updates, if it had any."""

    metrics: Array
    updated: Array

    @classmethod
    def empty(cls) -> "Report":
        return cls(jnp.zeros(MAX_METRICS, jnp.float32), jnp.asarray(False))


class Learner:
    """Holds the state as a flat list, `leaves`, since flattening Equinox modules on each call would cost more than it.

    Compiled functions take `hyper`, the real-valued hyperparameters, as an argument: changing one compiles nothing.
    A replay of more than `replay_limit` bytes is left out of the state, to be kept on the host.
    `iterations` counts those in an env, and `updates` those on a dataset alone.
    """

    # Both are found while the initial state is traced.
    step_shapes: Steps
    _largest_in_act: int

    def __init__(self, algorithm: Algorithm, spec: Spec, device: Any, replay_limit: float = math.inf) -> None:
        self._home, self._replay_limit = device, replay_limit
        self.spec, self.device, self.data = spec, device, algorithm.data()
        self.steps_per_iteration = self.data.n_steps * algorithm.n_envs
        self.iterations = self.updates = 0
        self.dataset: DatasetStore | None = None
        self.metrics: dict[str, float] = {}
        self._slots = MetricSlots()
        self._leaves: list[jax.Array] | Callable[[], list[jax.Array]] = []
        self._initial_program: Future[Any] | None = None
        # No traced code reads schedule_steps, which as a constant would tie the compiled program to one run length.
        self._algorithm_structure = jax.tree.structure(dataclasses.replace(algorithm, schedule_steps=None))
        self._initial = jax.jit(self._initial_state)  # So that one trace serves for its shapes and for compiling.
        self.shapes: LearnerState = jax.eval_shape(self._initial, _hyper(algorithm, 0), seed_words(0))
        self.replay_is_on_host = isinstance(self.data, Replay) and self.shapes.learning.replay is None
        widest = max((x.size for x in jax.tree.leaves(self.shapes.learning.agent) if x.ndim > 1), default=0)
        # A convolution uses its weights many times over, which only its trace shows.
        self.device = fastest_for(device, max(widest, self._largest_in_act) * self._rows_in_a_pass(algorithm))
        self.configure(algorithm)
        self._structure = jax.tree.structure(self.shapes)
        # The state with each leaf replaced by its place in `leaves`.
        self.places = self.unflatten(list(range(len(jax.tree.leaves(self.shapes)))))

    def configure(self, algorithm: Algorithm) -> None:
        """Take new real-valued hyperparameters, or a new `schedule_steps`."""
        self.algorithm = algorithm
        self.hyper = jax.device_put(_hyper(algorithm, self.updates), self.device)

    def hold(self, store: DatasetStore) -> None:
        check_memory("The dataset", store, 1, self.device)
        self.dataset = jax.device_put(store, self.device)

    def twin(self, algorithm: Algorithm) -> "Learner":
        """One with other real-valued hyperparameters, to be initialized. It shares all that has been traced."""
        twin = copy.copy(self)
        twin.data = algorithm.data()
        twin.configure(algorithm)
        return twin

    def initialize(self, seed: int, scaling: Scaling | None = None) -> None:
        """Compiles on another thread, so that the loop can be traced and compiled meanwhile."""
        hyper, words = self.hyper, seed_words(seed, 1)
        if self._initial_program is None:
            lowered = jit_for(self.device, self._initial, compiler_options=RUNS_ONCE).lower(hyper, words)
            pool = ThreadPoolExecutor(1)
            self._initial_program = pool.submit(lowered.compile)
            pool.shutdown(wait=False)
        program, device = self._initial_program, self.device

        def initial_leaves() -> list[jax.Array]:
            state = program.result()(hyper, words)
            if scaling is not None:
                given = jax.device_put(scaling, device, may_alias=False)
                state = state._replace(learning=state.learning._replace(scaling=given))
            return jax.tree.leaves(state)

        self._leaves = initial_leaves

    @property
    def leaves(self) -> list[jax.Array]:
        if callable(self._leaves):
            self._leaves = self._leaves()
        return self._leaves

    @leaves.setter
    def leaves(self, leaves: list[jax.Array] | Callable[[], list[jax.Array]]) -> None:
        """A function is called once they are needed."""
        self._leaves = leaves

    @property
    def state(self) -> LearnerState:
        return self.unflatten(self.leaves)

    @property
    def num_timesteps(self) -> int:
        return self.updates + self.iterations * self.steps_per_iteration

    def copy_of_agent(self) -> Any:
        """On the device that was asked for, which the user's own arrays can be used with."""
        return jax.device_put(self.state.learning.agent, first_of(self._home), may_alias=False)

    def unflatten(self, leaves: list[Any]) -> LearnerState:
        return jax.tree.unflatten(self._structure, leaves)

    def behaviour(self, hyper: jax.Array, state: LearnerState, collecting: bool = True) -> Behaviour:
        warms_up = isinstance(self.data, Replay) and self.data.random_warmup and self.spec.action_kind == "continuous"
        warming_up = ~self._has_started(state.iterations) if warms_up and collecting else None
        algorithm = self.algorithm_at(hyper, self._progress(hyper, state.iterations))
        return Behaviour(algorithm, state.learning.agent.policy, state.learning.scaling, warming_up)

    def learn(
        self, hyper: jax.Array, state: LearnerState, steps: Steps, store: DatasetStore | None
    ) -> tuple[LearnerState, Report]:
        """With replay on the host it only takes note of `steps`, and reports whether `learn_drawn` may follow."""
        progress = self._progress(hyper, state.iterations)
        iterations = count_on(state.iterations, 1)
        arguments = (self.algorithm_at(hyper, progress), state.learning, steps, progress, self._slots)
        if self.replay_is_on_host:
            learning = state.learning._replace(scaling=with_statistics(arguments[0], state.learning.scaling, steps))
            metrics, updated = Report.empty().metrics, self._has_started(iterations)
        elif isinstance(self.data, Replay):
            learning, metrics, updated = learn_from_replay(*arguments, self._has_started(iterations), store)
        else:
            (learning, metrics), updated = learn_from_rollout(*arguments), jnp.asarray(True)
        return LearnerState(learning, state.memory, iterations), Report(metrics, updated)

    def learn_drawn(
        self, hyper: jax.Array, state: LearnerState, drawn: Drawn, store: DatasetStore | None
    ) -> tuple[LearnerState, jax.Array, Any]:
        """Updates of the iteration that `learn` has just counted. The further results are `learn_from_drawn`'s."""
        high, low = state.iterations
        progress = self._progress(hyper, jnp.stack([high - (low == 0).astype(jnp.uint32), low - 1]))
        algorithm = self.algorithm_at(hyper, progress)
        learning, metrics, masses = learn_from_drawn(algorithm, state.learning, drawn, progress, self._slots, store)
        return state._replace(learning=learning), metrics, masses

    def learn_offline(
        self, hyper: jax.Array, learning: Learning, store: DatasetStore, steps_before: jax.Array
    ) -> tuple[Learning, Report]:
        progress = jnp.minimum(_as_real(steps_before) / hyper[0], 1)
        learning, metrics = learn_from_dataset(
            self.algorithm_at(hyper, progress), learning, store, progress, self._slots
        )
        return learning, Report(metrics, jnp.asarray(True))

    def record(self, iterations: int, report: Report) -> None:
        """Count finished iterations, and take in the report of the last."""
        self.iterations += iterations
        if np.asarray(report.updated):
            self._take(self.named(report))

    def record_offline(self, updates: int, metrics: dict[str, float]) -> None:
        self.updates += updates
        self.configure(self.algorithm)
        self._take(metrics)

    def named(self, report: Report) -> dict[str, float]:
        return dict(zip(self._slots.names, np.asarray(report.metrics).tolist(), strict=False))

    def _take(self, metrics: dict[str, float]) -> None:
        self.metrics = metrics
        if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
            raise NonFiniteError(
                f"The loss or its gradient was not finite in the update at step {self.num_timesteps:,} "
                f"({', '.join(f'{name} = {metrics[name]}' for name in sorted(broken))}). "
                "Try a lower learning_rate, or normalize_obs and normalize_reward."
            )

    def algorithm_at(self, hyper: jax.Array, progress: Any) -> Algorithm:
        return jax.tree.unflatten(self._algorithm_structure, list(hyper[2:])).at(progress)

    def _progress(self, hyper: jax.Array, iterations: jax.Array) -> jax.Array:
        return jnp.minimum((hyper[1] + _as_real(iterations) * float(self.steps_per_iteration)) / hyper[0], 1)

    def _has_started(self, iterations: jax.Array) -> jax.Array:
        assert isinstance(self.data, Replay)
        return (iterations[0] > 0) | (iterations[1] >= -(-self.data.learning_starts // self.steps_per_iteration))

    def _rows_in_a_pass(self, algorithm: Algorithm) -> int:
        if isinstance(self.data, Recorded):  # Acting already takes in a whole window.
            return self.data.batch_size
        if not isinstance(self.data, Replay):
            return getattr(algorithm, "batch_size", None) or self.steps_per_iteration
        # A policy with memory is run over whole windows too. Otherwise a window is only summed into an n-step return.
        whole = self.data.whole_windows or jax.tree.leaves(self.shapes.memory.carry)
        return self.data.batch_size * (self.data.window if whole else 1)

    def _initial_state(self, hyper: jax.Array, words: jax.Array) -> LearnerState:
        algorithm = self.algorithm_at(hyper, jnp.float32(0))
        init_key, learn_key, act_key = jax.random.split(key_from(words), 3)
        agent, scaling = algorithm.init(init_key, self.spec), Scaling.create(algorithm, self.spec)
        check_memory("Networks of these hidden_sizes", agent, 1, self.device)
        memory = Memory(jax.random.key_data(act_key), algorithm.initial_carry(self.spec, algorithm.n_envs))
        acting, step = self._one_step(Behaviour(algorithm, agent.policy, scaling), memory.key)
        self.step_shapes, self._largest_in_act = step, largest_product(acting.jaxpr)
        check_memory(f"A rollout of {self.steps_per_iteration:,} steps", step, self.steps_per_iteration, self.device)
        replay = None
        if isinstance(self.data, Replay | Recorded):
            sampled = self.data.batch_size * self.data.window
            check_memory(f"A batch_size of {self.data.batch_size:,}", step, sampled, self.device)
        if isinstance(self.data, Replay):
            steps_before_updates(algorithm)  # It refuses a capacity that is too small.
            if bytes_in(step) * self.data.capacity <= self._replay_limit:
                check_memory(f"A buffer_size of {self.data.capacity:,}", step, self.data.capacity, self.device)
                replay = replay_for(algorithm).init(step)
        state = LearnerState(Learning(agent, scaling, replay, learn_key), memory, jnp.zeros(2, jnp.uint32))
        return jax.tree.map(strongly_typed, state)

    def _one_step(self, behaviour: Behaviour, key: jax.Array) -> tuple[Any, Steps]:
        """The trace of acting in one env, and the shapes of its step."""

        def step() -> Steps:
            obs, flag, reward = self.spec.blank_observation(1), jnp.zeros(1, bool), jnp.zeros(1, jnp.float32)
            memory = Memory(key, behaviour.algorithm.initial_carry(self.spec, 1))
            _, action, extras = behaviour.act(memory, Seen(obs, flag, reward))
            return jax.tree.map(lambda x: x[0], Steps(obs, action, reward, flag, flag, obs, flag, extras))

        return jax.make_jaxpr(step, return_shape=True)()


def bytes_in(tree: Any) -> int:
    return sum(math.prod(jnp.shape(x)) * jnp.result_type(x).itemsize for x in jax.tree.leaves(tree))


def as_words(count: int) -> np.ndarray:
    """A 64-bit count as two uint32, high then low."""
    return np.array(divmod(count, 2**32), np.uint32)


def count_on(words: jax.Array, more: Any) -> jax.Array:
    low = words[1] + jnp.asarray(more, jnp.uint32)
    return jnp.stack([words[0] + (low < words[1]).astype(jnp.uint32), low])


def _as_real(words: jax.Array) -> jax.Array:
    high, low = words.astype(jnp.float32)
    return high * 2.0**32 + low


def _hyper(algorithm: Algorithm, updates: int) -> np.ndarray:
    return np.array([algorithm.schedule_steps or math.inf, updates, *jax.tree.leaves(algorithm)], np.float32)


def check_memory(what: str, tree: Any, copies: int, device: Any) -> None:
    checks.fits_in_memory(what, bytes_in(tree) * copies, (first_of(device).memory_stats() or {}).get("bytes_limit"))

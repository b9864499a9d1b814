"""The learner: an algorithm's state, and the pure step from collected experience to the next state."""

import dataclasses
import math
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.algorithms import Algorithm, Replay
from canter.arrays import Array
from canter.envs.jax_env import key_from, seed_words, strongly_typed
from canter.errors import NonFiniteError
from canter.primitives import checks
from canter.steps import Seen, Spec, Steps
from canter.training.acting import Behaviour, Memory
from canter.training.compiling import RUNS_ONCE, fastest_for, jit_for, largest_product
from canter.training.feeds import (
    MAX_METRICS,
    Drawn,
    Learning,
    MetricSlots,
    learn_from_drawn,
    learn_from_replay,
    learn_from_rollout,
    replay_for,
    steps_before_updates,
    with_statistics,
)
from canter.training.scaling import Scaling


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
    """

    # Both are found while the initial state is traced.
    step_shapes: Steps
    _largest_in_act: int

    def __init__(self, algorithm: Algorithm, spec: Spec, device: Any, replay_limit: float = math.inf) -> None:
        self._home, self._replay_limit = device, replay_limit
        self.spec, self.device, self.data = spec, device, algorithm.data()
        self.steps_per_iteration = self.data.n_steps * algorithm.n_envs
        self.iterations = 0
        self.metrics: dict[str, float] = {}
        self._slots = MetricSlots()
        self._leaves: list[jax.Array] | Future[list[jax.Array]] = []
        # No traced code reads schedule_steps, which as a constant would tie the compiled program to one run length.
        self._algorithm_structure = jax.tree.structure(dataclasses.replace(algorithm, schedule_steps=None))
        self._initial = jax.jit(self._initial_state)  # So that one trace serves for its shapes and for compiling.
        self.shapes: LearnerState = jax.eval_shape(self._initial, _hyper(algorithm), seed_words(0))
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
        self.hyper = jax.device_put(_hyper(algorithm), self.device)

    def initialize(self, seed: int) -> None:
        """Compiles on another thread, so that the loop can be traced and compiled meanwhile."""
        hyper, words = self.hyper, seed_words(seed, 1)
        lowered = jit_for(self.device, self._initial, compiler_options=RUNS_ONCE).lower(hyper, words)
        pool = ThreadPoolExecutor(1)
        self._leaves = pool.submit(lambda: jax.tree.leaves(lowered.compile()(hyper, words)))
        pool.shutdown(wait=False)

    @property
    def leaves(self) -> list[jax.Array]:
        if isinstance(self._leaves, Future):
            self._leaves = self._leaves.result()
        return self._leaves

    @leaves.setter
    def leaves(self, leaves: list[jax.Array]) -> None:
        self._leaves = leaves

    @property
    def state(self) -> LearnerState:
        return self.unflatten(self.leaves)

    @property
    def num_timesteps(self) -> int:
        return self.iterations * self.steps_per_iteration

    def copy_of_agent(self) -> Any:
        """On the device that was asked for, which the user's own arrays can be used with."""
        return jax.device_put(self.state.learning.agent, self._home, may_alias=False)

    def unflatten(self, leaves: list[Any]) -> LearnerState:
        return jax.tree.unflatten(self._structure, leaves)

    def behaviour(self, hyper: jax.Array, state: LearnerState, collecting: bool = True) -> Behaviour:
        warms_up = isinstance(self.data, Replay) and self.data.random_warmup and self.spec.action_kind == "continuous"
        warming_up = ~self._has_started(state.iterations) if warms_up and collecting else None
        algorithm = self._algorithm_at(hyper, self._progress(hyper, state.iterations))
        return Behaviour(algorithm, state.learning.agent.policy, state.learning.scaling, warming_up)

    def learn(self, hyper: jax.Array, state: LearnerState, steps: Steps) -> tuple[LearnerState, Report]:
        """With replay on the host it only takes note of `steps`, and reports whether `learn_drawn` may follow."""
        progress = self._progress(hyper, state.iterations)
        high, low = state.iterations[0], state.iterations[1] + 1
        iterations = jnp.stack([high + (low == 0).astype(jnp.uint32), low])
        arguments = (self._algorithm_at(hyper, progress), state.learning, steps, progress, self._slots)
        if self.replay_is_on_host:
            learning = state.learning._replace(scaling=with_statistics(arguments[0], state.learning.scaling, steps))
            metrics, updated = Report.empty().metrics, self._has_started(iterations)
        elif isinstance(self.data, Replay):
            learning, metrics, updated = learn_from_replay(*arguments, self._has_started(iterations))
        else:
            (learning, metrics), updated = learn_from_rollout(*arguments), jnp.asarray(True)
        return LearnerState(learning, state.memory, iterations), Report(metrics, updated)

    def learn_drawn(self, hyper: jax.Array, state: LearnerState, drawn: Drawn) -> tuple[LearnerState, jax.Array, Any]:
        """Updates of the iteration that `learn` has just counted. The further results are `learn_from_drawn`'s."""
        high, low = state.iterations
        progress = self._progress(hyper, jnp.stack([high - (low == 0).astype(jnp.uint32), low - 1]))
        algorithm = self._algorithm_at(hyper, progress)
        learning, metrics, masses = learn_from_drawn(algorithm, state.learning, drawn, progress, self._slots)
        return state._replace(learning=learning), metrics, masses

    def record(self, iterations: int, report: Report) -> None:
        """Count finished iterations, and take in the report of the last."""
        self.iterations += iterations
        if np.asarray(report.updated):
            self.metrics = dict(zip(self._slots.names, np.asarray(report.metrics).tolist(), strict=False))
            if broken := [name for name, value in self.metrics.items() if not math.isfinite(value)]:
                raise NonFiniteError(
                    f"The loss or its gradient was not finite in the update at step {self.num_timesteps:,} "
                    f"({', '.join(f'{name} = {self.metrics[name]}' for name in sorted(broken))}). "
                    "Try a lower learning_rate, or normalize_obs and normalize_reward."
                )

    def _algorithm_at(self, hyper: jax.Array, progress: Any) -> Algorithm:
        return jax.tree.unflatten(self._algorithm_structure, list(hyper[1:])).at(progress)

    def _progress(self, hyper: jax.Array, iterations: jax.Array) -> jax.Array:
        high, low = iterations.astype(jnp.float32)
        return jnp.minimum((high * 2.0**32 + low) * float(self.steps_per_iteration) / hyper[0], 1)

    def _has_started(self, iterations: jax.Array) -> jax.Array:
        assert isinstance(self.data, Replay)
        return (iterations[0] > 0) | (iterations[1] >= -(-self.data.learning_starts // self.steps_per_iteration))

    def _rows_in_a_pass(self, algorithm: Algorithm) -> int:
        if not isinstance(self.data, Replay):
            return getattr(algorithm, "batch_size", None) or self.steps_per_iteration
        # A policy with memory is run over whole windows too. Otherwise a window is only summed into an n-step return.
        whole = self.data.whole_windows or jax.tree.leaves(self.shapes.memory.carry)
        return self.data.batch_size * (self.data.window if whole else 1)

    def _initial_state(self, hyper: jax.Array, words: jax.Array) -> LearnerState:
        algorithm = self._algorithm_at(hyper, jnp.float32(0))
        init_key, learn_key, act_key = jax.random.split(key_from(words), 3)
        agent, scaling = algorithm.init(init_key, self.spec), Scaling.create(algorithm, self.spec)
        _check_memory("Networks of these hidden_sizes", agent, 1, self.device)
        memory = Memory(jax.random.key_data(act_key), algorithm.initial_carry(self.spec, algorithm.n_envs))
        acting, step = self._one_step(Behaviour(algorithm, agent.policy, scaling), memory.key)
        self.step_shapes, self._largest_in_act = step, largest_product(acting.jaxpr)
        _check_memory(f"A rollout of {self.steps_per_iteration:,} steps", step, self.steps_per_iteration, self.device)
        replay = None
        if isinstance(self.data, Replay):
            steps_before_updates(algorithm)  # It refuses a capacity that is too small.
            sampled = self.data.batch_size * self.data.window
            _check_memory(f"A batch_size of {self.data.batch_size:,}", step, sampled, self.device)
            if bytes_in(step) * self.data.capacity <= self._replay_limit:
                _check_memory(f"A buffer_size of {self.data.capacity:,}", step, self.data.capacity, self.device)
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


def _hyper(algorithm: Algorithm) -> np.ndarray:
    return np.array([algorithm.schedule_steps or math.inf, *jax.tree.leaves(algorithm)], np.float32)


def _check_memory(what: str, tree: Any, copies: int, device: Any) -> None:
    checks.fits_in_memory(what, bytes_in(tree) * copies, (device.memory_stats() or {}).get("bytes_limit"))

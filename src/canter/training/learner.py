"""The learner: one run's state on its device, and the only code that hands that state to a compiled call."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from canter.algorithms import Algorithm
from canter.envs.jax_env import seed_words
from canter.errors import NonFiniteError
from canter.steps import Spec
from canter.training.acting import Behaviour
from canter.training.backend import RUNS_ONCE, check_memory, check_not_forked, fastest_for, first_of, jit_for
from canter.training.checkpoint.origin import Origin
from canter.training.executables import Executable, make_room
from canter.training.jax_internals import inputs_read
from canter.training.normalization import Scaling
from canter.training.replay.choice import Placement
from canter.training.replay.dataset import DatasetArrays
from canter.training.replay.rows import Rows
from canter.training.rule import LearningRule, hyperparameters
from canter.training.state import LearnerState, Report
from canter.training.teaching.rule import TaughtRule, taught_rule
from canter.training.teaching.teacher import Teacher
from canter.training.warm_start.rule import WarmRule


def rule_for(
    algorithm: Algorithm, spec: Spec, placement: Placement, origin: Origin | None, teacher: Teacher | None, device: Any
) -> LearningRule:
    given = algorithm, spec, placement, device
    if teacher:
        return taught_rule(teacher, origin, *given)
    return WarmRule(*given, origin.tanh_mean) if origin else LearningRule(*given)


class Learner:
    """One run's training state on its device.

    Holds the state as a flat list, since flattening Equinox modules on each call would cost more than the call.

    `iterations` counts those in an env, and `updates` those on a dataset alone. A run with `init_from` has an `origin`.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        spec: Spec,
        device: Any,
        placement: Placement,
        origin: Origin | None = None,
        teacher: Teacher | None = None,
    ) -> None:
        make_room()
        self.rule = rule = rule_for(algorithm, spec, placement, origin, teacher, device)
        self.spec, self.store, self._home = spec, copy.copy(rule.store), device
        self.device = fastest_for(device, rule.multiplications)
        self.iterations = self.updates = 0
        self.dataset: DatasetArrays | None = None
        self.metrics: dict[str, float] = {}
        self.configure(algorithm)
        self._shapes, self._structure = jax.tree.flatten(rule.shapes)
        self._leaves: list[jax.Array] | Callable[[], LearnerState] = []
        self._is_placed = False
        initial = jit_for(self.device, rule.initial_state, compiler_options=RUNS_ONCE)
        self._lower_initial = functools.partial(initial.lower, self.hyper, seed_words(0))
        self._initial = Executable(self._lower_initial, self.device)
        self._read_by_acting: list[int] = []
        self._borrow: Any = None
        self._memory_leaves = len(jax.tree.leaves(rule.shapes.memory))

    def configure(self, algorithm: Algorithm, horizon: int | None = None) -> None:
        """Take new float hyperparameters, and the steps that schedules span."""
        self.algorithm, self._horizon = algorithm, horizon
        self.hyper = jax.device_put(hyperparameters(algorithm, self.updates, horizon), self.device)

    def hold(self, dataset: DatasetArrays) -> None:
        check_memory("The dataset", dataset, 1, self.device)
        self.dataset = jax.device_put(dataset, self.device)

    def clone(self, algorithm: Algorithm) -> "Learner":
        """One with other float hyperparameters and no state yet. It shares all that has been traced and compiled."""
        clone = copy.copy(self)
        clone.store, clone.metrics, clone.iterations, clone.updates = copy.copy(self.rule.store), {}, 0, 0
        clone.configure(algorithm)
        return clone

    def initialize(self, seed: int, scaling: Scaling | None, ahead: bool) -> None:
        """`ahead` compiles on another thread, so that the loop can be traced and compiled meanwhile."""
        hyper, words, device = self.hyper, seed_words(seed, 1), self.device
        program: Callable[[], Any] = self._initial.get
        if ahead:
            pool = ThreadPoolExecutor(1)
            program = pool.submit(self._initial.get, self._lower_initial()).result
            pool.shutdown(wait=False)

        def initial_state() -> LearnerState:
            state = program()(hyper, words)
            return state.with_learning(scaling=jax.device_put(scaling, device, may_alias=False)) if scaling else state

        self.state = initial_state
        if isinstance(self.rule, TaughtRule):
            self.amend(self.rule.with_teacher)

    def amend(self, change: Callable[[Any, Scaling], tuple[Any, Scaling]]) -> None:
        """Change the first agent and scaling, as NumPy. Like `initialize`, it waits until the state is needed."""
        initial = self._leaves

        def amended() -> LearnerState:
            assert callable(initial)
            state = initial()
            changed = change(*jax.device_get((state.learning.agent, state.learning.scaling)))
            agent, scaling = jax.device_put(changed, self.device, may_alias=False)
            return state.with_learning(agent=agent, scaling=scaling)

        self.state = amended

    def forget_rewards(self) -> None:
        """Their scale never falls, so it would shrink the rewards of an env in smaller units to nothing."""
        if (scaling := self.state.learning.scaling).peak_return is not None:
            fresh = jax.device_put(Scaling.create(self.algorithm, self.spec), self.device, may_alias=False)
            self.state = self.state.with_learning(scaling=dataclasses.replace(fresh, obs=scaling.obs))

    @property
    def state(self) -> LearnerState:
        """Until it next trains, the blocks of its replay may be `Rows`, which no compiled function takes."""
        return self._unflatten(self._read(range(len(self._shapes))))

    @state.setter
    def state(self, state: LearnerState | Callable[[], LearnerState]) -> None:
        """A function is called once the state is needed."""
        self._leaves = state if callable(state) else jax.tree.leaves(state)
        self._is_placed = False

    @property
    def num_timesteps(self) -> int:
        return self.updates + self.iterations * self.rule.steps_per_iteration

    def copy_of_agent(self) -> Any:
        """On the device that was asked for, which the user's own arrays can be used with."""
        return jax.device_put(self.state.learning.agent, first_of(self._home), may_alias=False)

    def weights(self, copy: bool = False) -> list[jax.Array]:
        """The arrays that `behaviour` takes. Training reuses their memory, so to keep them, ask for a `copy`."""
        if not self._read_by_acting:  # Each argument of a call costs time, and most of the state is optimizers.
            traced = jax.make_jaxpr(lambda x, hyper: jax.tree.leaves(self.rule.behaviour(hyper, self._unflatten(x))))
            self._read_by_acting += np.flatnonzero(inputs_read(traced(self._shapes, self.hyper))[:-1]).tolist()
        weights = self._read(self._read_by_acting)
        return jax.device_put(weights, self.device, may_alias=False) if copy else weights

    def memory(self) -> list[jax.Array]:
        """The leaves of the state's `Memory`, which come last but for the count of iterations."""
        return self._current()[-1 - self._memory_leaves : -1]

    def behaviour(self, hyper: jax.Array, weights: list[jax.Array], collecting: bool = True) -> Behaviour:
        given = dict(zip(self._read_by_acting, weights, strict=True))
        return self.rule.behaviour(hyper, self._unflatten([given.get(i) for i in range(len(self._shapes))]), collecting)

    def program(self, step: Callable[..., tuple[LearnerState, Any]], *shapes: Any) -> "Program":
        """Compile `step(hyper, state, dataset, *arguments)`, which returns the next state and a result."""

        def flat(hyper: jax.Array, leaves: list[jax.Array], *arguments: Any) -> tuple[list[jax.Array], Any]:
            state, result = step(hyper, self._unflatten(leaves), *arguments)
            return jax.tree.leaves(state), result

        flat.__name__ = step.__name__  # It names the program in profiles and in the compile cache.
        return Program(self, flat, shapes)

    @contextlib.contextmanager
    def lent(self, borrow: Callable[[Sequence[int]], list[jax.Array] | None]) -> Iterator[None]:
        """While a program has the state, `borrow` gives copies of its leaves; or None, if it has been given back."""
        self._borrow = borrow
        try:
            yield
        finally:
            self._borrow = None

    @property
    def is_lent(self) -> bool:
        return self._borrow is not None

    def record(self, iterations: int, report: Report) -> None:
        """Count finished iterations, and take in the report of the last."""
        self.iterations += iterations
        if np.asarray(report.updated):
            self._take(self.rule.slots.unpack(report.metrics))

    def record_offline(self, updates: int, metrics: dict[str, float]) -> None:
        self.updates += updates
        self.configure(self.algorithm, self._horizon)
        self._take(metrics)

    def _take(self, metrics: dict[str, float]) -> None:
        self.metrics = metrics
        if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
            raise NonFiniteError(
                f"The loss or its gradient was not finite in the update at step {self.num_timesteps:,} "
                f"({', '.join(f'{name} = {metrics[name]}' for name in sorted(broken))}). "
                "Try a lower learning_rate, and if they are off, normalize_obs and normalize_reward."
            )

    def _read(self, places: Sequence[int]) -> list[jax.Array]:
        if self._borrow and (borrowed := self._borrow(places)) is not None:
            return borrowed
        leaves = self._current()
        return [leaves[place] for place in places]

    def _current(self) -> list[jax.Array]:
        check_not_forked()
        if callable(self._leaves):
            self._leaves = jax.tree.leaves(self._leaves())
        return self._leaves

    def _placed(self) -> list[jax.Array]:
        """With all of replay on the device."""
        if not self._is_placed:
            self._leaves = [x.on(self.device) if isinstance(x, Rows) else x for x in self._current()]
            self._is_placed = True
        return self._current()

    def _unflatten(self, leaves: list[Any]) -> LearnerState:
        return jax.tree.unflatten(self._structure, leaves)


class Program:
    """A compiled step that takes over the memory of the learner's state. Call it only while signals are held.

    Given the `shapes` of its arguments, it is compiled before the state is needed, is shared with like runs, and takes
    over the memory of its first argument too.
    """

    def __init__(self, learner: Learner, flat: Callable[..., Any], shapes: tuple[Any, ...]) -> None:
        self._learner = learner
        self.flat, self.shapes = flat, (learner.hyper, learner._shapes, learner.dataset, *shapes)
        self.jitted = jitted = jit_for(learner.device, flat, donate_argnums=(1, 3) if shapes else 1)
        lower = functools.partial(jitted.lower, *self.shapes)
        self._executable = Executable(lower, learner.device)
        self._compiled = self._executable.get if shapes else lambda: jitted

    @property
    def calls_python(self) -> bool:
        """Only for one that was given `shapes`."""
        self._executable.get()
        return self._executable.calls_python

    def __call__(self, *arguments: Any) -> Any:
        learner, compiled = self._learner, self._compiled()
        if self._executable.calls_python:  # An exception in there would take the donated state with it.
            leaves, arguments = jax.device_put((learner._placed(), arguments), learner.device, may_alias=False)
            learner._leaves, result = jax.block_until_ready(
                compiled(learner.hyper, leaves, learner.dataset, *arguments)
            )
        else:
            learner._leaves, result = compiled(learner.hyper, learner._placed(), learner.dataset, *arguments)
        return result

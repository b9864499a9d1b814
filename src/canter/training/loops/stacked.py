"""Runs that differ only in seed and float hyperparameters, vmapped into one compiled program."""

import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canter.errors import NonFiniteError
from canter.runs.tensor_file import Tensors
from canter.steps import Tree
from canter.training.backend import check_memory, side_by_side, with_kernels_for
from canter.training.checkpoint.tensors import to_tensors
from canter.training.executables import calls_python
from canter.training.jax_internals import batched_results, keyed_like, unkeyed
from canter.training.learner import Learner
from canter.training.loops.on_device import DeviceLoop, Progress
from canter.training.run import Run
from canter.training.state import LearnerState, as_words


@dataclass
class _Share:
    """The members that one device trains."""

    hyper: jax.Array
    leaves: list[jax.Array]
    dataset: Any
    program: Any = None


class Stack:
    """`runs` are clones at one step, with their replay open, and `loop` is the first one's.

    A run's state is fetched from here when it is used.
    A member that meets a value that is not finite goes into `errors`. Its place computes on, and is ignored.
    """

    def __init__(self, runs: Sequence[Run], loop: DeviceLoop) -> None:
        learner = loop.learner
        self._runs, self._loop, self._steps = runs, loop, learner.num_timesteps
        devices = side_by_side(learner.device, len(runs))
        check_memory(f"A sweep of {len(runs):,} members", learner.rule.shapes, len(runs), devices[0])
        self._shapes = learner.rule.shapes, loop.playing_shapes
        self.errors: dict[int, NonFiniteError] = {}

        # One trace serves all shares, so the last is filled up with members that are then ignored.
        self._size = -(-len(runs) // len(devices))
        shares = np.resize(np.arange(len(runs)), (-(-len(runs) // self._size), self._size))
        hypers, dataset = np.stack([run.learner.hyper for run in runs]), jax.device_get(learner.dataset)
        columns = list(zip(*map(self._take_state, runs), strict=True))

        def share(index: int, axes: list[int | None]) -> _Share:
            members, pairs = shares[index], zip(columns, axes, strict=True)
            leaves = [np.array(x[0]) if axis is None else np.stack([x[i] for i in members]) for x, axis in pairs]
            return _Share(*jax.device_put((hypers[members], leaves, dataset), devices[index]))

        # What stays the same in all members, such as a counter, is held once. Branches on it then remain branches, and
        # replay is still written in place.
        axes = [None if all(np.array_equal(x, column[0]) for x in column) else 0 for column in columns]
        advance = jax.jit(with_kernels_for(devices[0], self._advance))  # So that one trace serves for both vmaps.
        varies = batched_results(advance, (0, axes, None, None, None), *self._arguments(share(0, axes), 0))[0]
        self._axes = [0 if differs else None for differs in varies]
        self._shares = [share(index, self._axes) for index in range(len(shares))]
        mapped = jax.jit(jax.vmap(advance, (0, self._axes, None, None, None), (self._axes, 0)), donate_argnums=1)
        for each in self._shares:
            each.program = (lowered := mapped.lower(*self._arguments(each, 0))).compile()
        self._calls_python = calls_python(lowered.as_text())
        self._validate = jax.jit(jax.vmap(self._validation, (0, self._axes, None)))
        self._validated: dict[str, np.ndarray] | None = None

    def run(self, n_iterations: int) -> None:
        def advance(share: _Share) -> Any:
            if self._calls_python:  # An exception in there would take the members' last states with it.
                share.leaves = jax.device_put(share.leaves, may_alias=False)
            share.leaves, progress = share.program(*self._arguments(share, n_iterations))
            return jax.device_get(progress)

        with ThreadPoolExecutor(len(self._shares)) as pool:
            found, structure = jax.tree.flatten(_joined(pool.map(advance, self._shares)))
        self._steps, self._validated = self._steps + n_iterations * self._runs[0].stride, None
        on_device = [share.leaves for share in self._shares]
        on_host = functools.cache(lambda share: [np.array(leaf) for leaf in on_device[share]])
        for index, run in enumerate(self._runs):
            try:
                if index not in self.errors:
                    jax.tree.unflatten(structure, [x[index] for x in found]).report_to(run.learner, run.episodes)
                    _lend(run, self._shapes, functools.partial(_own, on_host, self._axes, *divmod(index, self._size)))
            except NonFiniteError as error:
                self.errors[index] = error
                _lend(run, self._shapes, functools.partial(_refuse, str(error)))

    def metrics(self, index: int, for_row: bool) -> dict[str, float]:
        """A member's metrics on held-out episodes, if there are any."""
        if not (for_row and self._shares[0].dataset and len(self._shares[0].dataset.held_out)):
            return {}
        if self._validated is None:
            self._validated = _joined(self._validate(x.hyper, x.leaves, x.dataset) for x in self._shares)
        return {name: float(values[index]) for name, values in self._validated.items()}

    def _take_state(self, run: Run) -> list[np.ndarray]:
        """It is the very state that the run would go on from alone."""
        playing = self._loop.start(run.record.seed, run.learner.iterations, run.saved_envs())
        leaves = jax.device_get(_plain((run.learner.state, playing)))
        _lend(run, self._shapes, lambda: leaves)
        return leaves

    def _arguments(self, share: _Share, n_iterations: int) -> tuple[Any, ...]:
        return share.hyper, share.leaves, np.int32(n_iterations), as_words(self._steps), share.dataset

    def _advance(
        self, hyper: jax.Array, leaves: list[jax.Array], n_iterations: jax.Array, before: jax.Array, dataset: Any
    ) -> tuple[list[jax.Array], Progress]:
        """Every member takes every turn: under vmap, stopping one would copy all of its state in each."""

        def turn(_: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            *state, progress = self._loop.turn(hyper, dataset, before, carry, guarded=False)
            return *state, jax.tree.map(functools.partial(jnp.where, carry[2].is_sound), progress, carry[2])

        start = *_typed(self._shapes, leaves), self._loop.no_progress()
        *state, progress = jax.lax.fori_loop(0, n_iterations, turn, start)
        return _plain(state), progress

    def _validation(self, hyper: jax.Array, leaves: list[jax.Array], dataset: Any) -> dict[str, jax.Array]:
        return self._loop.validation(hyper, _typed(self._shapes, leaves)[0], dataset)


def _lend(run: Run, shapes: tuple[Any, Any], fetch: Callable[[], list[np.ndarray]]) -> None:
    """Have the run take its state, and that of its envs, from the leaves that `fetch` gives."""
    learner: Learner = run.learner

    def state() -> LearnerState:
        # A CPU array may take over its source's memory, and is donated.
        copies = [np.array(leaf) for leaf in fetch()[: len(jax.tree.leaves(shapes[0]))]]
        return _typed(shapes[0], jax.device_put(copies, learner.device))

    def envs() -> Tensors:
        return to_tensors(jax.tree.unflatten(jax.tree.structure(shapes), fetch())[1], "envs")

    learner.state = state
    if shapes[1] is not None:
        run.saved_envs = envs


def _own(on_host: Callable[[int], list[np.ndarray]], axes: list[Any], share: int, place: int) -> list[np.ndarray]:
    return [x if axis is None else x[place] for x, axis in zip(on_host(share), axes, strict=True)]


def _refuse(reason: str) -> list[np.ndarray]:
    raise NonFiniteError(reason)


def _joined(trees: Iterable[Tree]) -> Tree:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *trees)


def _plain(tree: Tree) -> list[Any]:
    """Its leaves, with keys as their words, which NumPy can hold."""
    return [unkeyed(leaf) for leaf in jax.tree.leaves(tree)]


def _typed(shapes: Tree, leaves: list[Any]) -> Tree:
    """The inverse of `_plain`."""
    return jax.tree.map(keyed_like, shapes, jax.tree.unflatten(jax.tree.structure(shapes), leaves))

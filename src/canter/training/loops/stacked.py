"""Runs that differ only in seed and real-valued keys, vmapped into one compiled program."""

import functools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canter.errors import NonFiniteError
from canter.steps import Tree
from canter.training.backend import side_by_side
from canter.training.checkpoint.file import is_key, to_tensors
from canter.training.learner import Learner, as_words, check_memory
from canter.training.loops.compiled import CompiledLoop, Progress
from canter.training.loops.offline import OfflineLoop, Updates
from canter.training.run import Run


@dataclass
class _Share:
    """The members that one device trains."""

    hyper: jax.Array
    leaves: list[jax.Array]
    store: Any
    program: Any = None


class Stack:
    """`runs` are twins that have not trained yet. Their state stays here until `hand_back`.

    A member that meets a value that is not finite goes into `errors`. Its place computes on, and is ignored.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        lead, learner = runs[0], runs[0].learner
        self._runs, self._learner = runs, learner
        devices = side_by_side(learner.device, len(runs))
        check_memory(f"A sweep of {len(runs):,} members", learner.shapes, len(runs), devices[0])
        loop = (
            CompiledLoop(learner, lead.jax_env, lead.episodes, lead.seed, {}) if lead.online else OfflineLoop(learner)
        )
        self._loop: CompiledLoop | OfflineLoop = loop
        self._shapes = learner.shapes, loop.playing_shapes if isinstance(loop, CompiledLoop) else None
        self._steps = 0
        self.errors: dict[int, NonFiniteError] = {}

        # One trace serves all shares, so the last is filled up with members that are then ignored.
        self._size = -(-len(runs) // len(devices))
        shares = np.resize(np.arange(len(runs)), (-(-len(runs) // self._size), self._size))
        hypers, store = np.stack([run.learner.hyper for run in runs]), jax.device_get(learner.dataset)
        columns = list(zip(*map(self._first_state, runs), strict=True))

        def share(index: int, axes: list[int | None]) -> _Share:
            members, pairs = shares[index], zip(columns, axes, strict=True)
            leaves = [np.array(x[0]) if axis is None else np.stack([x[i] for i in members]) for x, axis in pairs]
            return _Share(*jax.device_put((hypers[members], leaves, store), devices[index]))

        # What stays the same in all members, such as a counter, is held once. Branches on it then remain branches, and
        # replay is still written in place.
        axes = [None if all(np.array_equal(x, column[0]) for x in column) else 0 for column in columns]
        advance = jax.jit(self._advance)  # So that one trace serves for both passes of vmap.
        varies = _batched_results(advance, (0, axes, None, None, None), *self._arguments(share(0, axes), 0))[0]
        self._axes = [0 if differs else None for differs in varies]
        self._shares = [share(index, self._axes) for index in range(len(shares))]
        mapped = jax.jit(jax.vmap(advance, (0, self._axes, None, None, None), (self._axes, 0)), donate_argnums=1)
        for each in self._shares:
            each.program = mapped.lower(*self._arguments(each, 0)).compile()
        self._validate = jax.jit(jax.vmap(self._validation, (0, self._axes, None)))

    @property
    def alive(self) -> list[int]:
        return [index for index in range(len(self._runs)) if index not in self.errors]

    def run(self, n_iterations: int) -> None:
        def advance(share: _Share) -> Any:
            share.leaves, progress = share.program(*self._arguments(share, n_iterations))
            return jax.device_get(progress)

        with ThreadPoolExecutor(len(self._shares)) as pool:
            found, structure = jax.tree.flatten(_joined(pool.map(advance, self._shares)))
        self._steps += n_iterations
        for index in self.alive:
            run, own = self._runs[index], jax.tree.unflatten(structure, [x[index] for x in found])
            try:
                own.report_to(run.learner, run.episodes) if run.online else own.report_to(run.learner)
            except NonFiniteError as error:
                self.errors[index] = error

    def validate(self) -> list[dict[str, float]]:
        """Each member's metrics on held-out episodes, if there are any."""
        if not (isinstance(self._loop, OfflineLoop) and self._loop.can_validate):
            return [{} for _ in self._runs]
        found = _joined(self._validate(share.hyper, share.leaves, share.store) for share in self._shares)
        return [{name: float(values[index]) for name, values in found.items()} for index in range(len(self._runs))]

    def hand_back(self) -> None:
        """Give each living run its state as it is now. That reaches the run's device once it is used."""
        held = [[np.array(leaf) for leaf in share.leaves] for share in self._shares]
        n_own = len(jax.tree.leaves(self._learner.shapes))
        for index in self.alive:
            run, (share, place) = self._runs[index], divmod(index, self._size)
            own = [x if axis is None else x[place] for x, axis in zip(held[share], self._axes, strict=True)]
            run.learner.leaves = functools.partial(_on_device, run.learner, own[:n_own])
            run.saved_envs = to_tensors(jax.tree.unflatten(jax.tree.structure(self._shapes[1]), own[n_own:]), "envs")

    def _first_state(self, run: Run) -> list[np.ndarray]:
        """It is the very state that the run would start from alone."""
        playing = self._loop.start(run.seed, 0) if isinstance(self._loop, CompiledLoop) else None
        leaves = jax.device_get(_plain((run.learner.leaves, playing)))
        run.learner.leaves = []
        return leaves

    def _arguments(self, share: _Share, n_iterations: int) -> tuple[Any, ...]:
        return share.hyper, share.leaves, np.int32(n_iterations), as_words(self._steps), share.store

    def _advance(
        self, hyper: jax.Array, leaves: list[jax.Array], n_iterations: jax.Array, before: jax.Array, store: Any
    ) -> tuple[list[jax.Array], Progress | Updates]:
        """Every member takes every turn: under vmap, stopping one would copy all of its state in each."""
        loop = self._loop

        def turn(_: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            state, playing, earlier = carry
            progress: Any
            if isinstance(loop, CompiledLoop):
                state, playing, progress = loop.iteration(hyper, store, state, playing, earlier, guarded=False)
            else:
                learning, progress = loop.update(hyper, store, before, state.learning._replace(replay=None), earlier)
                state = state._replace(learning=learning._replace(replay=state.learning.replay))
            return state, playing, jax.tree.map(functools.partial(jnp.where, earlier.is_sound), progress, earlier)

        start = Progress.none(self._learner) if isinstance(loop, CompiledLoop) else Updates.none()
        *state, progress = jax.lax.fori_loop(0, n_iterations, turn, (*_typed(self._shapes, leaves), start))
        return _plain(state), progress

    def _validation(self, hyper: jax.Array, leaves: list[jax.Array], store: Any) -> dict[str, jax.Array]:
        assert isinstance(self._loop, OfflineLoop)
        return self._loop.validation(hyper, _typed(self._shapes, leaves)[0].learning, store)


def _joined(trees: Iterable[Tree]) -> Tree:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *trees)


def _plain(tree: Tree) -> list[Any]:
    """Its leaves, with keys as their words, which NumPy can hold."""
    return [jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in jax.tree.leaves(tree)]


def _typed(shapes: Tree, leaves: list[Any]) -> Tree:
    """The inverse of `_plain`."""
    return jax.tree.map(
        lambda shape, leaf: jax.random.wrap_key_data(leaf, dtype=shape.dtype) if is_key(shape) else leaf,
        shapes,
        jax.tree.unflatten(jax.tree.structure(shapes), leaves),
    )


def _on_device(learner: Learner, leaves: list[np.ndarray]) -> list[jax.Array]:
    copies = [np.array(leaf) for leaf in leaves]  # A CPU array may take over its source's memory, and is donated.
    return jax.tree.leaves(_typed(learner.shapes, jax.device_put(copies, learner.device)))


def _batched_results(fn: Callable[..., Any], in_axes: tuple[Any, ...], *arguments: Any) -> Tree:
    """For each leaf of the result, whether it has the mapped axis under `jax.vmap`."""
    found, probe = [], jax.custom_batching.custom_vmap(lambda results: results)

    @probe.def_vmap
    def note(size: int, batched: list[Tree], results: Tree) -> tuple[Tree, Tree]:
        found.append(batched[0])
        return results, batched[0]

    jax.eval_shape(jax.vmap(lambda *given: probe(fn(*given)), in_axes), *arguments)
    return found[0]

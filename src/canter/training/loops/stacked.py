"""Runs that differ only in seed and float hyperparameters, vmapped into one compiled program."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canter.errors import EnvError, NonFiniteError, RlError
from canter.runs.tensor_file import Tensors
from canter.steps import Tree
from canter.training.backend import check_memory, traced_for
from canter.training.checkpoint.tensors import to_tensors
from canter.training.executables import calls_python
from canter.training.jax_internals import batched_results, keyed_like, unkeyed
from canter.training.learner import Learner
from canter.training.loops.offline import validates
from canter.training.loops.on_device import DeviceLoop, Progress
from canter.training.replay.rows import Rows, stacked_on
from canter.training.run import Run
from canter.training.state import LearnerState, as_words


@dataclass
class _Share:
    """The members that one call trains."""

    hyper: Any
    leaves: list[jax.Array]
    dataset: Any
    program: Any = None


class StackProgram:
    """`loop`, vmapped over `width` runs. It is traced once, and serves any number of stacks of its learner's clones."""

    def __init__(self, loop: DeviceLoop, devices: Sequence[Any], width: int) -> None:
        self.loop, self.devices, self.width = loop, devices, width
        self.shapes = loop.learner.rule.shapes, loop.playing_shapes
        self.axes: list[int | None] = []
        leaves, structure = jax.tree.flatten(self.shapes)
        replay = jax.tree.unflatten(structure, range(len(leaves)))[0].learning.replay
        self._length: int = replay.length if replay else 0
        self.blocks: list[int] = [*replay.blocks.values()] if replay else []
        """The places of replay's blocks among the leaves."""
        self.calls_python = False
        self._traced = jax.jit(traced_for(self.devices[0], self._advance))  # One trace serves every vmap.
        self._dataset_on = functools.cache(lambda device: jax.device_put(jax.device_get(loop.learner.dataset), device))

    def shares(self, hypers: np.ndarray, columns: Sequence[Sequence[Any]]) -> list[_Share]:
        """Each of `columns` is one leaf of every member. The last share is filled up with members that are ignored."""
        places = np.resize(np.arange(len(hypers)), (-(-len(hypers) // self.width), self.width))

        def share(index: int) -> _Share:
            members, device = places[index], self.device_of(index)

            def placed(column: Sequence[Any], axis: int | None) -> jax.Array:
                own = [column[i] for i in members]
                if isinstance(own[0], Rows):
                    return stacked_on(own, device)
                return jax.device_put(np.array(column[0]) if axis is None else np.stack(own), device)

            leaves = [placed(*pair) for pair in zip(columns, self.axes, strict=True)]
            return _Share(jax.device_put(hypers[members], device), leaves, self._dataset_on(device))

        # What stays the same in all members, such as a counter, is held once. Branches on it then remain branches, and
        # replay is still written in place.
        before = self.axes or [None] * len(columns)
        axes = [None if x is None and _are_equal(column) else 0 for x, column in zip(before, columns, strict=True)]
        if axes != self.axes:
            leading = [() if axis is None else (self.width,) for axis in axes]
            shapes: Any = [
                jax.ShapeDtypeStruct((*n, *x[0].shape), x[0].dtype) for n, x in zip(leading, columns, strict=True)
            ]
            self._map(axes, _Share(hypers[places[0]], shapes, self._dataset_on(self.devices[0])))
        shares = [share(index) for index in range(len(places))]
        for index, each in enumerate(shares):
            if (device := self.device_of(index)) not in self._compiled:
                self._compiled[device] = (lowered := self._mapped.lower(*_arguments(each, 0, 0))).compile()
                self.calls_python = calls_python(lowered.as_text())
            each.program = self._compiled[device]
        return shares

    def device_of(self, share: int) -> Any:
        return self.devices[share % len(self.devices)]

    def fetched(self, leaves: list[Any]) -> list[Any]:
        """Copies on the host, of all but replay's blocks."""
        return [x if place in self.blocks else np.array(x) for place, x in enumerate(leaves)]

    def of_member(self, fetched: list[Any], axes: Sequence[int | None], *member: int) -> list[Any]:
        """One run's leaves, with replay's blocks as `Rows`. Without a `member`, they are not stacked."""
        pairs = enumerate(zip(fetched, axes, strict=True))
        own = [x if axis is None or place in self.blocks else x[member] for place, (x, axis) in pairs]
        for place in self.blocks:
            own[place] = Rows.of(own[place], int(own[self._length]) * self.loop.learner.algorithm.n_envs, *member)
        return own

    def _map(self, axes: list[int | None], example: _Share) -> None:
        varies = batched_results(self._traced, (0, axes, None, None, None), *_arguments(example, 0, 0))[0]
        self.axes = axes = [0 if differs else None for differs in varies]
        self._mapped = jax.jit(jax.vmap(self._traced, (0, axes, None, None, None), (axes, 0)), donate_argnums=1)
        self._compiled: dict[Any, Any] = {}
        self.validate = jax.jit(jax.vmap(traced_for(self.devices[0], self._validation, False), (0, axes, None)))

    def _advance(
        self, hyper: jax.Array, leaves: list[jax.Array], n_iterations: jax.Array, before: jax.Array, dataset: Any
    ) -> tuple[list[jax.Array], Progress]:
        """Every member takes every turn: under vmap, stopping one would copy all of its state in each."""

        def turn(_: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            *state, progress = self.loop.turn(hyper, dataset, before, carry, guarded=False)
            return *state, jax.tree.map(functools.partial(jnp.where, carry[2].is_sound), progress, carry[2])

        start = *_typed(self.shapes, leaves), self.loop.no_progress()
        *state, progress = jax.lax.fori_loop(0, n_iterations, turn, start)
        return _plain(state), progress

    def _validation(self, hyper: jax.Array, leaves: list[jax.Array], dataset: Any) -> dict[str, jax.Array]:
        return self.loop.validation(hyper, _typed(self.shapes, leaves)[0], dataset)


class Stack:
    """Runs that one vmapped program trains together.

    `runs` are clones at one step, with their replay open.

    A run's state is fetched from here when it is used. A member that meets a bad value goes into `errors`.
    The place of one that has failed or been released computes on, and is ignored, until its whole share has ended.
    """

    def __init__(self, runs: Sequence[Run], program: StackProgram) -> None:
        self._runs, self._program, self._steps = runs, program, runs[0].learner.num_timesteps
        check_memory(f"A sweep of {len(runs):,} members", program.shapes[0], len(runs), program.devices[0])
        self.errors: dict[int, RlError] = {}
        self._fetches = {index: self._take_state(run) for index, run in enumerate(runs)}
        """Of the members that still train."""
        columns = list(zip(*(fetch() for fetch in self._fetches.values()), strict=True))
        self._shares = program.shares(np.stack([run.learner.hyper for run in runs]), columns)
        self._validated: dict[int, dict[str, np.ndarray]] = {}

    def run(self, n_iterations: int) -> None:
        program, shares = self._program, self._shares
        live = sorted({index // program.width for index in self._fetches})
        found: dict[int, Any] = {}

        def advance(device: Any) -> None:
            for number in (x for x in live if program.device_of(x) == device):
                share = shares[number]
                if program.calls_python:  # An exception in there would take the members' last states with it.
                    share.leaves = jax.device_put(share.leaves, device, may_alias=False)
                share.leaves, progress = share.program(*_arguments(share, n_iterations, self._steps))
                found[number] = jax.tree.flatten(jax.device_get(progress))

        with ThreadPoolExecutor(len(program.devices)) as pool:
            list(pool.map(advance, program.devices))
        self._steps, self._validated = self._steps + n_iterations * self._runs[0].stride, {}
        on_device = [share.leaves for share in shares]
        on_host = functools.cache(lambda number: program.fetched(on_device[number]))
        axes = program.axes  # A later stack may map the program anew.

        def own(number: int, place: int) -> list[Any]:
            return program.of_member(on_host(number), axes, place)

        for index in list(self._fetches):
            run, (number, place) = self._runs[index], divmod(index, program.width)
            leaves, structure = found[number]
            try:
                jax.tree.unflatten(structure, [x[place] for x in leaves]).report_to(run.learner, run.episodes)
                self._fetches[index] = functools.partial(own, number, place)
                _lend(run, program.shapes, self._fetches[index])
            except (NonFiniteError, EnvError) as error:
                self.errors[index] = error
                del self._fetches[index]
                _lend(run, program.shapes, functools.partial(_refuse, str(error)))

    def release(self, index: int) -> None:
        """The member trains no further, and keeps the state that it has now."""
        if fetch := self._fetches.pop(index, None):
            leaves = [leaf.copy() for leaf in fetch()]
            _lend(self._runs[index], self._program.shapes, lambda: leaves)

    def metrics(self, index: int, for_row: bool) -> dict[str, float]:
        """A member's metrics on held-out episodes, if there are any."""
        number, place = divmod(index, self._program.width)
        share = self._shares[number]
        if not (for_row and validates(self._runs[index].learner)):
            return {}
        if number not in self._validated:
            self._validated[number] = jax.device_get(self._program.validate(share.hyper, share.leaves, share.dataset))
        return {name: float(values[place]) for name, values in self._validated[number].items()}

    def _take_state(self, run: Run) -> Callable[[], list[Any]]:
        """It is the very state that the run would go on from alone."""
        playing = self._program.loop.start(run.record.seed, run.learner.iterations, run.saved_envs())
        fetched = self._program.fetched(_plain((run.learner.state, playing)))
        leaves = [leaf.copy() for leaf in self._program.of_member(fetched, [None] * len(fetched))]
        _lend(run, self._program.shapes, lambda: leaves)
        return lambda: leaves


def _arguments(share: _Share, n_iterations: int, steps_before: int) -> tuple[Any, ...]:
    return share.hyper, share.leaves, np.int32(n_iterations), as_words(steps_before), share.dataset


def _are_equal(arrays: Sequence[Any]) -> bool:
    return not isinstance(arrays[0], Rows) and all(np.array_equal(x, arrays[0]) for x in arrays)


def _lend(run: Run, shapes: tuple[Any, Any], fetch: Callable[[], list[Any]]) -> None:
    """Have the run take its state, and that of its envs, from the leaves that `fetch` gives."""
    learner: Learner = run.learner

    def state() -> LearnerState:
        leaves = fetch()[: len(jax.tree.leaves(shapes[0]))]
        # A CPU array may take over its source's memory, and is donated.
        copies = iter(jax.device_put([np.array(x) for x in leaves if not isinstance(x, Rows)], learner.device))
        return _typed(shapes[0], [x if isinstance(x, Rows) else next(copies) for x in leaves])

    def envs() -> Tensors:
        return to_tensors(jax.tree.unflatten(jax.tree.structure(shapes), fetch())[1], "envs")

    learner.state = state
    if shapes[1] is not None:
        run.saved_envs = envs


def _refuse(reason: str) -> list[np.ndarray]:
    raise NonFiniteError(reason)


def _plain(tree: Tree) -> list[Any]:
    """Its leaves, with keys as their words, which NumPy can hold."""
    return [unkeyed(leaf) for leaf in jax.tree.leaves(tree)]


def _typed(shapes: Tree, leaves: list[Any]) -> Tree:
    """The inverse of `_plain`."""
    return jax.tree.map(keyed_like, shapes, jax.tree.unflatten(jax.tree.structure(shapes), leaves))

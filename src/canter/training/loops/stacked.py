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
from canter.training.backend import check_memory, with_kernels_for
from canter.training.checkpoint.tensors import to_tensors
from canter.training.executables import calls_python
from canter.training.jax_internals import batched_results, keyed_like, unkeyed
from canter.training.learner import Learner
from canter.training.loops.on_device import DeviceLoop, Progress
from canter.training.run import Run
from canter.training.state import LearnerState, as_words


@dataclass
class _Share:
    """The members that one call trains."""

    hyper: jax.Array
    leaves: list[jax.Array]
    dataset: Any
    program: Any = None


class StackProgram:
    """`loop`, vmapped over `width` runs. It is traced once, and serves any number of stacks of its learner's clones."""

    def __init__(self, loop: DeviceLoop, devices: Sequence[Any], width: int) -> None:
        self.loop, self.devices, self.width = loop, devices, width
        self.shapes = loop.learner.rule.shapes, loop.playing_shapes
        self.axes: list[int | None] = []
        self.calls_python = False
        self._traced = jax.jit(with_kernels_for(self.devices[0], self._advance))  # One trace serves every vmap.
        self._dataset_on = functools.cache(lambda device: jax.device_put(jax.device_get(loop.learner.dataset), device))

    def shares(self, hypers: np.ndarray, columns: Sequence[Sequence[np.ndarray]]) -> list[_Share]:
        """Each of `columns` is one leaf of every member. The last share is filled up with members that are ignored."""
        places = np.resize(np.arange(len(hypers)), (-(-len(hypers) // self.width), self.width))

        def share(index: int, axes: list[int | None]) -> _Share:
            members, pairs, device = places[index], zip(columns, axes, strict=True), self.device_of(index)
            leaves = [np.array(x[0]) if axis is None else np.stack([x[i] for i in members]) for x, axis in pairs]
            return _Share(
                jax.device_put(hypers[members], device), jax.device_put(leaves, device), self._dataset_on(device)
            )

        # What stays the same in all members, such as a counter, is held once. Branches on it then remain branches, and
        # replay is still written in place.
        before = self.axes or [None] * len(columns)
        axes = [None if x is None and _are_equal(column) else 0 for x, column in zip(before, columns, strict=True)]
        if axes != self.axes:
            self._map(axes, share(0, axes))
        shares = [share(index, self.axes) for index in range(len(places))]
        for index, each in enumerate(shares):
            if (device := self.device_of(index)) not in self._compiled:
                self._compiled[device] = (lowered := self._mapped.lower(*_arguments(each, 0, 0))).compile()
                self.calls_python = calls_python(lowered.as_text())
            each.program = self._compiled[device]
        return shares

    def device_of(self, share: int) -> Any:
        return self.devices[share % len(self.devices)]

    def _map(self, axes: list[int | None], example: _Share) -> None:
        varies = batched_results(self._traced, (0, axes, None, None, None), *_arguments(example, 0, 0))[0]
        self.axes = axes = [0 if differs else None for differs in varies]
        self._mapped = jax.jit(jax.vmap(self._traced, (0, axes, None, None, None), (axes, 0)), donate_argnums=1)
        self._compiled: dict[Any, Any] = {}
        self.validate = jax.jit(jax.vmap(self._validation, (0, axes, None)))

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
    """`runs` are clones at one step, with their replay open.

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
                    share.leaves = jax.device_put(share.leaves, may_alias=False)
                share.leaves, progress = share.program(*_arguments(share, n_iterations, self._steps))
                found[number] = jax.tree.flatten(jax.device_get(progress))

        with ThreadPoolExecutor(len(program.devices)) as pool:
            list(pool.map(advance, program.devices))
        self._steps, self._validated = self._steps + n_iterations * self._runs[0].stride, {}
        on_device = [share.leaves for share in shares]
        on_host = functools.cache(lambda number: [np.array(leaf) for leaf in on_device[number]])
        for index in list(self._fetches):
            run, (number, place) = self._runs[index], divmod(index, program.width)
            leaves, structure = found[number]
            try:
                jax.tree.unflatten(structure, [x[place] for x in leaves]).report_to(run.learner, run.episodes)
                self._fetches[index] = functools.partial(_own, on_host, program.axes, number, place)
                _lend(run, program.shapes, self._fetches[index])
            except (NonFiniteError, EnvError) as error:
                self.errors[index] = error
                del self._fetches[index]
                _lend(run, program.shapes, functools.partial(_refuse, str(error)))

    def release(self, index: int) -> None:
        """The member trains no further, and keeps the state that it has now."""
        if fetch := self._fetches.pop(index, None):
            leaves = [np.array(leaf) for leaf in fetch()]
            _lend(self._runs[index], self._program.shapes, lambda: leaves)

    def metrics(self, index: int, for_row: bool) -> dict[str, float]:
        """A member's metrics on held-out episodes, if there are any."""
        number, place = divmod(index, self._program.width)
        share = self._shares[number]
        if not (for_row and share.dataset and len(share.dataset.held_out)):
            return {}
        if number not in self._validated:
            self._validated[number] = jax.device_get(self._program.validate(share.hyper, share.leaves, share.dataset))
        return {name: float(values[place]) for name, values in self._validated[number].items()}

    def _take_state(self, run: Run) -> Callable[[], list[np.ndarray]]:
        """It is the very state that the run would go on from alone."""
        playing = self._program.loop.start(run.record.seed, run.learner.iterations, run.saved_envs())
        leaves = jax.device_get(_plain((run.learner.state, playing)))
        _lend(run, self._program.shapes, lambda: leaves)
        return lambda: leaves


def _arguments(share: _Share, n_iterations: int, steps_before: int) -> tuple[Any, ...]:
    return share.hyper, share.leaves, np.int32(n_iterations), as_words(steps_before), share.dataset


def _are_equal(arrays: Sequence[np.ndarray]) -> bool:
    return all(np.array_equal(x, arrays[0]) for x in arrays)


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


def _plain(tree: Tree) -> list[Any]:
    """Its leaves, with keys as their words, which NumPy can hold."""
    return [unkeyed(leaf) for leaf in jax.tree.leaves(tree)]


def _typed(shapes: Tree, leaves: list[Any]) -> Tree:
    """The inverse of `_plain`."""
    return jax.tree.map(keyed_like, shapes, jax.tree.unflatten(jax.tree.structure(shapes), leaves))

"""Replay in the device's memory, as part of the learner's state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canter.algorithms import Algorithm
from canter.primitives.buffers.jax_replay import JaxReplay, ReplayState
from canter.primitives.buffers.jax_rows import RowLayout
from canter.runs.tensor_file import Tensors
from canter.steps import ACHIEVED, Steps, Tree, goal_entries
from canter.training.checkpoint.replay import Ring, SavedReplay
from canter.training.checkpoint.tensors import from_tensors, to_tensors
from canter.training.replay.futures import Future, episode_marks, steps_left
from canter.training.replay.store import Round, Sample, Store, flag_resets, steps_before_updates

_CHUNK_BYTES = 16 * 2**20


class DeviceStore(Store):
    """With `hindsight_goals`, an item is a pair: a step's episode mark, and the step."""

    keeps_steps = True

    def __init__(self, algorithm: Algorithm) -> None:
        self._n_envs = algorithm.n_envs

    def empty(self, algorithm: Algorithm, step: Steps) -> ReplayState:
        return _replay(algorithm).init((jnp.uint32(0), step) if _data(algorithm).hindsight_goals else step)

    def add(self, algorithm: Algorithm, held: ReplayState, steps: Steps, started: jax.Array) -> Round:
        data = _data(algorithm)
        items: Any = steps
        if data.hindsight_goals:
            latest = (held.cursor - 1) * self._n_envs + jnp.arange(self._n_envs, dtype=jnp.int32)
            items = episode_marks(steps, _marks(held, latest)), steps
        held = _replay(algorithm).add(held, items)
        ready = started & (held.length >= steps_before_updates(algorithm))
        changes = _priorities(held) | ({"blocks": held.blocks} if data.rewrites_extras else {})
        return Round(held, jnp.where(ready, data.gradient_steps, 0), steps.reward.size, changes, ready)

    def sample(self, algorithm: Algorithm, drawing: Round, index: Any, key: jax.Array, size: int) -> Sample:
        data, (key, sample_key, update_key) = _data(algorithm), jax.random.split(key, 3)
        drawn = _replay(algorithm).sample(self.held_after(drawing), sample_key, size, beta=data.beta)
        weights = drawn.weights if data.prioritized else None
        steps, future = drawn.steps, None
        if data.hindsight_goals:
            key, future_key = jax.random.split(key)
            steps, future = steps[1], self._future(drawing.contents, self._rows(drawn.indices, data.window), future_key)
        return Sample(flag_resets(steps), key, update_key, weights, places=drawn.indices, future=future)

    def write_back(self, algorithm: Algorithm, drawing: Round, sample: Sample, td_errors: jax.Array) -> Any:
        held = _replay(algorithm).update_priorities(self.held_after(drawing), sample.places, td_errors)
        return drawing.changes | _priorities(held)

    def rewrite(self, algorithm: Algorithm, drawing: Round, sample: Sample, extras: Tree) -> Any:
        blocks, shape = dict(drawing.changes["blocks"]), sample.steps.reward.shape
        rows = self._rows(sample.places, shape[0]).ravel()
        # Extras are a step's last fields, and so each block's last columns.
        for name, columns in RowLayout.of(jax.tree.map(lambda x: x[0, 0], extras)).pack(extras, shape).items():
            blocks[name] = blocks[name].at[rows % len(blocks[name]), -columns.shape[1] :].set(columns)
        return drawing.changes | {"blocks": blocks}

    def held_after(self, drawing: Round) -> ReplayState:
        return drawing.contents._replace(**drawing.changes)

    def open(self, held: ReplayState, saved: SavedReplay | None, seed: int) -> ReplayState | None:
        if saved is None:
            return None
        tensors = saved.read()
        saved.fill(tensors)
        for name, block in _blocks(held).items():
            if (filled := tensors.get(name)) is not None and filled.ndim == 2 and len(filled) < len(block):
                tensors[name] = np.pad(filled, [(0, len(block) - len(filled)), (0, 0)])
        return from_tensors(held, tensors, "replay", held.length.sharding)

    def tensors(self, held: ReplayState, n_added: int) -> tuple[Tensors, dict[str, Ring]]:
        filled, cursor, rings = int(held.length) * self._n_envs, int(held.cursor) * self._n_envs, {}
        for name, block in _blocks(held).items():
            # A replay that was lost on a resume began again at row 0, and so is out of step with the count.
            head = filled if filled < len(block) else n_added + (cursor - n_added) % len(block)
            read = functools.partial(read_rows, block)
            rings[name] = Ring(read, (filled, *block.shape[1:]), np.dtype(block.dtype), head, head)
        return to_tensors(held._replace(blocks={}), "replay"), rings

    def _rows(self, indices: jax.Array, window: int) -> jax.Array:
        """Of whole windows. They may lie past the ring's end."""
        return indices[None] + self._n_envs * jnp.arange(window, dtype=jnp.int32)[:, None]

    def _future(self, held: ReplayState, rows: jax.Array, key: jax.Array) -> Future:
        n_envs, per_env = self._n_envs, len(held.blocks["uint32"]) // self._n_envs
        age = (held.cursor - 1 - rows // n_envs) % per_env
        left = steps_left(lambda n: _marks(held, rows + n * n_envs), age, per_env)
        ahead = jax.random.randint(key, rows.shape, 0, left + 1, jnp.int32)
        later = {name: block[(rows + ahead * n_envs) % len(block)] for name, block in held.blocks.items()}
        return Future(goal_entries(held.layout.unpack(later)[1].next_obs)[ACHIEVED], ahead)


def _marks(held: ReplayState, rows: jax.Array) -> jax.Array:
    """They are an item's first field, and so their block's first column."""
    return held.blocks["uint32"][rows % len(held.blocks["uint32"]), 0]


def read_rows(block: jax.Array, start: int, stop: int) -> np.ndarray:
    on_cpu = next(iter(block.devices())).platform == "cpu"
    return np.asarray(block)[start:stop] if on_cpu or start == stop else copy_rows(block, start, stop)


def copy_rows(block: jax.Array, start: int, stop: int) -> np.ndarray:
    """In chunks of one size, since each size of slice is a program to compile."""
    size, parts = min(len(block), max(1, _CHUNK_BYTES * len(block) // max(1, block.nbytes))), []
    for first in range(start, stop, size):
        at = min(first, len(block) - size)
        parts.append(np.asarray(jax.lax.dynamic_slice_in_dim(block, at, size))[first - at : stop - at])
    return np.concatenate(parts)


def _blocks(held: ReplayState) -> dict[str, jax.Array]:
    return {f"replay.blocks.{name}": block for name, block in held.blocks.items()}


def _data(algorithm: Algorithm) -> Any:
    return algorithm.data()


def _replay(algorithm: Algorithm) -> JaxReplay:
    data = _data(algorithm)
    options = {"prioritized": data.prioritized, "alpha": data.alpha, "eps": data.eps}
    return JaxReplay(data.capacity, n_envs=algorithm.n_envs, window=data.window, **options)


def _priorities(held: ReplayState) -> dict[str, Any]:
    return {"tree": held.tree, "max_priority": held.max_priority}

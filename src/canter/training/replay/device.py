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
from canter.steps import Steps, Tree
from canter.training.checkpoint.replay import Ring, SavedReplay
from canter.training.checkpoint.tensors import from_tensors, to_tensors
from canter.training.replay.store import Round, Sample, Store, flag_resets, steps_before_updates

_CHUNK_BYTES = 16 * 2**20


class DeviceStore(Store):
    keeps_steps = True

    def __init__(self, algorithm: Algorithm) -> None:
        self._n_envs = algorithm.n_envs

    def empty(self, algorithm: Algorithm, step: Steps) -> ReplayState:
        return _replay(algorithm).init(step)

    def add(self, algorithm: Algorithm, held: ReplayState, steps: Steps, started: jax.Array) -> Round:
        held, data = _replay(algorithm).add(held, steps), _data(algorithm)
        ready = started & (held.length >= steps_before_updates(algorithm))
        changes = _priorities(held) | ({"blocks": held.blocks} if data.rewrites_extras else {})
        return Round(held, jnp.where(ready, data.gradient_steps, 0), steps.reward.size, changes, ready)

    def sample(self, algorithm: Algorithm, drawing: Round, index: Any, key: jax.Array, size: int) -> Sample:
        data, (key, sample_key, update_key) = _data(algorithm), jax.random.split(key, 3)
        drawn = _replay(algorithm).sample(self.held_after(drawing), sample_key, size, beta=data.beta)
        weights = drawn.weights if data.prioritized else None
        return Sample(flag_resets(drawn.steps), key, update_key, weights, places=drawn.indices)

    def write_back(self, algorithm: Algorithm, drawing: Round, sample: Sample, td_errors: jax.Array) -> Any:
        held = _replay(algorithm).update_priorities(self.held_after(drawing), sample.places, td_errors)
        return drawing.changes | _priorities(held)

    def rewrite(self, algorithm: Algorithm, drawing: Round, sample: Sample, extras: Tree) -> Any:
        blocks, shape = dict(drawing.changes["blocks"]), sample.steps.reward.shape
        rows = (sample.places[None] + self._n_envs * jnp.arange(shape[0], dtype=jnp.int32)[:, None]).ravel()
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

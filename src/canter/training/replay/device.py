"""Replay in the device's memory, as part of the learner's state."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from canter.algorithms import Algorithm
from canter.primitives.buffers.jax_replay import JaxReplay, ReplayState
from canter.primitives.buffers.jax_rows import RowLayout
from canter.runs.tensor_file import Tensors
from canter.steps import ACHIEVED, Steps, Tree, goal_entries
from canter.training.checkpoint.replay import Ring, SavedReplay
from canter.training.checkpoint.tensors import checked_tensor, from_tensors, to_tensors
from canter.training.replay.futures import Future, episode_marks, steps_left
from canter.training.replay.outcomes import Outcome
from canter.training.replay.rows import Rows
from canter.training.replay.store import Round, Sample, Store, flag_resets, steps_before_updates

_BLOCKS = "replay.blocks."


class DeviceStore(Store):
    """A replay buffer in the device's memory.

    With `hindsight_goals`, an item is a pair: a step's episode mark, and the step.
    """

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
        outcome = self._outcome(drawing.contents, drawn.indices, data) if data.needs_values else None
        return Sample(flag_resets(steps), key, update_key, weights, None, drawn.indices, future, outcome)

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

    def can_undo(self, algorithm: Algorithm) -> bool:
        """Not if updates write back to it, or may call an env's goal functions."""
        data = _data(algorithm)
        is_plain = not (data.prioritized or data.rewrites_extras or data.hindsight_goals)
        return is_plain and data.gradient_steps == 1

    def add_only_if(self, is_wanted: jax.Array, held: ReplayState, steps: Steps) -> Steps:
        rows = self._rows(held.cursor * self._n_envs + jnp.arange(self._n_envs, dtype=jnp.int32), len(steps.reward))
        # Without the barrier, XLA repeats this read after the write, and for that copies the whole block.
        blocks = jax.lax.optimization_barrier({name: block[rows % len(block)] for name, block in held.blocks.items()})
        old = held.layout.unpack(blocks)
        return jax.tree.map(lambda new, old: jnp.where(is_wanted, new.astype(old.dtype), old), steps, old)

    def undone(self, before: ReplayState, after: ReplayState) -> ReplayState:
        return before._replace(blocks=after.blocks)

    def open(self, held: ReplayState, saved: SavedReplay | None, seed: int) -> ReplayState | None:
        if saved is None:
            return None
        tensors = saved.read()
        saved.fill(tensors)
        blocks: dict[str, Any] = {}
        for name, block in held.blocks.items():
            filled = min((*getattr(tensors.get(_BLOCKS + name), "shape", ())[:1], block.shape[0]))
            rows = checked_tensor(tensors, _BLOCKS + name, (filled, block.shape[1]), block.dtype)
            blocks[name] = Rows.on_host(block, rows)
        return from_tensors(held._replace(blocks={}), tensors, "replay", held.length.sharding)._replace(blocks=blocks)

    def tensors(self, held: ReplayState, n_added: int) -> tuple[Tensors, dict[str, Ring]]:
        filled, cursor, rings = int(held.length) * self._n_envs, int(held.cursor) * self._n_envs, {}
        for name, block in held.blocks.items():
            rows, capacity = Rows.of(block, filled), block.shape[0]
            # A replay that was lost on a resume began again at row 0, and so is out of step with the count.
            head = filled if filled < capacity else n_added + (cursor - n_added) % capacity
            rings[_BLOCKS + name] = Ring(rows.read, (filled, rows.shape[1]), rows.dtype, head, head)
        return to_tensors(held._replace(blocks={}), "replay"), rings

    def _rows(self, indices: jax.Array, window: int) -> jax.Array:
        """Of whole windows. They may lie past the ring's end."""
        return indices[None] + self._n_envs * jnp.arange(window, dtype=jnp.int32)[:, None]

    def _future(self, held: ReplayState, rows: jax.Array, key: jax.Array) -> Future:
        n_envs, per_env = self._n_envs, len(held.blocks["uint32"]) // self._n_envs
        left = steps_left(lambda n: _marks(held, rows + n * n_envs), self._age(held, rows), per_env)
        ahead = jax.random.randint(key, rows.shape, 0, left + 1, jnp.int32)
        later = {name: block[(rows + ahead * n_envs) % len(block)] for name, block in held.blocks.items()}
        return Future(goal_entries(held.layout.unpack(later)[1].next_obs)[ACHIEVED], ahead)

    def _outcome(self, held: ReplayState, rows: jax.Array, data: Any) -> Outcome:
        numbered = jax.tree.unflatten(held.layout.structure, range(len(held.layout.fields)))
        step = numbered[1] if data.hindsight_goals else numbered

        def stored(n: jax.Array) -> tuple[jax.Array, ...]:
            at = (rows[None] + n * self._n_envs) % len(held.blocks["uint32"])
            return tuple(_scalars(held, x, at) for x in (step.reward, step.terminated, step.truncated, step.first))

        age = self._age(held, rows)
        return Outcome.read(stored, age, held.length - 1 - age)

    def _age(self, held: ReplayState, rows: jax.Array) -> jax.Array:
        """The newer steps of each one's env."""
        return (held.cursor - 1 - rows // self._n_envs) % (len(held.blocks["uint32"]) // self._n_envs)


def _marks(held: ReplayState, rows: jax.Array) -> jax.Array:
    """They are an item's first field, and so their block's first column."""
    return held.blocks["uint32"][rows % len(held.blocks["uint32"]), 0]


def _scalars(held: ReplayState, field: int, rows: jax.Array) -> jax.Array:
    """A field of one number, without reading the rest of each row."""
    dtype = held.layout.fields[field][1]
    column = sum(math.prod(shape) for shape, other in held.layout.fields[:field] if other.itemsize == dtype.itemsize)
    return held.blocks[f"uint{8 * dtype.itemsize}"][rows, column].view(dtype)


def _data(algorithm: Algorithm) -> Any:
    return algorithm.data()


def _replay(algorithm: Algorithm) -> JaxReplay:
    data = _data(algorithm)
    options = {"prioritized": data.prioritized, "alpha": data.alpha, "eps": data.eps}
    return JaxReplay(data.capacity, n_envs=algorithm.n_envs, window=data.window, **options)


def _priorities(held: ReplayState) -> dict[str, Any]:
    return {"tree": held.tree, "max_priority": held.max_priority}

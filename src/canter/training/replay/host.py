"""Replay in host memory, for when it is large or its observations share frames: `Steps` in the public buffers."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from canter.algorithms import Algorithm
from canter.errors import CheckpointError, DimensionMismatch, InvalidHyperparameter
from canter.handle import RlHandle
from canter.primitives.buffers.prioritized import PrioritizedReplayBuffer
from canter.primitives.buffers.transitions import ReplayBatch
from canter.primitives.buffers.uniform import UniformReplayBuffer
from canter.runs.tensor_file import Tensors
from canter.steps import ACHIEVED, Steps, Tree, goal_entries
from canter.training.backend import bytes_in
from canter.training.checkpoint.replay import Ring, SavedReplay
from canter.training.replay.futures import Future, episode_marks, steps_left
from canter.training.replay.outcomes import Outcome
from canter.training.replay.store import Round, Sample, Store, flag_resets, steps_before_updates

DRAWN_BYTES = 32 * 2**20
# Batches that are drawn together cannot know of each other's new priorities.
DRAWN_BY_PRIORITY = 8
_PREFIX = "host_replay."


class _Bits:
    """A pytree as a Tuple space of unsigned integers, which hold any dtype bit for bit."""

    def __init__(self, example: Tree) -> None:
        leaves, self._structure = jax.tree.flatten(example)
        self._dtypes = [(leaf.dtype, np.dtype(f"u{leaf.dtype.itemsize}")) for leaf in leaves]
        self.space = spaces.Tuple(
            spaces.Box(0, 1, leaf.shape, bits.type) for leaf, (_, bits) in zip(leaves, self._dtypes, strict=True)
        )

    def encode(self, tree: Tree) -> list[np.ndarray]:
        pairs = zip(jax.tree.leaves(tree), self._dtypes, strict=True)
        return [np.asarray(leaf, dtype).view(bits) for leaf, (dtype, bits) in pairs]

    def decode(self, parts: Sequence[np.ndarray]) -> Tree:
        leaves = [x.view(dtype) for x, (dtype, _) in zip(parts, self._dtypes, strict=True)]
        return jax.tree.unflatten(self._structure, leaves)


class HostStore(Store):
    """A replay buffer in host memory.

    A round holds several batches, `[update, ...]`, with weights for a beta of 1. Unopened, it takes no memory.
    """

    is_on_host = keeps_steps = True
    _buffer: Any = None
    _drawn: list[Any]
    _rows: list[Any]

    def __init__(self, algorithm: Algorithm, step: Steps, frame_stack: int) -> None:
        data: Any = algorithm.data()
        self._data = data
        self._options: dict[str, Any] = {"n_envs": algorithm.n_envs, "frame_stack": frame_stack}
        mark = np.uint32(0) if data.hindsight_goals else None
        self._obs, self._rest = _Bits(step.obs), _Bits((mark, step.action, step.first, step.extras))
        self._n_extras = len(jax.tree.leaves(step.extras))
        self._least = steps_before_updates(algorithm) * algorithm.n_envs
        most = max(1, DRAWN_BYTES // (bytes_in(step) * self._data.window * self._data.batch_size))
        calls = math.ceil(self._data.gradient_steps / min(most, DRAWN_BY_PRIORITY if self._data.prioritized else most))
        self.batches_per_draw = math.ceil(self._data.gradient_steps / calls)

    def sample(self, algorithm: Algorithm, drawing: Round, index: Any, key: jax.Array, size: int) -> Sample:
        data: Any = algorithm.data()
        key, update_key = jax.random.split(key)
        windows, weights, future, outcome = jax.tree.map(lambda x: x[index], drawing.contents)
        weights = weights**data.beta if data.prioritized else None
        return Sample(flag_resets(windows), key, update_key, weights, places=index, future=future, outcome=outcome)

    def write_back(self, algorithm: Algorithm, drawing: Round, sample: Sample, td_errors: jax.Array) -> Any:
        data: Any = algorithm.data()
        priorities, extras = drawing.changes
        return priorities.at[sample.places].set((jnp.abs(td_errors) + data.eps) ** data.alpha), extras

    def rewrite(self, algorithm: Algorithm, drawing: Round, sample: Sample, extras: Tree) -> Any:
        priorities, drawn = drawing.changes
        return priorities, jax.tree.map(lambda old, new: old.at[sample.places].set(new), drawn, extras)

    def open(self, held: None, saved: SavedReplay | None, seed: int) -> None:
        """A capacity that cannot fit is refused here. The system hands out the memory only as it is filled."""
        arguments, handle = (self._data.capacity, self._obs.space, self._rest.space), RlHandle(seed=seed)
        # The exponents may follow schedules, so the update applies them, and the buffer none.
        buffer = (
            PrioritizedReplayBuffer(*arguments, alpha=1, beta=1, eps=0, handle=handle, **self._options)
            if self._data.prioritized
            else UniformReplayBuffer(*arguments, handle=handle, **self._options)
        )
        if saved:
            try:
                buffer.load_state_dict({name.removeprefix(_PREFIX): x for name, x in saved.read().items()})
            except (DimensionMismatch, InvalidHyperparameter) as error:
                raise CheckpointError(f"The checkpoint's replay does not fit: {error}") from error
            saved.fill(_views(buffer))
        self._buffer = buffer

    def rounds(self, steps: Steps, started: Any, size: int) -> Iterator[Round]:
        """Each is padded to `batches_per_draw`, so that one program serves."""
        data, rows = self._data, jax.tree.map(lambda x: x.reshape(steps.reward.size, *x.shape[2:]), steps)
        obs, next_obs = self._obs.encode(rows.obs), self._obs.encode(rows.next_obs)
        rest = self._rest.encode((self._new_marks(steps), rows.action, rows.first, rows.extras))
        self._buffer.push_batch(obs, rest, rows.reward, next_obs, rows.terminated, rows.truncated)
        if len(self._buffer) < self._least or not np.asarray(started):
            return
        for done in range(0, data.gradient_steps, self.batches_per_draw):
            count = min(self.batches_per_draw, data.gradient_steps - done)
            self._drawn, self._rows = [], []
            for _ in range(count):
                self._drawn.append(self._buffer.sample(size, window=data.window, allow_fewer=True))
                self._rows.append(self._buffer._sampled_rows)
            parts = [
                (
                    self._steps(batch),
                    batch.weights if data.prioritized else None,
                    self._future(rows),
                    self._outcome(rows[0]),
                )
                for batch, rows in zip(self._drawn, self._rows, strict=True)
            ]
            contents = jax.tree.map(_stack, *parts, *parts[:1] * (self.batches_per_draw - count))
            changes = contents[1], contents[0].extras if data.rewrites_extras else None
            yield Round(contents, np.int32(count), np.int32(0 if done else steps.reward.size), changes)

    def settle(self, changes: Any) -> None:
        """A priority that is not finite is skipped, as on the device: its loss is what stops training, and is named."""
        priorities, extras = jax.device_get(changes)
        for index, rows in enumerate(self._rows if self._data.rewrites_extras else ()):
            self._buffer._rewrite_actions(rows, [x[index] for x in jax.tree.leaves(extras)])
        if self._data.prioritized:
            indices = np.concatenate([batch.indices for batch in self._drawn])
            found = np.asarray(priorities).ravel()[: len(indices)]
            self._buffer.update_priorities(indices[np.isfinite(found)], found[np.isfinite(found)])

    def tensors(self, held: None, n_added: int) -> tuple[Tensors, dict[str, Ring]]:
        tensors = _views(self._buffer)
        heads = {"rows": tensors[f"{_PREFIX}pushed"], "frames": tensors.get(f"{_PREFIX}frame_heads")}
        rings = {
            _PREFIX + name: Ring.of(tensors.pop(_PREFIX + name), int(at.min()), int(at.max()))
            for name, at in heads.items()
            if at is not None
        }
        return tensors, rings

    def _new_marks(self, steps: Steps) -> np.ndarray | None:
        if not self._data.hindsight_goals:
            return None
        latest = self._buffer._cursor + np.arange(-self._options["n_envs"], 0)
        return episode_marks(jax.device_get(steps), self._marks(latest)).ravel()

    def _marks(self, rows: np.ndarray) -> np.ndarray:
        return self._buffer._first_action_leaf().view(np.uint32)[rows % self._buffer.capacity, 0]

    def _future(self, rows: np.ndarray) -> Future | None:
        if not self._data.hindsight_goals:
            return None
        buffer, n_envs = self._buffer, self._options["n_envs"]
        left = steps_left(lambda n: self._marks(rows + n * n_envs), self._age(rows), len(buffer) // n_envs)
        ahead = buffer._backend.handle.rng.integers(left + 1, dtype=np.int32)
        later = ReplayBatch(*buffer._read((rows + ahead * n_envs) % buffer.capacity, None))
        return Future(goal_entries(self._obs.decode(later.next_obs))[ACHIEVED], ahead)

    def _outcome(self, rows: np.ndarray) -> Outcome | None:
        if not self._data.needs_values:
            return None
        buffer, n_envs = self._buffer, self._options["n_envs"]
        # A row ends with the leaves of `_rest`, and then the reward, a discount and the two flags.
        fields = (-4, np.float32), (-2, bool), (-1, bool), (-5 - self._n_extras, bool)

        def stored(n: np.ndarray) -> tuple[np.ndarray, ...]:
            at = (rows + n * n_envs) % buffer.capacity
            return tuple(buffer._leaf(place).view(dtype)[at, 0] for place, dtype in fields)

        age = self._age(rows).astype(np.int32)
        return Outcome.read(stored, age, len(buffer) // n_envs - 1 - age)

    def _age(self, rows: np.ndarray) -> np.ndarray:
        """The newer steps of each one's env."""
        return (self._buffer._cursor - 1 - rows) % self._buffer.capacity // self._options["n_envs"]

    def _steps(self, batch: Any) -> Steps:
        obs, next_obs = self._obs.decode(batch.obs), self._obs.decode(batch.next_obs)
        _, action, first, extras = self._rest.decode(batch.action)
        return Steps(obs, action, batch.reward, batch.terminated, batch.truncated, next_obs, first, extras)


def _stack(*parts: np.ndarray) -> np.ndarray:
    return parts[0][None] if len(parts) == 1 else np.stack(parts)


def _views(buffer: Any) -> Tensors:
    return {_PREFIX + name: np.asarray(view) for name, view in buffer.state_dict(copy=False).items()}

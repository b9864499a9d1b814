"""Replay in host memory, for when it is large or its observations share frames: `Steps` in the public buffers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from gymnasium import spaces

from canter.algorithms import Algorithm, Replay
from canter.envs.jax_env import seed_words
from canter.envs.source import EnvSource
from canter.errors import CheckpointError, DimensionMismatch, InvalidHyperparameter
from canter.handle import RlHandle
from canter.primitives.buffers.prioritized import PrioritizedReplayBuffer
from canter.primitives.buffers.uniform import UniformReplayBuffer
from canter.steps import Steps, Tree
from canter.training.checkpoint.file import HOST_REPLAY, Tensors
from canter.training.learner import Learner, bytes_in
from canter.training.replay.updates import Drawn, replayed_windows, steps_before_updates

LARGE_BYTES = 2**30
DRAWN_BYTES = 32 * 2**20
# Batches that are drawn together cannot know of each other's new priorities.
DRAWN_BY_PRIORITY = 8


def device_replay_limit(algorithm: Algorithm, source: EnvSource | None, loop: str) -> float:
    """The bytes past which replay goes to host memory."""
    storage = data.storage if isinstance(data := algorithm.data(), Replay) else "device"
    if storage == "host" and loop == "compiled":
        raise InvalidHyperparameter("replay_storage='host' needs the host loop, but loop is 'compiled'. Use 'auto'.")
    if source is None:  # There may never be an env to fill it, and on the host it takes no memory until then.
        return math.inf if storage == "device" else 0
    if storage == "device" or (storage == "auto" and source.jax_env and loop != "host"):
        return math.inf
    return 0 if storage == "host" or source.frame_stack > 1 else LARGE_BYTES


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


class HostReplay:
    """It takes no memory until `open`. `saved` gives the tensors of a checkpoint, which are then taken in."""

    _buffer: Any = None

    def __init__(self, learner: Learner, frame_stack: int) -> None:
        assert isinstance(learner.data, Replay)
        self._learner, self._data, self.frame_stack = learner, learner.data, frame_stack
        self.saved: Callable[[], Tensors] | None = None
        step = learner.step_shapes
        self._obs, self._rest = _Bits(step.obs), _Bits((step.action, step.first, step.extras))
        self._least = steps_before_updates(learner.algorithm) * learner.algorithm.n_envs
        most = max(1, DRAWN_BYTES // (bytes_in(step) * self._data.window * self._data.batch_size))
        calls = math.ceil(self._data.gradient_steps / min(most, DRAWN_BY_PRIORITY if self._data.prioritized else most))
        self.batches_per_draw = math.ceil(self._data.gradient_steps / calls)

    def open(self, seed: int) -> None:
        """A capacity that cannot fit is refused here. The system hands out the memory only as it is filled."""
        if self._buffer is not None:
            return
        learner = self._learner
        arguments = self._data.capacity, self._obs.space, self._rest.space
        handle = RlHandle(seed=int(seed_words(seed, 5, learner.iterations)[0]))
        options: dict[str, Any] = {"n_envs": learner.algorithm.n_envs, "frame_stack": self.frame_stack}
        # The exponents may follow schedules, so the update applies them, and the buffer none.
        buffer = (
            PrioritizedReplayBuffer(*arguments, alpha=1, beta=1, eps=0, handle=handle, **options)
            if self._data.prioritized
            else UniformReplayBuffer(*arguments, handle=handle, **options)
        )
        if self.saved:
            try:
                buffer.load_state_dict({name.removeprefix(HOST_REPLAY): x for name, x in self.saved().items()})
            except (DimensionMismatch, InvalidHyperparameter) as error:
                raise CheckpointError(f"The checkpoint's replay does not fit: {error}") from error
        self._buffer, self.saved = buffer, None

    @property
    def is_ready(self) -> bool:
        return len(self._buffer) >= self._least

    def add(self, steps: Steps) -> None:
        rows = jax.tree.map(lambda x: x.reshape(steps.reward.size, *x.shape[2:]), steps)
        obs, next_obs = self._obs.encode(rows.obs), self._obs.encode(rows.next_obs)
        rest = self._rest.encode((rows.action, rows.first, rows.extras))
        self._buffer.push_batch(obs, rest, rows.reward, next_obs, rows.terminated, rows.truncated)

    def draw(self, count: int, new_steps: int) -> tuple[Drawn, np.ndarray | None]:
        """`count` batches, padded to `batches_per_draw`; and if prioritized, their indices for `set_masses`."""
        data, size = self._data, replayed_windows(self._data, self._learner.dataset)
        batches = [self._buffer.sample(size, window=data.window, allow_fewer=True) for _ in range(count)]
        parts = [(self._steps(batch), batch.weights if data.prioritized else None) for batch in batches]
        windows, weights = jax.tree.map(_stack, *parts, *parts[:1] * (self.batches_per_draw - count))
        indices = np.concatenate([batch.indices for batch in batches]) if data.prioritized else None
        return Drawn(windows, weights, np.int32(count), np.int32(new_steps)), indices

    def set_masses(self, indices: np.ndarray, masses: jax.Array) -> None:
        """One that is not finite is skipped, as on the device: its loss is what stops training, and is named."""
        found = np.asarray(masses).ravel()[: len(indices)]
        self._buffer.update_priorities(indices[np.isfinite(found)], found[np.isfinite(found)])

    def tensors(self, max_bytes: float) -> Tensors:
        """Views of the filled part, unless that is more than `max_bytes`."""
        if self._buffer is None:
            tensors = self.saved() if self.saved and max_bytes > 0 else {}
        else:
            tensors = {HOST_REPLAY + name: x for name, x in self._buffer.state_dict(copy=False).items()}
        return tensors if sum(x.nbytes for x in tensors.values()) <= max_bytes else {}

    def _steps(self, batch: Any) -> Steps:
        obs, next_obs = self._obs.decode(batch.obs), self._obs.decode(batch.next_obs)
        action, first, extras = self._rest.decode(batch.action)
        return Steps(obs, action, batch.reward, batch.terminated, batch.truncated, next_obs, first, extras)


def _stack(*parts: np.ndarray) -> np.ndarray:
    return parts[0][None] if len(parts) == 1 else np.stack(parts)

"""Storage for one on-policy rollout, allocated once."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.arrays import Array, Operands, record
from canter.errors import BufferStateError, InvalidHyperparameter
from canter.handle import RlHandle
from canter.kernels import cuda
from canter.primitives import checks, fused
from canter.primitives.buffers.fields import Backend, Field, Leaf, needs_check, scalar_leaf
from canter.primitives.estimators import compute_gae, normalize_advantages
from canter.saved_arrays import savable_state

_SCALARS = [scalar_leaf(name, np.float32) for name in ("reward", "value", "next_value", "log_prob")]
_FLAGS = [scalar_leaf(name, bool) for name in ("terminated", "truncated")]
_DERIVED = [scalar_leaf("advantages", np.float32), scalar_leaf("returns", np.float32), scalar_leaf("valid", bool)]
_SIZE, _FINALIZED = scalar_leaf("size", np.int64), scalar_leaf("is_finalized", bool)
_EPS = 1e-8


@dataclass(frozen=True)
class RolloutConfig:
    """The sizes and shapes that a `RolloutBuffer` was made with."""

    n_steps: int
    n_envs: int
    obs_shape: Any
    action_shape: Any


@record
class RolloutBatch:
    """The contents of a `RolloutBuffer`, or a minibatch of them.

    The leading axes of every field are `[n_steps, n_envs]` for the whole rollout, and `[size]` for a minibatch.

    Attributes:
        obs: The observation that each step acted on.
        action: The action taken.
        reward: The reward received.
        value: The critic's value of `obs` when the step was collected.
        next_value: The critic's value of the observation that the step led to.
        log_prob: The log-probability of `action` when it was taken.
        terminated: Whether the step reached a terminal state.
        truncated: Whether a time limit cut the episode off at this step.
        advantages: The GAE advantages, which `finalize` writes.
        returns: The targets for the critic, which `finalize` writes.
        valid: True for the steps that have been appended since the last `reset`.
    """

    obs: Any
    action: Any
    reward: Array
    value: Array
    next_value: Array
    log_prob: Array
    terminated: Array
    truncated: Array
    advantages: Array
    returns: Array
    valid: Array


class RolloutBuffer:
    """Storage for one on-policy rollout, which also computes GAE and yields shuffled minibatches.

    Call `append` until the buffer is full, then `finalize`, then `minibatches` once for each epoch, and then `reset`.
    The storage is allocated once. A call that raises leaves the buffer as it was.

    Args:
        n_steps: The number of steps that each env takes in a rollout.
        n_envs: The number of envs.
        obs_shape: An int or a tuple, to store float32 observations of that shape. Or a Gymnasium space, to keep its
            dtypes and any Dict or Tuple nesting.
        action_shape: The same for actions. `()` is a scalar.
        handle: The `RlHandle` that sets the backend, the device and the random stream. None is NumPy, with seed 0.

    Attributes:
        config: The constructor's `n_steps`, `n_envs`, `obs_shape` and `action_shape`.
    """

    _writes = 0

    def __init__(
        self, n_steps: int, n_envs: int, obs_shape: Any, action_shape: Any, *, handle: RlHandle | None = None
    ) -> None:
        n_steps, n_envs = checks.count("n_steps", n_steps), checks.count("n_envs", n_envs)
        self.config = RolloutConfig(n_steps, n_envs, obs_shape, action_shape)
        self._backend = backend = Backend(handle)
        self._obs, self._action = Field("obs", obs_shape), Field("action", action_shape)
        self._appended = [*self._obs.leaves, *self._action.leaves, *_SCALARS, *_FLAGS]
        self._leaves = [*self._appended, *_DERIVED]
        n_bytes = n_steps * n_envs * sum(leaf.n_bytes for leaf in self._leaves)
        backend.check_fits(f"A rollout of n_steps={n_steps} and n_envs={n_envs}", n_bytes)
        self._stores = [backend.zeros((n_steps, n_envs, *leaf.shape), leaf.dtype) for leaf in self._leaves]
        self._batch = self._as_batch(self._stores)
        self._not_truncated = backend.zeros((n_envs,), bool)
        self._size, self._is_finalized = 0, False
        self._appender: Any = None
        if backend.is_torch and cuda.launches_on(valid := self._batch.valid):
            self._appender = fused.kernels("cuda.rollout").Appender(self._stores[: len(self._appended)], valid)

    @property
    def size(self) -> int:
        """The number of `append` calls since the last `reset`."""
        return self._size

    @property
    def capacity(self) -> int:
        """The number of `append` calls that fill the buffer, `n_steps`."""
        return self.config.n_steps

    @property
    def is_full(self) -> bool:
        """Whether all `n_steps` steps have been appended."""
        return self._size == self.config.n_steps

    @property
    def is_finalized(self) -> bool:
        """Whether `finalize` has computed the advantages and returns of the current rollout."""
        return self._is_finalized

    @property
    def batch(self) -> RolloutBatch:
        """The whole rollout as a `RolloutBatch`, `[n_steps, n_envs, ...]`. Not a copy: the next one overwrites it."""
        return self._batch

    def append(
        self,
        *,
        obs: Any,
        action: Any,
        reward: Array,
        value: Array,
        next_value: Array,
        log_prob: Array,
        terminated: Array,
        truncated: Array | None = None,
    ) -> None:
        """Copies one step of every env into the buffer, without any gradient.

        Args:
            obs: The observations that were acted on, `[n_envs, ...]`.
            action: The actions taken, `[n_envs, ...]`.
            reward: The rewards received, `[n_envs]`.
            value: The critic's value of `obs`, `[n_envs]`.
            next_value: The critic's value of the observation that the step led to, `[n_envs]`. At the end of an episode
                that is the final observation (`VecStep.final_obs`), not the first one after the reset.
            log_prob: The log-probability of `action`, `[n_envs]`.
            terminated: Whether each env reached a terminal state, `[n_envs]`.
            truncated: Whether a time limit cut each episode off, `[n_envs]`. None means that none did.

        Raises:
            BufferStateError: If the buffer is full.
            DimensionMismatch: If an argument has the wrong shape.
            InvalidHyperparameter: If an integer cannot be stored exactly, or an integer space gets a fraction. On a
                GPU, an integer space rejects every float tensor.
        """
        if self.is_full:
            raise BufferStateError(f"append needs room, but all {self.capacity} steps are taken; call reset first.")
        parts = [*self._obs.flatten(obs), *self._action.flatten(action), reward, value, next_value, log_prob]
        parts += [terminated, self._not_truncated if truncated is None else truncated]
        if (appender := self._appender) is None:
            parts = self._accepted(parts)
            self._writes += 1
            for store, part in zip(self._stores, parts, strict=False):
                store[self._size] = part
            self._batch.valid[self._size] = True
        else:
            if not appender.knows(parts):  # The checks cost more than the launch, and a step is mostly like the last.
                appender.prepare(parts := self._accepted(parts))
            self._writes += 1
            appender.write(parts, self._size)
        self._size += 1

    def finalize(self, gamma: float = 0.99, lam: float = 0.95, normalize: bool = False) -> None:
        """Computes the rollout's `advantages` and `returns` by `compute_gae`, and stores them in the buffer.

        Args:
            gamma: The discount factor, from 0 to 1.
            lam: GAE's lambda, from 0 to 1.
            normalize: Whether to normalize the advantages over the whole rollout. The returns are not affected.

        Raises:
            BufferStateError: If the buffer is not full yet.
        """
        if not self.is_full:
            raise BufferStateError(f"finalize needs all {self.capacity} steps, but {self._size} have been appended.")
        checks.in_range("gamma", gamma, 0, 1)
        checks.in_range("lam", lam, 0, 1)
        batch = self._batch
        gamma, lam = map(Operands(batch.reward).coefficient, (gamma, lam))
        reals, flags = (batch.reward, batch.value, batch.next_value), (batch.terminated, batch.truncated)
        if fused.estimate("gae", reals, *flags, (gamma, lam), (batch.advantages, batch.returns)) is None:
            batch.advantages[...], batch.returns[...] = compute_gae(*reals, *flags, gamma=gamma, lam=lam)
        if normalize and self._appender is not None:
            fused.kernels("cuda.normalize").normalize_advantages(batch.advantages, None, _EPS, batch.advantages)
        elif normalize:
            batch.advantages[...] = normalize_advantages(batch.advantages, eps=_EPS)
        self._is_finalized = True

    def minibatches(self, size: int) -> Iterator[RolloutBatch]:
        """Iterates once over all `n_steps * n_envs` transitions, in a new random order.

        Args:
            size: The number of transitions in a minibatch. The last minibatch may be smaller.

        Returns:
            An iterator of `RolloutBatch`, whose fields are copies of shape `[size, ...]`.

        Raises:
            BufferStateError: If `finalize` has not been called, or if any thread starts to append the next rollout
                before the iteration ends.
        """
        size, writes = checks.count("size", size), self._writes
        if not self._is_finalized:
            raise BufferStateError("minibatches needs advantages and returns; call finalize first.")
        total, rng = self.config.n_steps * self.config.n_envs, self._backend.handle.rng
        if self._backend.is_torch:
            order = sys.modules["torch"].randperm(total, generator=rng, device=self._batch.valid.device)
        else:
            order = rng.permutation(total)
        flat = [store.reshape(total, *store.shape[2:]) for store in self._stores]
        return (self._minibatch(flat, order[start : start + size], writes) for start in range(0, total, size))

    def reset(self) -> None:
        """Empties the buffer for the next rollout, and keeps its storage."""
        self._batch.valid[...] = False
        self._size, self._is_finalized = 0, False

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of the contents as a flat dict. The random stream is not included: save the handle's too."""
        arrays = {leaf.name: self._backend.copy(store) for leaf, store in zip(self._leaves, self._stores, strict=True)}
        return savable_state(arrays) | {_SIZE.name: self._size, _FINALIZED.name: self._is_finalized}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores saved contents.

        Args:
            state: The `state_dict()` of a buffer with the same sizes and shapes, from any backend or device.
        """
        arrays = [self._backend.saved(state, leaf, (self.capacity, self.config.n_envs)) for leaf in self._leaves]
        host = Backend(None)
        size, is_finalized = int(host.saved(state, _SIZE)), bool(host.saved(state, _FINALIZED))
        if not (self.capacity if is_finalized else 0) <= size <= self.capacity:
            needs = f"{self.capacity}, being finalized" if is_finalized else f"0 to {self.capacity}"
            raise InvalidHyperparameter(f"state has size {size}, but needs {needs}.")
        self._is_finalized = False
        self._writes += 1
        for store, array in zip(self._stores, arrays, strict=True):
            store[...] = array
        self._size, self._is_finalized = size, is_finalized

    def __repr__(self) -> str:
        return f"RolloutBuffer(size={self._size}, n_steps={self.capacity}, n_envs={self.config.n_envs})"

    def _minibatch(self, flat: list[Array], rows: Array, writes: int) -> RolloutBatch:
        arrays = [store[rows] for store in flat]
        # A write is counted before it begins, so this also catches one by another thread during the copy.
        if self._writes != writes:
            raise BufferStateError(
                "The next rollout began while minibatches of this one were being read. Finish the pass before "
                "you append, or give the collecting thread a second RolloutBuffer."
            )
        return self._as_batch(arrays)

    def _accepted(self, parts: list[Any]) -> list[Array]:
        return [self._accept(leaf, part) for leaf, part in zip(self._appended, parts, strict=True)]

    def _accept(self, leaf: Leaf, part: Any) -> Array:
        valid, leading = self._batch.valid, (self.config.n_envs,)
        on_device = self._appender is not None and type(part) is type(valid) and part.device == valid.device
        if on_device and part.shape == leading + leaf.shape and not (part.is_complex() or needs_check(leaf, part)):
            return part  # The kernel converts the dtype, which here would take a launch of its own.
        return self._backend.accept(leaf, part, leading)

    def _as_batch(self, arrays: list[Array]) -> RolloutBatch:
        remaining = iter(arrays)
        return RolloutBatch(self._obs.nest(remaining), self._action.nest(remaining), *remaining)

"""Prioritized replay (arXiv:1511.05952)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.arrays import Array, draw, is_readable, namespace
from canter.errors import DimensionMismatch, InsufficientTransitions, InvalidHyperparameter, NonFiniteError
from canter.handle import RlHandle
from canter.primitives import checks
from canter.primitives.buffers.fields import scalar_leaf
from canter.primitives.buffers.sum_tree import BYTES_PER_LEAF, sum_tree_for
from canter.primitives.buffers.transitions import PrioritizedBatch
from canter.primitives.buffers.uniform import UniformReplayBuffer, locked
from canter.primitives.buffers.weights import importance_weights

_INDICES, _TD_ERRORS = scalar_leaf("indices", np.int64), scalar_leaf("td_errors", np.float64)
_MASSES, _MAX_MASS = scalar_leaf("masses", np.float32), scalar_leaf("max_mass", np.float32)
_BETA, _CLEARED = scalar_leaf("beta", np.float64), scalar_leaf("cleared", np.int64)
_FLOAT32 = np.finfo(np.float32)


class PrioritizedReplayBuffer(UniformReplayBuffer):
    """A replay buffer that samples transitions with large TD errors more often, and gives importance weights.

        mass[i] = (abs(td_error[i]) + eps)**alpha
        P[i] = mass[i] / sum(mass)
        weights[i] = (1 / P[i])**beta, divided by the largest weight in the batch

    A new transition gets the largest mass so far, which is at least 1. Storage works as in `UniformReplayBuffer`. See
    Schaul et al., "Prioritized Experience Replay" (arXiv:1511.05952).

    Args:
        capacity: The most transitions to keep, over all envs. It is rounded down to a multiple of `n_envs`.
        obs_shape: An int or a tuple, to store float32 observations of that shape. Or a Gymnasium space, to keep its
            dtypes and any Dict or Tuple nesting.
        action_shape: The same for actions. `()` is a scalar.
        alpha: How strongly TD errors affect sampling. 0 samples uniformly.
        beta: How far the weights correct the bias of that sampling, from 0 (not at all) to 1 (fully).
        eps: A small number that lets a transition with no TD error still be sampled.
        gamma: The `discount` that is stored with a transition pushed without one.
        n_envs: The number of envs whose steps are pushed together. Above 1, use `push_batch`.
        frame_stack: Above 1, observations are stacks `[frame_stack, ...]` with the oldest frame first, and a frame that
            consecutive stacks share is stored only once.
        handle: The `RlHandle` that sets the backend, the device and the random stream. None is NumPy, with seed 0.
    """

    _index_bytes_per_row = BYTES_PER_LEAF
    _max_mass: Array
    # A step's index is this plus the number pushed before it. `clear` moves it on by whole laps of the ring.
    _cleared = 0

    def __init__(
        self,
        capacity: int,
        obs_shape: Any,
        action_shape: Any,
        *,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-6,
        gamma: float = 0.99,
        n_envs: int = 1,
        frame_stack: int = 1,
        handle: RlHandle | None = None,
    ) -> None:
        checks.in_range("alpha", alpha, 0, float(_FLOAT32.max))
        checks.in_range("eps", eps, 0, float(_FLOAT32.max))
        self._alpha, self._eps, self.beta = float(alpha), float(eps), beta
        super().__init__(
            capacity, obs_shape, action_shape, gamma=gamma, n_envs=n_envs, frame_stack=frame_stack, handle=handle
        )
        self.clear()

    @property
    def beta(self) -> float:
        """The exponent of the importance weights, from 0 to 1. Assign to it during training to anneal it."""
        return self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        checks.in_range("beta", beta, 0, 1)
        self._beta = float(beta)

    @locked
    def sample(self, batch_size: int, *, window: int | None = None, allow_fewer: bool = False) -> PrioritizedBatch:
        """Samples a batch by priority, with one transition from each of `batch_size` equal strata of the total mass.

        A window has the priority and the index of its first step.

        Args:
            batch_size: The number of transitions, or of windows.
            window: If given, each sample is this many consecutive steps of one env. A window may cross the end of an
                episode, which its `terminated` and `truncated` flags show.
            allow_fewer: Whether to sample even if the buffer holds fewer than `batch_size` transitions.

        Returns:
            A `PrioritizedBatch` of `[batch_size, ...]`, or with `window`, of `[window, batch_size, ...]`.

        Raises:
            InsufficientTransitions: If the buffer holds too few transitions, or fewer steps of each env than `window`.
        """
        batch_size, span = self._check_sample(batch_size, window, allow_fewer)
        self._admit_new_steps()
        if span == 1:
            rows = self._draw(batch_size)
        else:
            # The latest steps cannot start a whole window yet.
            latest = self._latest((span - 1) * self._n_envs)
            masses = self._tree.masses[latest]
            self._tree.set(latest, masses * 0)
            try:
                rows = self._draw(batch_size)
            finally:
                self._tree.set(latest, masses)
        weights = importance_weights(self._tree.masses[rows], self._beta)
        indices = rows if self._oldest == 0 else (rows - self._oldest) % self._capacity + self._oldest
        return PrioritizedBatch(*self._read(rows, window), indices, weights)  # type: ignore[call-arg]

    @locked
    def update_priorities(self, indices: Any, td_errors: Any) -> None:
        """Sets the priorities of sampled transitions from their new TD errors.

        You may call it at any time after `sample`: a transition that has been overwritten or cleared since is skipped.
        On a GPU, where a check would have to wait for the values, a bad entry is skipped instead of raising.

        Args:
            indices: The `indices` of a sampled batch, `[batch]`.
            td_errors: The TD errors of those transitions, `[batch]`. Their sign does not matter.

        Raises:
            NonFiniteError: If a TD error is NaN or infinite.
            InvalidHyperparameter: If an index has never belonged to a transition.
        """
        shape = tuple(np.shape(indices))
        if len(shape) != 1:
            raise DimensionMismatch(f"indices has shape {shape}, but needs one axis.")
        indices, errors = (
            self._backend.accept(_INDICES, indices, shape),
            self._backend.accept(_TD_ERRORS, td_errors, shape),
        )
        if not shape[0]:
            return
        xp, masses = namespace(errors), (abs(errors) + self._eps) ** self._alpha
        rows, end = indices % self._capacity, self._cleared + self._pushed
        is_held = (indices >= self._oldest) & (indices < end)
        is_finite = xp.isfinite(errors) & (masses <= float(_FLOAT32.max))
        self._admit_new_steps()
        if not is_readable(indices):
            # Picking entries out would need their number on the host, so a skipped one repeats one that is kept.
            kept = is_held & is_finite
            masses = xp.where(kept, masses, self._tree.masses[rows])
            entries = xp.where(kept, self._backend.arange(0, shape[0]), xp.argmax(xp.astype(kept, xp.int8)))
            rows, masses = rows[entries], masses[entries]
        elif not is_finite.all():
            raise NonFiniteError(f"td_errors holds {errors[~is_finite][0]}, which gives no finite float32 priority.")
        elif not is_held.all():
            if (unknown := (indices < 0) | (indices >= end)).any():
                raise InvalidHyperparameter(f"indices must be in [0, {end}), got {indices[unknown][0]}.")
            if not is_held.any():
                return
            rows, masses = rows[is_held], masses[is_held]
        masses = xp.astype(masses, xp.float32)
        self._tree.set(rows, masses)
        self._max_mass = xp.maximum(self._max_mass, masses.max())

    @locked
    def clear(self) -> None:
        """Removes every transition and priority, and keeps the storage."""
        self._cleared += self._pushed + -self._pushed % self._capacity
        super().clear()
        self._tree = sum_tree_for(self._backend, self._capacity)
        self._max_mass, self._admitted = self._backend.full((), 1.0, np.float32), 0

    @locked
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores saved transitions, their priorities and `beta`.

        Args:
            state: The `state_dict()` of a prioritized buffer with the same capacity, shapes, `n_envs` and
                `frame_stack`, from any backend or device.
        """
        backend, size = self._backend, min(self._saved_count(state), self._capacity)
        masses, max_mass = backend.saved(state, _MASSES, (size,)), backend.saved(state, _MAX_MASS)
        checks.in_range("state['beta']", beta := float(backend.saved(state, _BETA)), 0, 1)
        checks.in_range("state['max_mass']", float(max_mass), 1, float(_FLOAT32.max))
        if not ((masses >= 0) & (masses <= max_mass)).all():
            raise InvalidHyperparameter(f"state['masses'] must all be in [0, {float(max_mass):g}].")
        cleared = int(backend.saved(state, _CLEARED)) if _CLEARED.name in state else 0
        if cleared < 0 or cleared % self._capacity:
            raise InvalidHyperparameter(f"state['cleared'] must be a multiple of the capacity, got {cleared}.")
        tree = sum_tree_for(backend, self._capacity)
        tree.set(backend.arange(0, size), masses)
        super().load_state_dict(state)
        self._tree, self._max_mass, self._admitted, self._beta = tree, backend.copy(max_mass), self._pushed, beta
        self._cleared = cleared

    def _views(self) -> dict[str, Array]:
        self._admit_new_steps()
        return super()._views() | {
            "masses": self._tree.masses[: len(self)],
            "max_mass": self._backend.accept(_MAX_MASS, self._max_mass),
            "beta": self._backend.full((), self._beta, np.float64),
            **({_CLEARED.name: self._backend.full((), self._cleared, np.int64)} if self._cleared else {}),
        }

    @property
    def _oldest(self) -> int:
        """The index of the oldest step held."""
        return self._cleared + max(0, self._pushed - self._capacity)

    def _admit_new_steps(self) -> None:
        """Pushes only count their steps, which enter the tree together before it is next read or changed."""
        if n_new := self._pushed - self._admitted:
            rows = self._latest(min(n_new, self._capacity))
            self._tree.set(rows, self._backend.zeros((len(rows),), np.float32) + self._max_mass)
            self._admitted = self._pushed

    def _latest(self, n: int) -> Array:
        return self._backend.arange(self._cursor - n, self._cursor) % self._capacity

    def _draw(self, batch_size: int) -> Array:
        if is_readable(self._rows) and not self._tree.total > 0:
            raise InsufficientTransitions("Every step that could be drawn has priority 0; use an eps above 0.")
        offsets = draw("uniform", self._backend.handle, self._backend.zeros((batch_size,), np.float64))
        return self._tree.find((self._backend.arange(0, batch_size) + offsets) / batch_size)

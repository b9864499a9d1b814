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
    """Replay that draws a step in proportion to its mass, `(|td_error| + eps) ** alpha`.

    A new step gets the largest mass so far, at least 1. The other arguments are those of `UniformReplayBuffer`.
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
        """How far the weights correct for the priorities, from 0 to 1. Set it to anneal."""
        return self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        checks.in_range("beta", beta, 0, 1)
        self._beta = float(beta)

    @locked
    def sample(self, batch_size: int, *, window: int | None = None, allow_fewer: bool = False) -> PrioritizedBatch:
        """Draw one step from each of `batch_size` equal strata of the total mass, `[batch_size, ...]`.

        With `window`, fields are `[window, batch_size, ...]`. A window has the mass and index of its first step.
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
        """Set the priorities of sampled `indices` from their `td_errors`; both are `[batch]`.

        A step that has been replaced since it was sampled is skipped. An index that no step has had, or an error that
        is not finite, raises. On a GPU, where the check would have to wait for the values, it is skipped instead.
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
        """Forget every step and priority."""
        self._cleared += self._pushed + -self._pushed % self._capacity
        super().clear()
        self._tree = sum_tree_for(self._backend, self._capacity)
        self._max_mass, self._admitted = self._backend.full((), 1.0, np.float32), 0

    @locked
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take on the steps, priorities and `beta` of a like buffer, on any backend."""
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

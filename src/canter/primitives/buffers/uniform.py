"""A replay buffer that samples every stored transition with the same probability."""

import functools
import operator
import sys
import threading
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, TypeVar, cast

import numpy as np

from canter.arrays import Array, is_readable, namespace
from canter.errors import DimensionMismatch, InsufficientTransitions, InvalidHyperparameter
from canter.handle import RlHandle
from canter.primitives import checks
from canter.primitives.buffers.fields import Backend, Field, Leaf, scalar_leaf
from canter.primitives.buffers.frames import POSITIONS, FrameStore
from canter.primitives.buffers.rows import packing_for
from canter.primitives.buffers.staging import WHOLE, Staging
from canter.primitives.buffers.transitions import ReplayBatch, Transition
from canter.saved_arrays import savable_state

_REWARD, _DISCOUNT = scalar_leaf("reward", np.float32), scalar_leaf("discount", np.float32)
_TERMINATED, _TRUNCATED = scalar_leaf("terminated", np.bool_), scalar_leaf("truncated", np.bool_)
_PUSHED = scalar_leaf("pushed", np.int64)
_PLAIN = frozenset({bool, int, float, np.bool_, np.int64, np.float32, np.float64})
_INTEGERS = frozenset({int, np.int64})
_Method = TypeVar("_Method", bound=Callable[..., Any])


def locked(method: _Method) -> _Method:
    """A method that holds its buffer's lock. The quickest ones take it themselves, which saves a call."""

    @functools.wraps(method)
    def with_lock(self: Any, *arguments: Any, **options: Any) -> Any:
        with self._lock:
            return method(self, *arguments, **options)

    return cast(_Method, with_lock)


class UniformReplayBuffer:
    """A replay buffer that keeps the latest transitions and samples them uniformly.

    `len(buffer)` is the number of transitions stored. Rewards and discounts are stored as float32. Threads may share a
    buffer, because each call holds a lock. A call that raises leaves the buffer as it was.

    Args:
        capacity: The most transitions to keep, over all envs. It is rounded down to a multiple of `n_envs`.
        obs_shape: An int or a tuple, to store float32 observations of that shape. Or a Gymnasium space, to keep its
            dtypes and any Dict or Tuple nesting.
        action_shape: The same for actions. `()` is a scalar.
        gamma: The `discount` that is stored with a transition pushed without one.
        n_envs: The number of envs whose steps are pushed together. Above 1, use `push_batch`.
        frame_stack: Above 1, observations are stacks `[frame_stack, ...]` with the oldest frame first, and a frame that
            consecutive stacks share is stored only once.
        handle: The `RlHandle` that sets the backend, the device and the random stream. None is NumPy, with seed 0.

    Raises:
        InvalidHyperparameter: If the capacity needs more memory than the machine or its container has.
    """

    _index_bytes_per_row = 0.0
    # The dtypes and shapes of the last batch that needed no conversion, and its discounts. One like it needs no checks.
    _ready: tuple[Any, Array] = False, None

    def __init__(
        self,
        capacity: int,
        obs_shape: Any,
        action_shape: Any,
        *,
        gamma: float = 0.99,
        n_envs: int = 1,
        frame_stack: int = 1,
        handle: RlHandle | None = None,
    ) -> None:
        checks.in_range("gamma", gamma, 0, 1)
        self._gamma, self._n_envs = float(gamma), checks.count("n_envs", n_envs)
        steps_per_env = checks.count("capacity", capacity, self._n_envs) // self._n_envs
        self._capacity = steps_per_env * self._n_envs
        self._backend = backend = Backend(handle)
        self._obs, self._action = Field("obs", obs_shape), Field("action", action_shape)
        next_obs = [leaf._replace(name=f"next_{leaf.name}") for leaf in self._obs.leaves]
        others = [*self._action.leaves, _REWARD, _DISCOUNT, _TERMINATED, _TRUNCATED]
        self._leaves = [*self._obs.leaves, *next_obs, *others]
        depth = checks.count("frame_stack", frame_stack)
        self._frames = FrameStore(backend, self._obs.leaves, depth, self._n_envs, steps_per_env) if depth > 1 else None
        self._packing = packing_for(backend, [*POSITIONS, *others] if self._frames else self._leaves)
        n_bytes = int(self._capacity * (self._packing.row_bytes + self._index_bytes_per_row))
        n_bytes += self._frames.n_bytes if self._frames else 0
        backend.check_fits(f"A replay with a capacity of {self._capacity:,} steps", n_bytes)
        self._rows = backend.zeros((self._capacity, self._packing.row_bytes), np.uint8)
        if self._frames:
            self._frames.allocate()
        self._pushed, self._lock = 0, threading.RLock()
        self._layout = f"capacity={self._capacity}, n_envs={self._n_envs}, frame_stack={depth}, " + ", ".join(
            f"{leaf.name}={leaf.dtype}{list(leaf.shape)}" for leaf in (*self._obs.leaves, *self._action.leaves)
        )
        self._is_nested = self._obs.is_nested or self._action.is_nested
        is_flat = not (self._is_nested or self._frames or backend.is_torch)
        can_stage = is_flat and self._n_envs == 1 and Staging.suits(self._leaves[0], self._leaves[2])
        self._staging = Staging(self._rows, self._leaves) if can_stage else None

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def __len__(self) -> int:
        return min(self._pushed, self._capacity)

    @property
    def capacity(self) -> int:
        """The most transitions that the buffer can hold, over all envs."""
        return self._capacity

    @property
    def is_full(self) -> bool:
        """Whether the next push overwrites the oldest step."""
        return self._pushed >= self._capacity

    def push(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = False,
        *,
        discount: Any = None,
    ) -> None:
        """Stores one transition, and overwrites the oldest if the buffer is full. It needs `n_envs=1`.

        Args:
            obs: The observation that was acted on, with no batch axis.
            action: The action taken.
            reward: The reward received.
            next_obs: The observation that the step led to. At the end of an episode that is the final observation, not
                the first one after the reset.
            terminated: Whether `next_obs` is a terminal state.
            truncated: Whether a time limit cut the episode off.
            discount: The factor on the value of `next_obs`, from 0 to 1. None uses the buffer's `gamma`.

        Raises:
            DimensionMismatch: If an argument has the wrong shape.
            InvalidHyperparameter: If an integer cannot be stored exactly, such as 256 in a uint8 or an id above 2**24
                in a float32, or if an integer space gets a fraction.
        """
        staged = self._staging
        if staged is None or not (type(reward) in _PLAIN and type(terminated) in _PLAIN and type(truncated) in _PLAIN):
            if self._n_envs > 1:
                raise DimensionMismatch(
                    f"push adds one transition; with n_envs={self._n_envs}, use push_batch. "
                    "The transitions of an NStepBuffer need a replay buffer with n_envs=1."
                )
            values = self._accept((), obs, action, reward, next_obs, terminated, truncated, discount)
            self._write([value[None] for value in values])
            return
        with self._lock:
            try:
                staged.obs[WHOLE] = obs
                staged.next_obs[WHOLE] = next_obs
                if staged.action_is_vector:
                    staged.action[WHOLE] = action
                else:
                    staged.action[0] = (
                        action if type(action) in _PLAIN else self._backend.accept(self._leaves[2], action).item()
                    )
                    if type(action) in _INTEGERS and staged.action[0] != int(action):
                        raise ValueError
            except (TypeError, ValueError):
                self._convert_into(staged, obs, next_obs, action)
            reals, flags = staged.reals, staged.flags
            reals[0] = reward
            reals[1] = self._gamma if discount is None else self._discount(discount, ()).item()
            flags[0] = terminated
            flags[1] = truncated
            start = self._pushed % self._capacity * staged.width
            staged.rows[start : start + staged.width] = staged.row
            self._pushed += 1

    def push_transition(self, transition: Transition) -> None:
        """Stores one `Transition` with its own discount. It needs `n_envs=1`.

        Args:
            transition: The transition, such as one that `NStepBuffer.push` returned.
        """
        t = transition
        self.push(t.obs, t.action, t.reward, t.next_obs, t.terminated, t.truncated, discount=t.discount)

    def push_batch(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = False,
        *,
        discount: Any = None,
    ) -> None:
        """Stores one or more steps of every env, with the same checks as `push`.

        The leading axis `n` is `time * n_envs`: the first step of every env, then the second step of every env, and so
        on.

        Args:
            obs: The observations that were acted on, `[n, ...]`.
            action: The actions taken, `[n, ...]`.
            reward: The rewards received, `[n]`.
            next_obs: The observations that the steps led to, `[n, ...]`, such as `VecStep.final_obs`.
            terminated: Whether each of `next_obs` is a terminal state, `[n]`.
            truncated: Whether a time limit cut the episode off: `[n]`, or one value for all.
            discount: The factor on the value of `next_obs`: `[n]`, or one value for all. None uses the buffer's
                `gamma`.
        """
        given = [obs, next_obs, action, reward, terminated, truncated]
        form = [(x.dtype, x.shape) for x in given if type(x) is np.ndarray] if discount is None else None
        ready_form, ready_discounts = self._ready
        if form == ready_form:
            given.insert(4, ready_discounts)
            self._write(given)
            return
        shape = tuple(reward.shape if hasattr(reward, "shape") else np.shape(reward))
        if len(shape) != 1 or shape[0] % self._n_envs:
            raise DimensionMismatch(
                f"reward has shape {shape}, but needs one axis that holds whole steps of n_envs={self._n_envs}."
            )
        values = self._accept(shape, obs, action, reward, next_obs, terminated, truncated, discount)
        if shape[0] > self._capacity:
            values = [value[-self._capacity :] for value in values]
        if shape[0]:
            if form and len(form) == len(given) and all(map(operator.is_, given, values[:4] + values[5:])):
                self._ready = form, values[4]
            self._write(values)

    def sample(self, batch_size: int, *, window: int | None = None, allow_fewer: bool = False) -> ReplayBatch:
        """Samples a batch of transitions uniformly, with replacement.

        Args:
            batch_size: The number of transitions, or of windows.
            window: If given, each sample is this many consecutive steps of one env. A window may cross the end of an
                episode, which its `terminated` and `truncated` flags show.
            allow_fewer: Whether to sample even if the buffer holds fewer than `batch_size` transitions.

        Returns:
            A `ReplayBatch` of `[batch_size, ...]`, or with `window`, of `[window, batch_size, ...]`.

        Raises:
            InsufficientTransitions: If the buffer holds too few transitions, or fewer steps of each env than `window`.
        """
        with self._lock:
            batch_size, span = self._check_sample(batch_size, window, allow_fewer)
            n_starts, rng = len(self) - (span - 1) * self._n_envs, self._backend.handle.rng
            if self._backend.is_torch:
                device = self._rows.device
                starts = sys.modules["torch"].randint(n_starts, (batch_size,), generator=rng, device=device)
            else:
                # Several times quicker than `integers`, with a bias below n_starts / 2**53.
                starts = (rng.random(batch_size) * float(n_starts)).astype(np.int64)
            if span > 1 and self.is_full:
                starts = (starts + self._cursor) % self._capacity
            return ReplayBatch(*self._read(starts, window))

    @locked
    def truncate_episodes(self) -> None:
        """Marks each env's latest step as truncated, unless it is terminated.

        Call it when you reset the envs in the middle of an episode, as when you resume training, so that a window that
        crosses the reset shows it.
        """
        if len(self):
            end = self._cursor or self._capacity
            latest = self._rows[end - self._n_envs : end]
            terminated, truncated = self._packing.starts[-2:]
            latest[:, truncated] |= 1 - latest[:, terminated]

    @locked
    def clear(self) -> None:
        """Removes every transition, and keeps the storage."""
        self._pushed = 0
        if self._frames:
            self._frames.clear()

    @locked
    def state_dict(self, *, copy: bool = True) -> dict[str, Array]:
        """Returns the contents and the handle's random state, for saving.

        Args:
            copy: Whether to copy the arrays. False gives contiguous views, so that saving a large buffer does not
                double its memory. Write the views out before any thread uses the buffer again.

        Returns:
            A flat dict of the backend's arrays, which `torch.save` and `torch.load` also accept.
        """
        contents = {name: self._backend.copy(x) if copy else x for name, x in self._views().items()}
        return savable_state(contents) | self._backend.handle.state_dict()

    @locked
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores saved contents, and the handle's random state if it is from the same kind of generator.

        Args:
            state: The `state_dict()` of a buffer with the same capacity, shapes, `n_envs` and `frame_stack`, from any
                backend or device.

        Raises:
            DimensionMismatch: If the saved buffer differs in any of those.
        """
        pushed = self._saved_count(state)
        size = min(pushed, self._capacity)
        row = Leaf("rows", (self._packing.row_bytes,), np.dtype(np.uint8))
        rows = self._backend.saved(state, row, (size,))
        # A trial on a copy, so that a bad random state is refused before anything has changed.
        deepcopy(self._backend.handle).load_state_dict(state)
        if self._frames:
            self._frames.load_state_dict(state)
        self._backend.handle.load_state_dict(state)
        self._rows[:size] = rows
        self._pushed = pushed

    def _views(self) -> dict[str, Array]:
        backend, layout = self._backend, np.frombuffer(self._layout.encode(), np.uint8).copy()
        return {
            "layout": backend.accept(Leaf("layout", layout.shape, layout.dtype), layout),
            "pushed": backend.full((), self._pushed, np.int64),
            "rows": self._rows[: len(self)],
            **(self._frames.views() if self._frames else {}),
        }

    def _saved_count(self, state: Mapping[str, Any]) -> int:
        """The number of transitions ever pushed to the saved buffer. Raises unless its layout matches this one's."""
        layout = bytes(state["layout"].tolist()).decode(errors="replace") if "layout" in state else "no known layout"
        if layout != self._layout:
            raise DimensionMismatch(f"state is of a buffer with {layout}, but this one has {self._layout}.")
        pushed = int(self._backend.saved(state, _PUSHED))
        if pushed < 0 or pushed % self._n_envs:
            raise InvalidHyperparameter(f"state['pushed'] must count whole steps of {self._n_envs} envs, got {pushed}.")
        return pushed

    @property
    def _cursor(self) -> int:
        return self._pushed % self._capacity

    def _convert_into(self, staged: Staging, *values: Any) -> None:
        for view, leaf, value in zip((staged.obs, staged.next_obs, staged.action), self._leaves, values, strict=False):
            np.asarray(view)[:] = self._backend.accept(leaf, value)

    def _accept(self, leading: tuple[int, ...], *fields: Any) -> list[Array]:
        """The arguments of `push`, checked, as one array for each of `_leaves`."""
        obs, action, reward, next_obs, terminated, truncated, discount = fields
        accept, full = self._backend.accept, self._backend.full
        parts = [obs, next_obs, action, reward]
        if self._is_nested:
            parts[:3] = *self._obs.flatten(obs), *self._obs.flatten(next_obs), *self._action.flatten(action)
        return [
            *[accept(leaf, part, leading) for leaf, part in zip(self._leaves, parts, strict=False)],
            full(leading, self._gamma, np.float32) if discount is None else self._discount(discount, leading),
            accept(_TERMINATED, terminated, leading),
            accept(_TRUNCATED, truncated, leading)
            if type(truncated) not in _PLAIN
            else full(leading, bool(truncated), bool),
        ]

    def _discount(self, discount: Any, leading: tuple[int, ...]) -> Array:
        if type(discount) in _PLAIN:
            checks.in_range("discount", float(discount), 0, 1)
            return self._backend.full(leading, float(discount), np.float32)
        discounts = self._backend.accept(_DISCOUNT, discount, leading if np.ndim(discount) else ())
        if is_readable(discounts) and (outside := ~((discounts >= 0) & (discounts <= 1))).any():
            raise InvalidHyperparameter(f"discount must be in [0, 1], got {discounts[outside][0]}.")
        return namespace(discounts).broadcast_to(discounts, leading)

    def _write(self, values: list[Array]) -> None:
        n = len(values[0])
        with self._lock:
            if self._frames:
                k = len(self._obs.leaves)
                values[: 2 * k] = self._frames.add(values[:k], values[k : 2 * k], self._oldest_frames_after(n))
            self._packing.write(self._rows, self._cursor, values)
            self._pushed += n

    def _oldest_frames_after(self, n: int) -> Array | None:
        """The first frame of each env's oldest step that `n` more transitions will leave in place."""
        kept = min(len(self), self._capacity - n)
        if not kept:
            return None
        oldest = (self._cursor - kept) % self._capacity
        return self._packing.read(self._rows, self._backend.arange(oldest, oldest + self._n_envs))[0]

    def _check_sample(self, batch_size: int, window: int | None, allow_fewer: bool) -> tuple[int, int]:
        """The batch size, and the number of steps that each of its entries spans."""
        size = len(self)
        if window is None and type(batch_size) is int and 0 < batch_size <= size:
            return batch_size, 1
        batch_size, span = (
            checks.count("batch_size", batch_size),
            1 if window is None else checks.count("window", window),
        )
        if size < batch_size and not (allow_fewer and size):
            raise InsufficientTransitions(f"batch_size is {batch_size}, but the buffer holds {size} transitions.")
        if size < span * self._n_envs:
            held = size // self._n_envs
            raise InsufficientTransitions(f"window is {span}, but the buffer holds {held} steps for each env.")
        return batch_size, span

    def _rewrite_actions(self, rows: np.ndarray, values: list[np.ndarray]) -> None:
        """For the Trainer, on NumPy: replace the action's last leaves at `rows`, such as the `_sampled_rows`."""
        packed = np.concatenate([np.ascontiguousarray(x).reshape(rows.size, -1).view(np.uint8) for x in values], axis=1)
        end = self._packing.starts[-4]
        self._rows[rows.ravel(), end - packed.shape[1] : end] = packed

    def _first_action_leaf(self) -> np.ndarray:
        """For the Trainer, on NumPy: a view of its bytes in every row."""
        return self._leaf(-4 - len(self._action.leaves))

    def _leaf(self, place: int) -> np.ndarray:
        """The same for any leaf, counted from the end."""
        start = self._packing.starts[place]
        return self._rows[:, start : start + self._packing.leaves[place].n_bytes]

    def _read(self, rows: Array, window: int | None) -> tuple[Any, ...]:
        """The fields of a `Transition`, for the steps or the windows that begin at `rows`."""
        if window is not None:
            rows = (rows + self._n_envs * self._backend.arange(0, int(window))[:, None]) % self._capacity
            self._sampled_rows = rows
        values = self._packing.read(self._rows, rows)
        if self._frames:
            values[:2] = [*self._frames.stacks(rows, values[0]), *self._frames.stacks(rows, values[1])]
        if self._is_nested:
            parts = iter(values)
            values = [self._obs.nest(parts), self._obs.nest(parts), self._action.nest(parts), *parts]
        obs, next_obs, action, reward, discount, terminated, truncated = values
        return obs, action, reward, next_obs, terminated, truncated, discount

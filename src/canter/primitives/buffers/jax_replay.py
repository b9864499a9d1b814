"""Replay as pure functions, for use under `jax.jit`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.arrays import Scalar, default_device, is_readable
from canter.errors import DimensionMismatch, InsufficientTransitions, InvalidHyperparameter, NonFiniteError
from canter.primitives import checks
from canter.primitives.buffers import jax_sum_tree as sum_tree
from canter.primitives.buffers.fields import check_held, scalar_leaf
from canter.primitives.buffers.jax_rows import RowLayout
from canter.primitives.buffers.weights import importance_weights


class ReplayState(NamedTuple):
    """What a `JaxReplay` holds. Step t of env e is row `t * n_envs + e`; `cursor` and `length` count steps per env.

    With priorities, `cursor` runs on over many laps of the ring, so that a step can be told from its replacement.
    """

    layout: RowLayout
    blocks: dict[str, jax.Array]
    cursor: jax.Array
    length: jax.Array
    tree: sum_tree.SumTree | None
    max_priority: jax.Array | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ReplaySample:
    """`steps` is `[batch, ...]`, or `[window, batch, ...]`. `indices` and the importance `weights` are `[batch]`.

    With priorities an index names a step, not its row, which is the index modulo `steps_per_env * n_envs`.
    """

    steps: Any
    indices: jax.Array
    weights: jax.Array


@dataclass(frozen=True)
class JaxReplay:
    """A replay buffer as pure JAX functions, for use under `jax.jit`. It stores steps of any pytree.

    This object holds only settings. The contents are a state, which `init` makes and the other methods take. Donate the
    state to `jax.jit`, or carry it through a `lax` loop, and `add` writes in place. Priorities and weights follow the
    equations of `PrioritizedReplayBuffer`.

    Args:
        capacity: The most steps to keep, over all envs. It is rounded down to a multiple of `n_envs`.
        n_envs: The number of envs whose steps are added together.
        window: If given, each sample is this many consecutive steps of one env. A window may cross the end of an
            episode, so store the end flags with the steps.
        prioritized: Whether to sample in proportion to `(abs(td_error) + eps)**alpha`, instead of uniformly.
        alpha: How strongly TD errors affect prioritized sampling.
        eps: A small number that lets a step with no TD error still be sampled.
    """

    capacity: int
    _: KW_ONLY
    n_envs: int = 1
    window: int | None = None
    prioritized: bool = False
    alpha: Scalar = 0.6
    eps: Scalar = 1e-6

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_envs", checks.count("n_envs", self.n_envs))
        if self.window is not None:
            object.__setattr__(self, "window", checks.count("window", self.window))
        object.__setattr__(self, "capacity", checks.count("capacity", self.capacity, self.n_envs * self._span))
        checks.in_range("alpha", self.alpha, 0)
        checks.in_range("eps", self.eps, 0)

    @property
    def steps_per_env(self) -> int:
        """The most steps that the buffer keeps of each env, `capacity // n_envs`."""
        return self.capacity // self.n_envs

    @property
    def _span(self) -> int:
        return self.window or 1

    @property
    def _period(self) -> int:
        """Where the cursor returns to 0: after whole laps, with room in an int32 for sums of indices."""
        return self.steps_per_env * (2**30 // (self.steps_per_env * self.n_envs) if self.prioritized else 1)

    def init(self, example: Any) -> ReplayState:
        """Allocates an empty buffer.

        Args:
            example: One step of one env, as a pytree with no leading axes. It sets the shapes and the dtypes, so write
                `0.0` and not `0` for a reward.

        Returns:
            The state to pass to the other methods.

        Raises:
            InvalidHyperparameter: If the capacity needs more memory than the device has.
        """
        layout, rows = RowLayout.of(example), self.steps_per_env * self.n_envs
        device_memory = (default_device().memory_stats() or {}).get("bytes_limit")
        n_bytes = rows * (layout.row_bytes + 5 * self.prioritized)
        checks.fits_in_memory(f"A replay with a capacity of {self.capacity:,} steps", n_bytes, device_memory)
        if rows > (most := 2**29 if self.prioritized else 2**30):
            raise InvalidHyperparameter(f"capacity must be at most {most:,}, got {self.capacity:,}.")
        return ReplayState(
            layout,
            {block: jnp.zeros((rows, width), block) for block, width in layout.widths.items()},
            cursor=jnp.zeros((), jnp.int32),
            length=jnp.zeros((), jnp.int32),
            tree=sum_tree.empty_tree(rows) if self.prioritized else None,
            max_priority=jnp.ones((), jnp.float32) if self.prioritized else None,
        )

    def size(self, state: ReplayState) -> jax.Array:
        """Counts the steps stored, over all envs.

        Args:
            state: The buffer's state, from `init` or a later call.

        Returns:
            An integer scalar.
        """
        return state.length * self.n_envs

    def can_sample(self, state: ReplayState) -> jax.Array:
        """Tells whether the buffer holds at least one step, or one whole window, of each env.

        Under `jax.jit`, `sample` cannot check this for you.

        Args:
            state: The buffer's state, from `init` or a later call.

        Returns:
            A boolean scalar.
        """
        return state.length >= self._span

    def add(self, state: ReplayState, steps: Any) -> ReplayState:
        """Stores steps of every env, and overwrites the oldest if the buffer is full.

        New steps get the largest priority so far. An integer field rejects a value that it cannot hold. Under `jax.jit`
        it rejects any float or wider integer dtype, and on a GPU any float. JAX itself narrows the int64 arguments of a
        jitted function to int32, so larger integers need JAX's 64-bit mode.

        Args:
            state: The buffer's state, from `init` or a later call.
            steps: A pytree like the example given to `init`, with the leading axes `[time, n_envs]`. `time` is at most
                `steps_per_env`.

        Returns:
            The new state.
        """
        shape = jnp.shape(jax.tree.leaves(steps)[0])
        if len(shape) < 2 or not 0 < shape[0] <= self.steps_per_env:
            raise DimensionMismatch(
                f"steps must be [time, {self.n_envs}, ...] with time from 1 to {self.steps_per_env}, got {shape}."
            )
        time = shape[0]
        packed = state.layout.pack(steps, (time, self.n_envs))
        rows = self._rows(state.cursor + jnp.arange(time, dtype=jnp.int32))
        blocks = {name: block.at[rows].set(packed[name], unique_indices=True) for name, block in state.blocks.items()}
        length = jnp.minimum(state.length + time, self.steps_per_env)
        tree = state.tree
        if tree is not None:
            # A step can start a window once enough steps have followed it; until then it has no mass.
            ages = jnp.arange(min(time + self._span - 1, self.steps_per_env), dtype=jnp.int32)
            starts_window = (ages >= self._span - 1) & (ages < length)
            masses = jnp.where(starts_window, state.max_priority**self.alpha, 0).repeat(self.n_envs)
            tree = sum_tree.set_masses(tree, self._rows(state.cursor + time - 1 - ages), masses)
        return state._replace(blocks=blocks, cursor=(state.cursor + time) % self._period, length=length, tree=tree)

    def sample(self, state: ReplayState, key: jax.Array, batch_size: int, *, beta: Scalar = 0.4) -> ReplaySample:
        """Samples a batch with replacement: uniformly, or one step from each of `batch_size` strata of priority.

        Args:
            state: The buffer's state, from `init` or a later call.
            key: A JAX random key.
            batch_size: The number of steps, or of windows.
            beta: The exponent of the importance weights, from 0 to 1.

        Returns:
            An object with `steps`, `indices` and `weights`. `steps` is `[batch_size, ...]`, or
            `[window, batch_size, ...]`, and the other two are `[batch_size]`. The weights are all 1 unless the buffer
            is prioritized. A step's storage row is `index % (steps_per_env * n_envs)`.

        Raises:
            InsufficientTransitions: If `can_sample` is false. This is not checked under `jax.jit` or on a GPU.
        """
        batch_size = checks.count("batch_size", batch_size)
        checks.in_range("beta", beta, 0, 1)
        if is_readable(state.length) and int(state.length) < self._span:
            raise InsufficientTransitions(f"A sample needs {self._span} steps per env, but {state.length} are held.")
        n_rows = self.steps_per_env * self.n_envs
        if state.tree is None:
            offsets = jax.random.randint(
                key, (batch_size,), 0, (state.length - self._span + 1) * self.n_envs, jnp.int32
            )
            rows = indices = ((state.cursor - state.length) * self.n_envs + offsets) % n_rows
            weights = jnp.ones(batch_size, jnp.float32)
        else:
            strata = jnp.arange(batch_size, dtype=jnp.float32) + jax.random.uniform(key, (batch_size,), jnp.float32)
            rows, masses = sum_tree.find_leaves(state.tree, strata / batch_size * sum_tree.total_mass(state.tree))
            weights = importance_weights(masses, beta)
            latest = state.cursor * self.n_envs - 1
            indices = (latest - (latest - rows) % n_rows) % (self._period * self.n_envs)
        if self.window is not None:
            rows = (rows[None] + self.n_envs * jnp.arange(self.window, dtype=jnp.int32)[:, None]) % n_rows
        blocks = {name: block.at[rows].get(mode="promise_in_bounds") for name, block in state.blocks.items()}
        return ReplaySample(state.layout.unpack(blocks), indices, weights)

    def update_priorities(self, state: ReplayState, indices: jax.Array, td_errors: jax.Array) -> ReplayState:
        """Sets the priorities of sampled steps from their new TD errors. It needs `prioritized=True`.

        A step that has been overwritten since it was sampled is skipped. Under `jax.jit` or on a GPU, a bad entry is
        skipped too, instead of raising.

        Args:
            state: The buffer's state, from `init` or a later call.
            indices: The `indices` of a sample, `[batch]`.
            td_errors: The TD errors of those steps, `[batch]`. Their sign does not matter.

        Returns:
            The new state.

        Raises:
            NonFiniteError: If a TD error is NaN or infinite.
            InvalidHyperparameter: If an index has never belonged to a step.
        """
        if state.tree is None or state.max_priority is None:
            raise InvalidHyperparameter("update_priorities needs a JaxReplay with prioritized=True.")
        indices = indices if hasattr(indices, "dtype") else jnp.asarray(indices)
        if is_readable(indices) or jnp.issubdtype(indices.dtype, jnp.floating):
            check_held(scalar_leaf("indices", np.int32), indices)
        indices, td_errors = jnp.asarray(indices, jnp.int32), jnp.asarray(td_errors, jnp.float32)
        checks.same_shape(indices=indices, td_errors=td_errors)
        if indices.ndim != 1:
            raise DimensionMismatch(f"indices has shape {indices.shape}, but needs one axis.")
        ages = (state.cursor - 1 - indices // self.n_envs) % self._period
        is_index = (indices >= 0) & (indices < self._period * self.n_envs)
        # Indices go round in a circle, so one just ahead of the cursor is taken for a step that is yet to come.
        is_ahead = ages >= jnp.where(state.length < self.steps_per_env, state.length, self._period - self._period // 4)
        if is_readable(unknown := ~is_index | is_ahead) and unknown.any():
            end = int(state.cursor) * self.n_envs
            raise InvalidHyperparameter(
                f"indices must come from sample, and be in [0, {end}); got {indices[unknown][0]}."
            )
        finite = jnp.isfinite(td_errors)
        if is_readable(finite) and not finite.all():
            raise NonFiniteError("td_errors holds NaN or infinity, which cannot be a priority.")
        accepted = finite & is_index & (ages >= self._span - 1) & (ages < state.length)
        priorities = jnp.where(accepted, jnp.abs(td_errors) + self.eps, 0)
        rows = jnp.where(accepted, indices % (self.steps_per_env * self.n_envs), -1)
        tree = sum_tree.set_masses(state.tree, rows, priorities**self.alpha)
        return state._replace(tree=tree, max_priority=jnp.maximum(state.max_priority, priorities.max()))

    def _rows(self, times: jax.Array) -> jax.Array:
        first = times % self.steps_per_env * self.n_envs
        return (first[:, None] + jnp.arange(self.n_envs, dtype=jnp.int32)[None]).reshape(-1)

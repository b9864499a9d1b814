"""Stacked observations, with each frame stored once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from canter.arrays import Array, namespace
from canter.errors import DimensionMismatch
from canter.primitives.buffers.fields import Backend, Leaf, scalar_leaf
from canter.primitives.buffers.rows import packing_for

POSITIONS = [scalar_leaf("obs_position", np.int64), scalar_leaf("next_obs_position", np.int64)]
"""What a step stores in place of its two stacks: where in its env's stream of frames each begins."""


class FrameStore:
    """A ring of frames for each env. A stack is `depth` consecutive frames of it.

    Sharing is found by comparing frames, never assumed from the end flags, so any stack comes back exactly. A step
    inside an episode adds one frame, and an episode's start `depth` more; the rings grow if those outrun their slack.
    """

    def __init__(self, backend: Backend, stacks: Sequence[Leaf], depth: int, n_envs: int, steps_per_env: int) -> None:
        for leaf in stacks:
            if leaf.shape[:1] != (depth,):
                raise DimensionMismatch(
                    f"With frame_stack={depth}, {leaf.name} needs {depth} frames on axis 0, got shape {leaf.shape}."
                )
        self._backend, self._depth, self._n_envs = backend, depth, n_envs
        self._packing = packing_for(backend, [leaf._replace(shape=leaf.shape[1:]) for leaf in stacks])
        self._length = steps_per_env + steps_per_env // 32 + 2 * depth
        self.n_bytes = self._bytes_for(self._length)

    def allocate(self) -> None:
        self._rings = self._new_rings(self._length)
        self._envs = self._backend.arange(0, self._n_envs)[:, None]
        self._offsets = self._backend.arange(0, self._depth)
        self.clear()

    def clear(self) -> None:
        # The streams begin with one stack that no step uses, so that there is always a last stack to compare with.
        self._heads = self._backend.zeros((self._n_envs,), np.int64) + self._depth
        self._room = 0

    def add(self, obs: Sequence[Array], next_obs: Sequence[Array], oldest: Array | None) -> list[Array]:
        """Store stacks of `[time * n_envs, depth, ...]`, and give their `POSITIONS`.

        `oldest` is the first position that each env still needs, `[n_envs]`, or None if it needs only the new frames.
        """
        xp, depth, n_envs = namespace(self._rings), self._depth, self._n_envs
        before, after = self._as_bytes(obs), self._as_bytes(next_obs)
        last = self._rings[(self._heads[:, None] - depth + self._offsets) % self._length, self._envs]
        starts_anew = _differ(before, xp.concat([last[:, None], after[:, :-1]], axis=1))
        jumps = _differ(after[:, :, :-1], before[:, :, 1:])
        is_new = xp.concat([starts_anew | (self._offsets < 0), jumps | (self._offsets == depth - 1)], axis=2)
        counts = xp.cumulative_sum(xp.reshape(is_new, (n_envs, -1)), axis=1, dtype=xp.int64)
        ends = xp.reshape(self._heads[:, None] + counts, is_new.shape)
        starts = [ends[:, :, depth - 1] - depth, ends[:, :, -1] - depth]
        self._make_room(ends[:, -1, -1], starts[0][:, 0] if oldest is None else oldest, counts.shape[1])
        # Frames that are already held go to a spare slot: picking out the others would need their number on the host.
        slots = xp.where(is_new, (ends - 1) % self._length, self._length)
        self._rings[slots[:, :, :depth], self._envs[:, None]] = before
        self._rings[slots[:, :, depth:], self._envs[:, None]] = after
        self._heads = self._backend.copy(ends[:, -1, -1])
        return [xp.reshape(start.T, (-1,)) for start in starts]

    def stacks(self, rows: Array, positions: Array) -> list[Array]:
        """The stacks at `positions` for the envs of the buffer's `rows`, each leaf `[*rows.shape, depth, ...]`."""
        slots = (positions[..., None] + self._offsets) % self._length * self._n_envs + (rows % self._n_envs)[..., None]
        return self._packing.read(self._rings.reshape(-1, self._packing.row_bytes), slots)

    def views(self) -> dict[str, Array]:
        """The state, not copied. The rings lie side by side, so their filled part is one run of memory."""
        return {"frames": self._rings[: min(int(self._heads.max()), self._length)], "frame_heads": self._heads}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        heads = self._backend.saved(state, scalar_leaf("frame_heads", np.int64), (self._n_envs,))
        used = max([self._depth, *np.shape(state.get("frames", ()))[:1]])
        frames = self._backend.saved(
            state, Leaf("frames", (self._n_envs, self._packing.row_bytes), np.dtype(np.uint8)), (used,)
        )
        # Rings that have wrapped must keep their length, since it decides where a position lies.
        length = used if int(heads.max()) > used else max(used, self._length)
        rings = self._new_rings(length)
        rings[:used] = frames
        self._rings, self._length, self._heads, self._room = rings, length, self._backend.copy(heads), 0

    def _as_bytes(self, stacks: Sequence[Array]) -> Array:
        """`[n_envs, time, depth, frame_bytes]`."""
        n_frames = len(stacks[0]) * self._depth
        frames = self._backend.zeros((n_frames, self._packing.row_bytes), np.uint8)
        self._packing.write(frames, 0, [x.reshape(n_frames, *x.shape[2:]) for x in stacks])
        return frames.reshape(-1, self._n_envs, self._depth, self._packing.row_bytes).swapaxes(0, 1)

    def _make_room(self, heads: Array, oldest: Array, most_added: int) -> None:
        """`_room` is a lower bound kept on the host, so the true figure is read only when that has run out."""
        if self._room >= most_added:
            self._room -= most_added
            return
        needed = int((heads - oldest).max())
        if needed + needed // 128 > self._length:
            self._grow(needed + needed // 16)
        self._room = self._length - needed

    def _grow(self, length: int) -> None:
        rings = self._new_rings(length)
        for env, head in enumerate(self._heads.tolist()):
            position = max(0, head - self._length)
            while position < head:
                source, target = position % self._length, position % length
                n = min(head - position, self._length - source, length - target)
                rings[target : target + n, env] = self._rings[source : source + n, env]
                position += n
        self._rings, self._length = rings, length

    def _bytes_for(self, length: int) -> int:
        return self._n_envs * (length + 1) * self._packing.row_bytes

    def _new_rings(self, length: int) -> Array:
        self._backend.check_fits(f"A replay of {self._n_envs * length:,} frames", self._bytes_for(length))
        return self._backend.zeros((length + 1, self._n_envs, self._packing.row_bytes), np.uint8)


def _differ(a: Array, b: Array) -> Array:
    """Whether stacks `[n_envs, time, frames, frame_bytes]` differ anywhere, as `[n_envs, time, 1]`."""
    return (a != b).reshape(*a.shape[:2], -1).any(-1)[..., None]

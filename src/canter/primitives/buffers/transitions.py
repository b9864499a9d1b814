"""What goes into a replay buffer, and what comes out."""

from typing import Any

from canter.arrays import Array, record


@record
class Transition:
    """One step, or several folded into one. Its target is `reward + discount * V(next_obs)`, unless `terminated`."""

    obs: Any
    action: Any
    reward: Array
    next_obs: Any
    terminated: Array
    truncated: Array
    discount: Array


@record
class ReplayBatch(Transition):
    """Transitions as `[batch, ...]`, or `[window, batch, ...]`, in contiguous copies. `len` gives the batch size."""

    def __len__(self) -> int:
        return int(self.reward.shape[-1])


@record
class PrioritizedBatch(ReplayBatch):
    """Also the `indices` to update priorities by, and importance `weights` whose largest is 1; both are `[batch]`.

    An index names a step, not its row, which is the index modulo the buffer's `capacity`.
    """

    indices: Array
    weights: Array

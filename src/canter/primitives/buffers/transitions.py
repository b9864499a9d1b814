"""What goes into a replay buffer, and what comes out."""

from typing import Any

from canter.arrays import Array, record


@record
class Transition:
    """One transition of one step or of several, as `NStepBuffer` returns and `push_transition` stores.

        target = reward + discount * (1 - terminated) * V(next_obs)

    Attributes:
        obs: The observation that was acted on.
        action: The action taken.
        reward: The reward, or for an n-step transition the discounted sum of its rewards.
        next_obs: The observation after the transition's last step. At the end of an episode it is the final
            observation.
        terminated: Whether `next_obs` is a terminal state.
        truncated: Whether a time limit cut the episode off at `next_obs`.
        discount: Gamma to the power of the number of steps in the transition. Pass it to a loss as `gamma`.
    """

    obs: Any
    action: Any
    reward: Array
    next_obs: Any
    terminated: Array
    truncated: Array
    discount: Array


@record
class ReplayBatch(Transition):
    """A batch of transitions sampled from a `UniformReplayBuffer`.

    Every field is a contiguous copy of shape `[batch, ...]`, or `[window, batch, ...]` if windows were sampled. `len`
    gives the batch size.

    Attributes:
        obs: The observation that was acted on.
        action: The action taken.
        reward: The reward, or for an n-step transition the discounted sum of its rewards.
        next_obs: The observation after the transition's last step. At the end of an episode it is the final
            observation.
        terminated: Whether `next_obs` is a terminal state.
        truncated: Whether a time limit cut the episode off at `next_obs`.
        discount: Gamma to the power of the number of steps in the transition. Pass it to a loss as `gamma`.
    """

    def __len__(self) -> int:
        return int(self.reward.shape[-1])


@record
class PrioritizedBatch(ReplayBatch):
    """A batch of transitions sampled from a `PrioritizedReplayBuffer`, with their indices and importance weights.

    The transitions' fields have the shapes that they have in a `ReplayBatch`.

    Attributes:
        obs: The observation that was acted on.
        action: The action taken.
        reward: The reward, or for an n-step transition the discounted sum of its rewards.
        next_obs: The observation after the transition's last step. At the end of an episode it is the final
            observation.
        terminated: Whether `next_obs` is a terminal state.
        truncated: Whether a time limit cut the episode off at `next_obs`.
        discount: Gamma to the power of the number of steps in the transition. Pass it to a loss as `gamma`.
        indices: What to pass to `update_priorities`, `[batch]`. An index identifies a transition and not a storage row,
            so indices grow past the capacity. The row is `index % buffer.capacity`.
        weights: The importance weights to pass to a loss, `[batch]`. The largest in the batch is 1.
    """

    indices: Array
    weights: Array

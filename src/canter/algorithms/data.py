"""The kinds of data that an algorithm can learn from, and what one update receives and returns."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, TypeAlias

import jax

from canter.arrays import Scalar
from canter.steps import Steps, Tree

Storage: TypeAlias = Literal["auto", "device", "host"]


@dataclass(frozen=True)
class Rollouts:
    """Declares on-policy learning: each update gets the rollout that was just collected, `[n_steps, n_envs, ...]`.

    Args:
        n_steps: The steps that each env takes in a rollout.
        queue_size: The number of rollouts that each Ray actor may collect ahead of the learner. Above 0, steps come
            from an older policy, and a column need not continue that of the previous update.
        held_noise_share: The fraction of episodes in which `act` gets the same random key for several steps in a row,
            so that its exploration is correlated in time. None turns that off.
    """

    learns_online: ClassVar[bool] = True
    learns_offline: ClassVar[bool] = False
    on_policy: ClassVar[bool] = True
    gradient_steps: ClassVar[int] = 1
    learning_starts: ClassVar[int] = 0
    random_warmup: ClassVar[bool] = False

    n_steps: int
    queue_size: int = 0
    held_noise_share: Scalar | None = None


@dataclass(frozen=True, kw_only=True)
class Replay:
    """Declares off-policy learning: each update gets windows from a replay buffer, `[window, batch_size, ...]`.

    Given a dataset, such an algorithm can also learn from the dataset alone, or mix it into its batches.

    Args:
        n_steps: The steps that each env takes between two rounds of updates.
        capacity: The size of the replay buffer, in env steps over all envs.
        batch_size: The number of windows in a batch.
        window: The number of consecutive steps in a window.
        gradient_steps: The number of updates in each round.
        learning_starts: The env steps, over all envs, that are collected before the first update.
        random_warmup: Whether continuous actions are uniformly random until then. It has no effect if `act` keeps a
            record of its own action, in `extras` or in a recurrent carry.
        held_noise_share: The fraction of episodes with exploration that is correlated in time, or None. Continuous
            actions get slowly drifting noise added, unless `act` keeps a record of them. Other actions are treated as
            in `Rollouts`.
        prioritized: Whether to sample by the priorities in `Feedback.td_errors`.
        alpha: The exponent of the priorities.
        beta: The exponent of the importance weights.
        eps: A constant that is added to each absolute TD error, so that no priority is 0.
        storage: Where the buffer is kept: `"device"`, `"host"` or `"auto"`.
        whole_windows: Whether `update` runs its networks on every step of a window. It helps to choose the number of
            CPU threads.
        dataset_percent: The percentage of each batch that comes from the dataset, when a run with one trains in an env.
        validation_percent: The percentage of the dataset's episodes that are held out.
        rewrites_extras: Whether `update` returns `Feedback.extras`, to replace the stored ones.
        hindsight_goals: In a goal env, the number of windows that get a goal achieved later in their episode, for each
            window that keeps its own goal.
        needs_values: Whether steps collected in an env get `Hindsight.values` too, `[1, batch_size]`, from the returns
            of the episodes in the buffer.
    """

    learns_online: ClassVar[bool] = True
    learns_offline: ClassVar[bool] = True
    on_policy: ClassVar[bool] = False
    needs_rewards: ClassVar[bool] = True
    queue_size: ClassVar[int] = 1

    n_steps: int
    capacity: int
    batch_size: int
    window: int = 1
    gradient_steps: int = 1
    learning_starts: int = 0
    random_warmup: bool = False
    held_noise_share: Scalar | None = None
    prioritized: bool = False
    alpha: Scalar = 0.6
    beta: Scalar = 0.4
    eps: Scalar = 1e-6
    storage: Storage = "auto"
    whole_windows: bool = False
    dataset_percent: int = 50
    validation_percent: int = 0
    rewrites_extras: bool = False
    hindsight_goals: int = 0
    needs_values: bool = False


@dataclass(frozen=True, kw_only=True)
class Recorded:
    """Declares learning from a dataset alone: each update gets windows of it, `[window, batch_size, ...]`.

    Where a window reaches outside its episode, it repeats the nearest step inside. Do not rely on `Steps.next_obs`.

    Args:
        batch_size: The number of windows in a batch.
        window: The number of consecutive steps in a window.
        history: How many steps a window starts before the step that was drawn at random.
        validation_percent: The percentage of the episodes that are held out.
        needs_rewards: Whether the dataset must have rewards.
    """

    learns_online: ClassVar[bool] = False
    learns_offline: ClassVar[bool] = True
    on_policy: ClassVar[bool] = False
    n_steps: ClassVar[int] = 1
    random_warmup: ClassVar[bool] = False
    held_noise_share: ClassVar[None] = None

    batch_size: int = 1
    window: int = 1
    history: int = 0
    validation_percent: int = 0
    needs_rewards: bool = True


class Hindsight(NamedTuple):
    """What a dataset knows about a batch's steps that an env could not tell at the time, such as their returns.

    Attributes:
        returns: The undiscounted sum of the rewards to the episode's end, in the env's units, `[window, batch]`.
        values: The discounted return, scaled as the batch's rewards are, `[window, batch]`. It includes an estimate of
            what a time limit cut off. For a relabeled goal it is -inf.
        timesteps: Each step's index in its episode, `[window, batch]`.
        valid: False where a window is padded, `[window, batch]`.
        return_range: The least and the greatest of `returns` in the whole dataset.
        best_return: The return of the dataset's best episode.
    """

    returns: jax.Array
    values: jax.Array
    timesteps: jax.Array
    valid: jax.Array
    return_range: jax.Array
    best_return: jax.Array


class Batch(NamedTuple):
    """The data of one update. Its observations and rewards are already clipped and normalized as configured.

    Attributes:
        steps: The transitions, `[time, batch, ...]`.
        weights: The importance weights of prioritized replay, `[batch_size]`, or None.
        new_steps: The number of env steps since the previous update.
        progress: The fraction of `schedule_steps` that is done.
        hindsight: A `Hindsight` for the leading columns of `steps`, which came from a dataset. None if none did.
        reward_scale: What the rewards were divided by.
        value_offset: The value, in the env's units, that a critic's output of 0 stands for.
        is_online: False while the run learns from a dataset alone.
    """

    steps: Steps
    weights: jax.Array | None
    new_steps: jax.Array
    progress: jax.Array
    hindsight: Hindsight | None = None
    reward_scale: Scalar = 1.0
    value_offset: Scalar = 0.0
    is_online: bool = False


class Feedback(NamedTuple):
    """What an update sends back to the replay buffer.

    Attributes:
        td_errors: The batch's TD errors, `[batch_size]`, which become its priorities.
        extras: Arrays, `[window, batch_size, ...]`, that replace the extras stored with the batch's steps.
    """

    td_errors: jax.Array | None = None
    extras: Tree = None

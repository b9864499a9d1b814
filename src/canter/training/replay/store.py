"""What every store does: hold steps between their collection and the updates that draw on them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms import Algorithm, Hindsight
from canter.errors import InvalidHyperparameter
from canter.runs.tensor_file import Tensors
from canter.steps import Steps, Tree
from canter.training.checkpoint.replay import Ring, SavedReplay
from canter.training.replay.futures import Future
from canter.training.replay.outcomes import Outcome


class Round(NamedTuple):
    """A run of `count` updates. They draw on `contents`, and write back to `changes`, whose form is the store's own.

    `new_steps` have been collected since the round before. Unless it `is_ready`, `count` is 0; one that may not be has
    the algorithm's `gradient_steps` otherwise.
    """

    contents: Any
    count: Any
    new_steps: Any
    changes: Any = None
    is_ready: Any = True


class Sample(NamedTuple):
    """One raw batch, the key to go on with, and the update's. `places` are the store's own, for `write_back`.

    It has a `future` if the algorithm has `hindsight_goals`, and from replay an `outcome` if it `needs_values`.
    """

    steps: Steps
    key: jax.Array
    update_key: jax.Array
    weights: jax.Array | None = None
    hindsight: Hindsight | None = None
    places: Any = None
    future: Future | None = None
    outcome: Outcome | None = None


class Store(ABC):
    """The interface of a place that holds steps for updates.

    `held` is the store's part of the learner's state. Methods that take an `algorithm` are traced, and pure.
    """

    is_on_host = False
    is_online = True
    """Whether its steps come from the run's own envs."""
    keeps_steps = False
    """Whether it holds anything between iterations, which a checkpoint must then hold too."""

    def empty(self, algorithm: Algorithm, step: Steps) -> Any:
        """The first `held`, for steps of that shape."""
        return None

    def add(self, algorithm: Algorithm, held: Any, steps: Steps, started: jax.Array) -> Round | None:
        """Take in `[time, env]` steps. `started` says whether `learning_starts` has passed."""
        return None

    @abstractmethod
    def sample(self, algorithm: Algorithm, drawing: Round, index: Any, key: jax.Array, size: int) -> Sample:
        """The batch of that update of the round."""

    def write_back(self, algorithm: Algorithm, drawing: Round, sample: Sample, td_errors: jax.Array) -> Any:
        """The round's `changes`, with the sample's new priorities."""
        return drawing.changes

    def rewrite(self, algorithm: Algorithm, drawing: Round, sample: Sample, extras: Tree) -> Any:
        """The round's `changes`, with the sample's new extras."""
        return drawing.changes

    def held_after(self, drawing: Round) -> Any:
        return None

    def can_undo(self, algorithm: Algorithm) -> bool:
        """Whether a round costs less to run unasked and drop than a branch around it does on a GPU.

        One update does. Around a loop of them, the whole agent would have to be copied first.
        """
        return False

    def add_only_if(self, is_wanted: jax.Array, held: Any, steps: Steps) -> Steps:
        """What to `add`: `steps`, or else those that they would overwrite."""
        return steps

    def undone(self, before: Any, after: Any) -> Any:
        """`held` as it was before an `add` that was not wanted. It shares with `after` whatever is large."""
        return before

    def rows_in_a_pass(self, algorithm: Algorithm, is_recurrent: bool) -> int:
        """How many steps an update runs a network on at once. A window is otherwise only summed into a return."""
        data: Any = algorithm.data()
        return data.batch_size * (data.window if data.whole_windows or is_recurrent else 1)

    def open(self, held: Any, saved: SavedReplay | None, seed: int) -> Any:
        """Get ready to train, with what a checkpoint `saved`. Returns `held`, or None if that is unchanged."""
        return None

    def rounds(self, steps: Steps, started: Any, size: int) -> Iterator[Round]:
        """On the host: take in the steps, and draw for their updates. After each round, call `settle`."""
        return iter(())

    def settle(self, changes: Any) -> None:  # noqa: B027
        """Take back the `changes` of the latest of `rounds`."""

    def tensors(self, held: Any, n_added: int) -> tuple[Tensors, dict[str, Ring]]:
        """What a checkpoint must hold. `n_added` steps have been collected since the run began."""
        return {}, {}


class RolloutStore(Store):
    """The steps that were just played are the one batch."""

    def add(self, algorithm: Algorithm, held: Any, steps: Steps, started: jax.Array) -> Round:
        return Round(steps, 1, steps.reward.size)

    def sample(self, algorithm: Algorithm, drawing: Round, index: Any, key: jax.Array, size: int) -> Sample:
        return Sample(drawing.contents, *jax.random.split(key))

    def can_undo(self, algorithm: Algorithm) -> bool:
        return not hasattr(algorithm, "n_epochs")

    def rows_in_a_pass(self, algorithm: Algorithm, is_recurrent: bool) -> int:
        return getattr(algorithm, "batch_size", None) or algorithm.data().n_steps * algorithm.n_envs


def steps_before_updates(algorithm: Algorithm) -> int:
    """How many of each env replay must hold. After a resume without it, it is filled this far again."""
    data: Any = algorithm.data()
    least = algorithm.n_envs * max(data.n_steps, data.window)
    if data.capacity < least:
        raise InvalidHyperparameter(
            f"buffer_size is {data.capacity:,}, but must hold at least {least:,} steps: n_envs times the larger of "
            "train_freq and n_steps."
        )
    return max(data.window, min(data.learning_starts, data.capacity) // algorithm.n_envs)


def flag_resets(windows: Steps) -> Steps:
    """Where an env was reset in mid-episode, as on a resume, the step before the reset counts as truncated."""
    if len(windows.first) == 1:
        return windows
    cut = jnp.concatenate([windows.first[1:], jnp.zeros_like(windows.first[:1])])
    return windows._replace(truncated=windows.truncated | (cut & ~windows.terminated))

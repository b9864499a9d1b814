"""Loops that run many iterations in one compiled call, and so can also be stacked."""

import functools
from abc import abstractmethod
from typing import Any, Protocol

import jax
import numpy as np

from canter.runs.tensor_file import Tensors
from canter.training.checkpoint.tensors import to_tensors
from canter.training.episodes import EpisodeLog
from canter.training.learner import Learner, Program
from canter.training.loops.loop import Loop
from canter.training.state import LearnerState, as_words


class Progress(Protocol):
    """What one compiled call has done: a pytree."""

    @property
    def done(self) -> jax.Array: ...

    @property
    def is_sound(self) -> jax.Array: ...

    @property
    def envs_are_sound(self) -> bool: ...

    def report_to(self, learner: Learner, episodes: EpisodeLog) -> None:
        """Raises `NonFiniteError` unless it is sound."""


class DeviceLoop(Loop):
    """A training loop that runs many iterations in one compiled call.

    `playing` is the state of its envs, or None if it has none.
    """

    leaves_python_idle = True
    playing_shapes: Any = None

    def __init__(self, learner: Learner, episodes: EpisodeLog, seed: int) -> None:
        self.learner, self._episodes, self._seed = learner, episodes, seed
        self._playing: Any = None

    @abstractmethod
    def no_progress(self) -> Progress: ...

    @abstractmethod
    def turn(self, hyper: jax.Array, dataset: Any, before: jax.Array, carry: Any, guarded: bool) -> Any:
        """One iteration, on `carry` of `(state, playing, progress)`. The call began after `before` steps."""

    def start(self, seed: int, iterations: int, saved: Tensors) -> Any:
        """The first `playing`, from a checkpoint's tensors if it has any."""
        return None

    def validation(self, hyper: jax.Array, state: LearnerState, dataset: Any) -> dict[str, jax.Array]:
        """Metrics on held-out data."""
        return {}

    @functools.cached_property
    def program(self) -> Program:
        return self.learner.program(self._iterate, self.playing_shapes, as_words(0), np.int32(0))

    def run(self, n_iterations: int) -> None:
        learner, program = self.learner, self.program
        playing = self._playing or self.start(self._seed, learner.iterations, {})
        playing, progress = program(playing, as_words(learner.num_timesteps), np.int32(n_iterations))
        self._playing = playing if progress.envs_are_sound else None
        progress.report_to(learner, self._episodes)

    def tensors(self) -> Tensors:
        return to_tensors(self._playing, "envs")

    def _iterate(
        self, hyper: jax.Array, state: LearnerState, dataset: Any, playing: Any, before: jax.Array, count: jax.Array
    ) -> tuple[LearnerState, tuple[Any, Progress]]:
        """The count is an argument, so that where the calls break changes neither the program nor its result."""
        state, playing, progress = jax.lax.while_loop(
            lambda carry: (carry[2].done < count) & carry[2].is_sound,
            lambda carry: self.turn(hyper, dataset, before, carry, guarded=True),
            (state, playing, self.no_progress()),
        )
        return state, (playing, progress)

"""Collecting steps from Ray actors, through a bounded queue, and replacing those that die."""

import itertools
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from canter.envs.jax_env import seed_words
from canter.errors import EnvError, RlError
from canter.training.ray.actor import Briefing, Played, RayActor
from canter.training.ray.cluster import POLL_SECONDS, Cluster

DEATHS_IN_A_ROW = 3
_CLOSING_SECONDS = 2.0


class Weights(NamedTuple):
    """The leaves of a `Behaviour`, and the learner's counts when they were taken."""

    leaves: Any
    iteration: int
    step: int


class Part(NamedTuple):
    """One actor's rollout, and the iteration of the weights that played it."""

    actor: int
    iteration: int
    played: Played


class _Request(NamedTuple):
    number: int
    iteration: int
    result: Any


@dataclass
class _Seat:
    """A share of the envs, and the actor that holds it for now."""

    index: int
    envs: range
    actor: Any = None
    deaths_in_a_row: int = 0
    queue: deque[_Request] = field(default_factory=deque)


class RayCollector:
    """An actor for each of `shares`, which may play `queue_size` rollouts ahead.

    A batch is one rollout of each actor; or with `first_come`, that many rollouts of whichever actors have them ready.
    """

    def __init__(
        self,
        briefing: Briefing,
        shares: list[range],
        queue_size: int,
        first_come: int | None,
        address: str | None,
        seeds: tuple[int, ...],
    ) -> None:
        self._queue_size, self._first_come, self._seeds = queue_size, first_come, seeds
        self._cluster = Cluster(address, len(shares))
        self._ray, self._seats = self._cluster.ray, [_Seat(index, envs) for index, envs in enumerate(shares)]
        self.close = weakref.finalize(self, _dismiss, self._cluster, self._seats)
        self._numbers, self.restarts = itertools.count(), 0
        self._parts: list[Part] = []
        try:
            self._actor_class = self._cluster.remote(RayActor)
            self._briefing = self._cluster.parcel(briefing)
        except BaseException:
            self.close()
            raise

    def collect(self, weights: Weights, stop_requested: Callable[[], object]) -> list[Part] | None:
        """A batch, in the order of the actors, or None if asked to stop first. New rollouts are played by `weights`."""
        weights = weights._replace(leaves=self._ray.put(weights.leaves))
        for seat in self._open_seats():
            self._fill(seat, weights, 1 + self._queue_size)
        while len(self._parts) < (self._first_come or len(self._seats)):
            if stop_requested():
                return None
            seats = self._open_seats()
            for seat in seats:
                self._fill(seat, weights, 1)
            # The oldest first, so that no actor's rollouts grow stale while the learner is the slower side.
            heads = {seat.queue[0].result: seat for seat in sorted(seats, key=lambda seat: seat.queue[0].number)}
            for result in self._ray.wait(list(heads), timeout=POLL_SECONDS)[0]:
                self._receive(heads[result])
        parts, self._parts = self._parts, []
        return sorted(parts, key=lambda part: part.actor)

    def _open_seats(self) -> list[_Seat]:
        """Those that may still add to this batch."""
        done = set() if self._first_come else {part.actor for part in self._parts}
        return [seat for seat in self._seats if seat.index not in done]

    def _fill(self, seat: _Seat, weights: Weights, length: int) -> None:
        if seat.actor is None:
            seed = int(seed_words(*self._seeds, seat.index, self.restarts).view(np.uint64)[0])
            seat.actor = self._actor_class.remote(self._briefing, seat.envs, seed)
        while len(seat.queue) < length:
            result = seat.actor.play.remote(weights.leaves, weights.step)
            seat.queue.append(_Request(next(self._numbers), weights.iteration, result))

    def _receive(self, seat: _Seat) -> None:
        request, errors = seat.queue.popleft(), self._ray.exceptions
        try:
            played = self._ray.get(request.result)
        except (errors.RayActorError, errors.ObjectLostError, errors.OutOfMemoryError) as error:
            self._vacate(seat, error)
            return
        if isinstance(played, RlError):
            raise played
        seat.deaths_in_a_row = 0
        self._parts.append(Part(seat.index, request.iteration, played))

    def _vacate(self, seat: _Seat, error: Exception) -> None:
        self._ray.kill(seat.actor)
        seat.queue.clear()
        seat.actor, seat.deaths_in_a_row, self.restarts = None, seat.deaths_in_a_row + 1, self.restarts + 1
        who = f"The Ray actor of envs {seat.envs[0]} to {seat.envs[-1]}"
        if seat.deaths_in_a_row >= DEATHS_IN_A_ROW:
            raise EnvError(f"{who} died {seat.deaths_in_a_row} times with no rollout in between. {error}") from error
        warnings.warn(f"{who} died, and is being replaced. Its episodes start afresh.", stacklevel=1)


def _dismiss(cluster: Cluster, seats: list[_Seat]) -> None:
    ray, actors = cluster.ray, [seat.actor for seat in seats if seat.actor]
    try:
        if actors and ray.is_initialized():
            ray.wait([actor.close.remote() for actor in actors], num_returns=len(actors), timeout=_CLOSING_SECONDS)
            for actor in actors:
                ray.kill(actor)
    finally:
        seats.clear()
        cluster.close()

"""What runs in a Ray actor: a share of the envs, played with whatever weights it is sent."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from canter.envs.jax_env import seed_words
from canter.envs.vec_env import HostEnvs
from canter.errors import RlError
from canter.steps import Seen, Spec, Steps
from canter.training.acting import Behaviour, Memory
from canter.training.backend import fastest_for, find_device, jit_for, use_persistent_cache
from canter.training.episodes import EpisodeLog
from canter.training.loops.collector import HostCollector
from canter.training.loops.players import player_on
from canter.training.ray.cluster import Parcel


class Briefing(NamedTuple):
    """What all actors are told. Each leaf of `behaviour` is its place in the weights."""

    open_envs: Callable[[range], HostEnvs]
    spec: Spec
    behaviour: Behaviour
    n_steps: int


class Played(NamedTuple):
    """A rollout, the episodes that ended in it, and the time it took."""

    steps: Steps
    episodes: EpisodeLog
    seconds: float


class RayActor:
    def __init__(self, briefing: Parcel, envs: range, seed: int) -> None:
        self._arguments = briefing, envs, seed
        self._player: _Player | None = None

    def play(self, weights: list[np.ndarray], steps_before: int) -> Played | RlError:
        """An error is returned, since Ray would wrap a raised one in a traceback, or take it for the actor's death."""
        try:
            self._player = self._player or _Player(*self._arguments)
            return self._player.play(weights, steps_before)
        except RlError as error:
            return error

    def close(self) -> None:
        if self._player:
            self._player.collector.envs.close()


class _Player:
    def __init__(self, parcel: Parcel, envs: range, seed: int) -> None:
        self._briefing: Briefing = parcel.open()
        use_persistent_cache()
        open_envs, spec, *_ = self._briefing
        self._device, self._episodes = fastest_for(find_device("cpu"), 0), EpisodeLog()
        self.collector = HostCollector(open_envs(envs), spec, self._episodes, seed, envs.start)
        self._player = player_on(self._device, self._traced_act, self.collector)
        self._start = jit_for(
            self._device, lambda words, given: Memory.start(words, self._with(given).algorithm, spec, len(envs))
        )
        self._words = jax.device_put(seed_words(seed, 1), self._device)
        self._memory: Memory | None = None

    def play(self, weights: list[np.ndarray], steps_before: int) -> Played:
        started, held = time.perf_counter(), jax.device_put(weights, self._device)
        self._memory = self._memory or self._start(self._words, held)
        self.collector.begin(self._briefing.n_steps, steps_before, lambda: False)
        self._memory = self._player.play(held, self._memory)
        steps = self.collector.finish()
        assert steps
        return Played(steps, self._episodes.take(), time.perf_counter() - started)

    def _with(self, weights: list[jax.Array]) -> Behaviour:
        return jax.tree.map(weights.__getitem__, self._briefing.behaviour)

    def _traced_act(self, weights: list[jax.Array], memory: Memory, seen: Seen) -> Any:
        return self._with(weights).act(memory, seen)

"""Which store an algorithm's data needs, and whether its goals are relabelled."""

import dataclasses
import math
import warnings
from typing import NamedTuple

from canter.algorithms import Algorithm, Replay, Rollouts
from canter.envs.goals import Goals, goals_of, has_goals
from canter.envs.source import EnvSource
from canter.errors import EnvError, InvalidHyperparameter
from canter.steps import Steps
from canter.training.backend import bytes_in, check_memory
from canter.training.replay.dataset import DatasetStore
from canter.training.replay.device import DeviceStore
from canter.training.replay.host import HostStore
from canter.training.replay.store import RolloutStore, Store, steps_before_updates

LARGE_BYTES = 2**30
HINDSIGHT_GOALS = 4


class Placement(NamedTuple):
    """Where a replay buffer is kept.

    Replay of more than `device_bytes` goes to the host, where stacks of `frame_stack` frames share them.
    """

    device_bytes: float = math.inf
    frame_stack: int = 1

    @classmethod
    def of(cls, algorithm: Algorithm, source: EnvSource | None, loop: str) -> "Placement":
        storage = getattr(algorithm.data(), "storage", "device")
        if storage == "host" and loop == "compiled":
            raise InvalidHyperparameter(
                "replay_storage='host' needs the host loop, but loop is 'compiled'. Use 'auto'."
            )
        if source is None:  # There may never be an env to fill it, and on the host it takes no memory until then.
            return cls(math.inf if storage == "device" else 0)
        if storage == "device" or (storage == "auto" and (source.simulator or (source.jax_env and loop != "host"))):
            return cls()
        return cls(0 if storage == "host" or source.frame_stack > 1 else LARGE_BYTES, source.frame_stack)


def choose_store(algorithm: Algorithm, step: Steps, placement: Placement, device: object) -> Store:
    """The store for an algorithm's data.

    `step` has the shapes of one env's step. Sizes that cannot fit are refused.
    """
    data = algorithm.data()
    if isinstance(data, Rollouts):
        return RolloutStore()
    check_memory(f"A batch_size of {data.batch_size:,}", step, data.batch_size * data.window, device)
    if not isinstance(data, Replay):
        return DatasetStore()
    steps_before_updates(algorithm)  # It refuses a capacity that is too small.
    if bytes_in(step) * data.capacity > placement.device_bytes:
        return HostStore(algorithm, step, placement.frame_stack)
    check_memory(f"A buffer_size of {data.capacity:,}", step, data.capacity, device)
    return DeviceStore(algorithm)


def with_hindsight(algorithm: Algorithm, source: EnvSource | None) -> Algorithm:
    """With `hindsight_goals` settled for the env. Where they cannot serve, a number is refused, and "auto" is 0."""
    if getattr(algorithm, "hindsight_goals", None) == "auto" and source and has_goals(source.spec):
        try:
            relabelling = dataclasses.replace(algorithm, hindsight_goals=HINDSIGHT_GOALS)  # type: ignore[call-arg]
            needed_goals(source)
            return relabelling
        except (EnvError, InvalidHyperparameter) as error:
            warnings.warn(f"This run learns from its real goals alone. {error}", stacklevel=4)
    elif getattr(algorithm.data(), "hindsight_goals", 0):
        needed_goals(source)
    return algorithm


def needed_goals(source: EnvSource | None) -> Goals:
    if source is None:
        raise InvalidHyperparameter(
            "hindsight_goals needs an env's compute_reward. Give the dataset's env too, or set hindsight_goals=0."
        )
    try:
        return goals_of(source)
    except EnvError as error:
        raise EnvError(
            f"Hindsight replay cannot be used in {source.name}: {error}. To train without it, set hindsight_goals=0."
        ) from error

"""What a learner carries from one iteration to the next, and what it reports of each."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from canter.algorithms.base import Metrics
from canter.arrays import Array
from canter.errors import InvalidHyperparameter
from canter.training.acting import Memory
from canter.training.normalization import Scaling

MAX_METRICS = 32


class Learning(NamedTuple):
    """What updates change. `replay` is what the store keeps on the device, if anything.

    `endings` is what hindsight replay has seen of the rewards that end an episode.
    """

    agent: Any
    scaling: Scaling
    replay: Any
    key: jax.Array
    endings: Any = None


class LearnerState(NamedTuple):
    """Everything that changes from one iteration to the next.

    `iterations` is a 64-bit count as two uint32, high then low.
    """

    learning: Learning
    memory: Memory
    iterations: jax.Array

    def with_learning(self, **fields: Any) -> "LearnerState":
        return self._replace(learning=self.learning._replace(**fields))


class Report(NamedTuple):
    """The mean metrics of an iteration's updates, if it had any."""

    metrics: Array
    updated: Array

    @classmethod
    def empty(cls) -> "Report":
        return cls(jnp.zeros(MAX_METRICS, jnp.float32), jnp.asarray(False))


class MetricSlots:
    """Metrics travel as one vector of a fixed size, so that a loop can carry them before the update has been traced.

    A program cannot raise, so it makes a metric NaN instead. `faults` gives the error that this stands for, by metric.
    """

    def __init__(self) -> None:
        self._names: list[str] = []
        self.faults: dict[str, Callable[[], Exception]] = {}

    def pack(self, metrics: Metrics) -> jax.Array:
        if len(metrics) > MAX_METRICS or any(jnp.ndim(value) for value in metrics.values()):
            shapes = {name: jnp.shape(value) for name, value in metrics.items()}
            raise InvalidHyperparameter(f"update must return at most {MAX_METRICS} scalar metrics, got {shapes}.")
        self._names = list(metrics)
        values = [jnp.asarray(value, jnp.float32)[None] for value in metrics.values()]
        return jnp.concatenate([*values, jnp.zeros(MAX_METRICS - len(values), jnp.float32)])

    def unpack(self, metrics: Array) -> dict[str, float]:
        named = dict(zip(self._names, np.asarray(metrics).tolist(), strict=False))
        for name, fault in self.faults.items():
            if math.isnan(named.get(name, 0)):
                raise fault()
        return named


def chosen(flag: jax.Array, tree: Any, otherwise: Any) -> Any:
    """`where`, leaf by leaf. A leaf that both share is not read."""
    return jax.tree.map(lambda x, y: x if x is y else jnp.where(flag, x, y), tree, otherwise)


def as_words(count: int) -> np.ndarray:
    """A 64-bit count as two uint32, high then low."""
    return np.array(divmod(count, 2**32), np.uint32)


def count_on(words: jax.Array, more: Any) -> jax.Array:
    low = words[1] + jnp.asarray(more, jnp.uint32)
    return jnp.stack([words[0] + (low < words[1]).astype(jnp.uint32), low])


def as_real(words: jax.Array) -> jax.Array:
    high, low = words.astype(jnp.float32)
    return high * 2.0**32 + low

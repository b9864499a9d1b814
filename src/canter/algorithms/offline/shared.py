"""What algorithms that imitate a dataset's actions have in common."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Metrics
from canter.algorithms.data import Batch, Feedback
from canter.algorithms.neural import NeuralAlgorithm
from canter.algorithms.optimize import Trained, descend
from canter.arrays import where_leading
from canter.config.kinds import Count, NonNegative, Percent, Positive
from canter.steps import Tree


class ImitatorState(NamedTuple):
    network: Trained[Any]

    @property
    def policy(self) -> Any:
        return self.network.model


@dataclass(frozen=True, kw_only=True)
class Imitation(NeuralAlgorithm):
    """Supervised learning of one `loss`. `validation_percent` of the episodes, rounded down, are held out."""

    needs_dataset = starts_offline = True

    learning_rate: NonNegative = 1e-3
    batch_size: Count = 256
    max_grad_norm: Positive | None = None
    validation_percent: Percent = 10
    normalize_obs: bool = True

    @abstractmethod
    def loss(self, network: Any, batch: Batch, key: jax.Array) -> Metrics:
        """The entry "loss" is the one that is descended."""

    def update(self, state: Any, batch: Batch, key: jax.Array) -> tuple[Any, Feedback, Metrics]:
        def loss(network: Any) -> tuple[jax.Array, Metrics]:
            metrics = self.loss(network, batch, key)
            return metrics["loss"], metrics

        network, grad_norm, metrics = descend(state.network, loss, self.learning_rate, self.max_grad_norm)
        return state._replace(network=network), Feedback(), metrics | {"grad_norm": grad_norm}

    def validate(self, state: Any, batch: Batch, key: jax.Array) -> Metrics:
        return self.loss(state.network.model, batch, key)


def shift_in(history: Tree, newest: Tree, first: jax.Array) -> Tree:
    """`history` is `[env, time, ...]`, oldest first. Where an episode starts, all of it becomes `newest`."""

    def shifted(old: jax.Array, new: jax.Array) -> jax.Array:
        moved = jnp.concatenate([old[:, 1:], new[:, None]], axis=1)
        return where_leading(first, new[:, None], moved)

    return jax.tree.map(shifted, history, newest)


def time_first(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)


def still_wanted(wanted: jax.Array, first: jax.Array, reward: jax.Array, target: Any, best: jax.Array) -> jax.Array:
    """The return left to earn: `target` as an episode starts, or `best` if that is "auto", less each reward since."""
    return jnp.where(first, best if isinstance(target, str) else target, wanted - reward)

"""What algorithms that learn from replayed transitions have in common."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.data import Replay, Storage
from canter.algorithms.neural import NeuralAlgorithm
from canter.arrays import Scalar
from canter.config.kinds import Count, CountOrZero, Fraction, LargeCount, NonNegative, Percent, Sizes
from canter.config.schedule import Schedule
from canter.primitives.estimators import n_step_return, one_step_target
from canter.steps import Steps, Tree

_ANNEALED_BETA = Schedule(0.4, 1.0)


@dataclass(frozen=True, kw_only=True)
class OffPolicy(NeuralAlgorithm):
    """The config keys of replay. It holds no learning logic.

    Each env plays `train_freq` steps between rounds of `gradient_steps` updates. `n_steps` is the length of the return
    that a target sums before it bootstraps. Given a dataset, `dataset_percent` of each online batch comes from it.
    """

    buffer_size: LargeCount = 1_000_000
    replay_storage: Storage = "auto"
    learning_starts: CountOrZero = 100
    batch_size: Count = 256
    train_freq: Count = 1
    gradient_steps: Count = 1
    n_steps: Count = 1
    prioritized: bool = False
    priority_alpha: NonNegative = 0.6
    priority_beta: Fraction = _ANNEALED_BETA  # type: ignore[assignment]
    dataset_percent: Percent = 50
    hidden_sizes: Sizes = (256, 256)

    def data(self) -> Replay:
        return Replay(
            n_steps=self.train_freq,
            capacity=self.buffer_size,
            batch_size=self.batch_size,
            window=self.n_steps,
            gradient_steps=self.gradient_steps,
            learning_starts=self.learning_starts,
            random_warmup=not self.starts_offline,
            prioritized=self.prioritized,
            alpha=self.priority_alpha,
            beta=self.priority_beta,
            storage=self.replay_storage,
            dataset_percent=self.dataset_percent,
        )


class Transitions(NamedTuple):
    """`[batch, ...]`. `reward` sums up to n steps, and `discount` is gamma to the number summed."""

    obs: Tree
    action: jax.Array
    reward: jax.Array
    discount: jax.Array
    terminated: jax.Array
    next_obs: Tree

    def target(self, next_value: jax.Array) -> jax.Array:
        return one_step_target(self.reward, next_value, self.terminated, self.discount)


def n_step_transitions(windows: Steps, gamma: Scalar) -> Transitions:
    """Fold windows `[n, batch, ...]`, each up to its first episode end."""
    reward, discount, last = n_step_return(windows.reward, windows.ended, gamma)

    def at_last(x: jax.Array) -> jax.Array:
        return x[0] if len(x) == 1 else x[last, jnp.arange(len(last), dtype=last.dtype)]

    obs, action = jax.tree.map(lambda x: x[0], (windows.obs, windows.action))
    return Transitions(obs, action, reward, discount, *jax.tree.map(at_last, (windows.terminated, windows.next_obs)))

"""What algorithms that learn from replayed transitions have in common."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from canter.algorithms.base import Replay
from canter.algorithms.neural import NeuralAlgorithm
from canter.algorithms.optimize import Optimizer, Trained, descend
from canter.arrays import Scalar
from canter.networks import Architecture, Critic
from canter.primitives.estimators import n_step_return
from canter.primitives.losses import sac_temperature_loss
from canter.runs.config import Count, CountOrZero, Fraction, LargeCount, NonNegative, Sizes
from canter.runs.schedule import Schedule
from canter.steps import Spec, Steps, Tree

_ANNEALED_BETA = Schedule(0.4, 1.0)


@dataclass(frozen=True, kw_only=True)
class OffPolicy(NeuralAlgorithm):
    """The config keys of replay. It holds no learning logic.

    Each env plays `train_freq` steps between rounds of `gradient_steps` updates. `n_steps` is the length of the return
    that a target sums before it bootstraps.
    """

    buffer_size: LargeCount = 1_000_000
    learning_starts: CountOrZero = 100
    batch_size: Count = 256
    train_freq: Count = 1
    gradient_steps: Count = 1
    n_steps: Count = 1
    prioritized: bool = False
    priority_alpha: NonNegative = 0.6
    priority_beta: Fraction = _ANNEALED_BETA  # type: ignore[assignment]
    hidden_sizes: Sizes = (256, 256)

    def data(self) -> Replay:
        return Replay(
            n_steps=self.train_freq,
            capacity=self.buffer_size,
            batch_size=self.batch_size,
            window=self.n_steps,
            gradient_steps=self.gradient_steps,
            learning_starts=self.learning_starts,
            random_warmup=True,
            prioritized=self.prioritized,
            alpha=self.priority_alpha,
            beta=self.priority_beta,
        )


class Transitions(NamedTuple):
    """`[batch, ...]`. `reward` sums up to n steps, and `discount` is gamma to the number summed."""

    obs: Tree
    action: jax.Array
    reward: jax.Array
    discount: jax.Array
    terminated: jax.Array
    next_obs: Tree


def n_step_transitions(windows: Steps, gamma: Scalar) -> Transitions:
    """Fold windows `[n, batch, ...]`, each up to its first episode end."""
    reward, discount, last = n_step_return(windows.reward, windows.ended, gamma)

    def at_last(x: jax.Array) -> jax.Array:
        return x[0] if len(x) == 1 else x[last, jnp.arange(len(last), dtype=last.dtype)]

    obs, action = jax.tree.map(lambda x: x[0], (windows.obs, windows.action))
    return Transitions(obs, action, reward, discount, *jax.tree.map(at_last, (windows.terminated, windows.next_obs)))


class TwinCritic(NamedTuple):
    first: Critic
    second: Critic

    @classmethod
    def create(cls, key: jax.Array, spec: Spec, architecture: Architecture) -> "TwinCritic":
        return cls(*(Critic(key, spec, architecture, of_action=True) for key in jax.random.split(key)))

    def __call__(self, obs: Tree, action: jax.Array) -> jax.Array:
        """`[2, ...]`. On a CPU, two passes are faster than one under `vmap`."""
        return jnp.stack([self.first(obs, action), self.second(obs, action)])


def initial_temperature() -> Trained[jax.Array]:
    """The logarithm of an entropy coefficient that starts at 1."""
    return Optimizer().start(jnp.zeros((), jnp.float32))


def tune_temperature(
    log_alpha: Trained[jax.Array], log_probs: jax.Array, target_entropy: Scalar, learning_rate: Scalar
) -> Trained[jax.Array]:
    def loss(log_alpha: jax.Array) -> tuple[jax.Array, None]:
        return sac_temperature_loss(log_alpha, log_probs, target_entropy=target_entropy), None

    return descend(log_alpha, loss, learning_rate)[0]

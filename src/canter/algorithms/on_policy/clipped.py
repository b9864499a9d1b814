"""PPO's epochs of clipped updates, for policies with and without memory, and for teams."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from canter.algorithms.actor_critic import ActorCritic
from canter.algorithms.base import Metrics
from canter.algorithms.minibatches import minibatch_epochs
from canter.algorithms.on_policy.shared import OnPolicy, Samples
from canter.algorithms.optimize import Trained, descend
from canter.config.kinds import Count, NonNegative, Positive
from canter.primitives.losses import PpoLoss, ppo_loss
from canter.steps import Tree

ADAM_EPS = 1e-5
# The networks, and whether the KL limit has stopped this update.
_Carry = tuple[Trained[ActorCritic], jax.Array]


@dataclass(frozen=True, kw_only=True)
class Clipped(OnPolicy):
    """With `target_kl`, an update stops at the first minibatch whose KL estimate exceeds 1.5 times it."""

    batch_size: Count = 64
    n_epochs: Count = 10
    clip_range: NonNegative = 0.2
    clip_range_vf: NonNegative | None = None
    ent_coef: NonNegative = 0.0
    vf_coef: NonNegative = 0.5
    max_grad_norm: Positive | None = 0.5
    target_kl: Positive | None = None


def clipped_epochs(
    keys: Clipped,
    networks: Trained[ActorCritic],
    forward: Callable[[ActorCritic, Any], tuple[Any, jax.Array, Samples]],
    rows: Tree,
    rows_per_minibatch: int,
    key: jax.Array,
) -> tuple[Trained[ActorCritic], Metrics]:
    """`forward(model, some_rows)` gives the distribution and the values for the samples in them, and those samples."""

    def step(carry: _Carry, minibatch: Tree) -> tuple[_Carry, Metrics]:
        def loss(model: ActorCritic) -> tuple[jax.Array, PpoLoss]:
            distribution, values, samples = forward(model, minibatch)
            parts = ppo_loss(
                distribution.log_prob(samples.action),
                samples.log_prob,
                keys.scaled(samples.advantage, samples.mask),
                values,
                samples.target,
                distribution.entropy(),
                old_values=samples.value,
                clip_range=keys.clip_range,
                vf_coef=keys.vf_coef,
                ent_coef=keys.ent_coef,
                value_clip=keys.clip_range_vf,
                mask=samples.mask,
            )
            return parts.total, parts

        networks, stopped = carry
        stepped, grad_norm, parts = descend(networks, loss, keys.learning_rate, keys.max_grad_norm)
        if keys.target_kl is not None:
            stopped |= parts.approx_kl > 1.5 * keys.target_kl
            stepped = jax.tree.map(lambda old, new: jnp.where(stopped, old, new), networks, stepped)
        metrics = {name: value for name, value in vars(parts).items() if name != "total"}
        return (stepped, stopped), {**metrics, "grad_norm": grad_norm}

    start = (networks, jnp.asarray(False))
    (networks, _), metrics = minibatch_epochs(step, start, rows, key, keys.n_epochs, rows_per_minibatch)
    return networks, metrics | {"learning_rate": jnp.asarray(keys.learning_rate)}

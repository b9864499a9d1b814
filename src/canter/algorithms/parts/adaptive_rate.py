"""A learning rate that moves to hold the KL divergence of a policy's updates near a target."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from canter.algorithms.parts.optimize import Model, Trained
from canter.arrays import Scalar
from canter.errors import InvalidHyperparameter

_LEAST_RATE, _MOST_RATE = 1e-6, 1e-2


def with_adaptive_rate(networks: Trained[Model], learning_rate: Scalar, adaptive_kl: Scalar | None) -> Trained[Model]:
    """With an `adaptive_kl`, `networks` keep a rate of their own for `ppo_epochs`, which starts at `learning_rate`."""
    if adaptive_kl is None:
        return networks
    if not isinstance(networks.rule.choice, str) and not callable(networks.rule.choice):
        raise InvalidHyperparameter(
            "adaptive_kl moves the learning rate, but this optimizer has its own. Pass a function from a rate to one."
        )
    return replace(networks, rate=jnp.asarray(learning_rate, jnp.float32))


def adapted(networks: Trained[Model], kl: jax.Array, wanted: Scalar) -> Trained[Model]:
    """Rescales the learning rate so as to bring the mean divergence `kl`, which goes as its square, to `wanted`."""
    assert networks.rate is not None
    # While `init_from` shortens the policy's steps, a small divergence says nothing of the rate.
    most = 1.5 if networks.damping is None else jnp.where(networks.damping.scheduled < 1, 1, 1.5)
    change = jnp.clip(jnp.sqrt(wanted / jnp.maximum(kl, 1e-12)), 0.5, most)
    return replace(networks, rate=jnp.clip(networks.rate * change, _LEAST_RATE, _MOST_RATE))

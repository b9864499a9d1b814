"""Networks that give a distribution over actions, or a value."""

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.networks.composite import CompositePolicy
from canter.networks.encoders import Network
from canter.networks.layers import Architecture
from canter.primitives.distributions import CategoricalPolicy, GaussianPolicy
from canter.steps import Spec, Tree


class Actor(eqx.Module):
    """Observations to a distribution over any action space. A Gaussian's spread does not depend on the observation."""

    network: Network
    log_std: jax.Array | None

    def __init__(self, key: jax.Array, spec: Spec, architecture: Architecture, log_std_init: float = 0.0) -> None:
        self.network = Network(key, spec, sum(spec.action_choices) + spec.action_size, architecture, gain=0.01)
        self.log_std = jnp.full(spec.action_size, log_std_init, jnp.float32) if spec.action_size else None

    def __call__(self, obs: Tree) -> CategoricalPolicy | GaussianPolicy | CompositePolicy:
        spec, outputs = self.network.spec, self.network(obs)
        if spec.action_kind == "discrete":
            return CategoricalPolicy(outputs, mask=spec.action_mask(obs))
        if spec.action_kind == "continuous":
            return GaussianPolicy(outputs, self.log_std)
        logits, mean = jnp.split(outputs, [sum(spec.action_choices)], axis=-1)
        reals = GaussianPolicy(mean, self.log_std) if spec.action_size else None
        return CompositePolicy(logits, spec.action_choices, spec.action_mask(obs), reals)


class SquashedActor(eqx.Module):
    """Observations to a tanh Gaussian whose mean and spread both depend on the observation."""

    network: Network

    def __init__(self, key: jax.Array, spec: Spec, architecture: Architecture) -> None:
        self.network = Network(key, spec, 2 * spec.action_size, architecture)

    def __call__(self, obs: Tree) -> GaussianPolicy:
        return GaussianPolicy(*jnp.split(self.network(obs), 2, axis=-1), squash=True)


class Critic(eqx.Module):
    """The value, `[...]`, of an observation; or with `of_action`, of an observation and a continuous action."""

    network: Network

    def __init__(self, key: jax.Array, spec: Spec, architecture: Architecture, *, of_action: bool = False) -> None:
        self.network = Network(key, spec, 1, architecture, n_extra=spec.action_size if of_action else 0)

    def __call__(self, obs: Tree, *action: jax.Array) -> jax.Array:
        return self.network(obs, *action)[..., 0]


class QNetwork(eqx.Module):
    """Each discrete action's value, `[..., n_actions]`; with `dueling`, a state's value plus centred advantages."""

    network: Network
    dueling: bool = eqx.field(static=True)

    def __init__(self, key: jax.Array, spec: Spec, architecture: Architecture, *, dueling: bool = False) -> None:
        self.network, self.dueling = Network(key, spec, spec.action_choices[0] + dueling, architecture), dueling

    def __call__(self, obs: Tree) -> jax.Array:
        outputs = self.network(obs)
        if not self.dueling:
            return outputs
        advantages = outputs[..., 1:]
        return outputs[..., :1] + advantages - advantages.mean(axis=-1, keepdims=True)

    def legal(self, obs: Tree) -> jax.Array | None:
        return self.network.spec.action_mask(obs)

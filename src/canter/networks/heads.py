"""Networks that give an action, a distribution over actions, or a value."""

import math
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from canter.networks.composite import CompositePolicy
from canter.networks.encoders import Network
from canter.networks.layers import Architecture
from canter.primitives.distributions import CategoricalPolicy, GaussianPolicy
from canter.steps import Roles, Spec, Tree
from canter.stored import stored_as

Distribution: TypeAlias = CategoricalPolicy | GaussianPolicy | CompositePolicy


class ActionParameters(NamedTuple):
    """What decides a distribution over any action space: logits and then means, and a Gaussian's spread."""

    outputs: jax.Array
    log_std: jax.Array | None

    def distribution(self, spec: Spec, obs: Tree) -> Distribution:
        if spec.action_kind == "discrete":
            return CategoricalPolicy(self.outputs, mask=spec.action_mask(obs))
        if spec.action_kind == "continuous":
            return GaussianPolicy(self.outputs, self.log_std)
        logits, mean = jnp.split(self.outputs, [sum(spec.action_choices)], axis=-1)
        reals = GaussianPolicy(mean, self.log_std) if spec.action_size else None
        return CompositePolicy(logits, spec.action_choices, spec.action_mask(obs), reals)


def choose(distribution: Distribution, key: jax.Array, deterministic: bool) -> tuple[Tree, Any]:
    """A sampled action and its log-probability, or if `deterministic` the mode and `()`. The action is not clipped."""
    return (distribution.mode(), ()) if deterministic else distribution.sample_and_log_prob(key)


def action_features(spec: Spec, action: Tree) -> jax.Array:
    """`[..., spec.n_action_features]`: discrete actions as one-hot, and then the continuous ones."""
    if spec.action_kind == "continuous":
        return action
    choices, *reals = action if spec.action_kind == "composite" else [action[..., None]]
    hot = [jax.nn.one_hot(choices[..., i], n, dtype=jnp.float32) for i, n in enumerate(spec.action_choices)]
    return jnp.concatenate([*hot, *reals], axis=-1)


def initial_log_std(spec: Spec, value: float) -> jax.Array | None:
    return jnp.full(spec.action_size, value, jnp.float32) if spec.action_size else None


def _before_tanh(mean: jax.Array, tanh_mean: bool) -> jax.Array:
    """Without `tanh_mean`, the network gives the action itself, so tanh is undone. Its last 1% is only approached."""
    if tanh_mean:
        return mean
    inside = jnp.clip(mean, -0.99, 0.99)
    return 0.5 * jnp.log((1 + inside) / (1 - inside)) + (mean - inside)


@stored_as("network", "log_std")
class Actor(eqx.Module):
    """Observations to a distribution over any action space. A Gaussian's spread does not depend on the observation.

    In each kind of actor, `tanh_mean` says whether the network's output goes through tanh to give the mean action.
    A run with `init_from` sets it as its source had it, so that the same weights give the same actions.
    """

    network: Network
    log_std: jax.Array | None
    tanh_mean: bool = eqx.field(static=True, default=False)

    def __init__(self, key: jax.Array, spec: Spec, architecture: Architecture, log_std_init: float = 0.0) -> None:
        self.network = Network(key, spec, spec.n_action_features, architecture, gain=0.01)
        self.log_std = initial_log_std(spec, log_std_init)

    def parameters(self, obs: Tree) -> ActionParameters:
        """The logits and means, `[..., n]`, and the spread, before any mask."""
        outputs = self.network(obs)
        return ActionParameters(jnp.tanh(outputs) if self.tanh_mean else outputs, self.log_std)

    def __call__(self, obs: Tree) -> Distribution:
        return self.parameters(obs).distribution(self.network.spec, obs)

    def probabilities(self, obs: Tree) -> jax.Array:
        """Of each option of each choice, `[..., sum(spec.action_choices)]`."""
        distribution = self(obs)
        assert not isinstance(distribution, GaussianPolicy)
        return distribution.probs


@stored_as("network")
class SquashedActor(eqx.Module):
    """Observations to a tanh Gaussian whose mean and spread both depend on the observation."""

    network: Network
    tanh_mean: bool = eqx.field(static=True, default=True)

    def __init__(self, key: jax.Array, spec: Spec, architecture: Architecture) -> None:
        self.network = Network(key, spec, 2 * spec.action_size, architecture)

    def __call__(self, obs: Tree) -> GaussianPolicy:
        mean, log_std = jnp.split(self.network(obs), 2, axis=-1)
        return GaussianPolicy(_before_tanh(mean, self.tanh_mean), log_std, squash=True)


@stored_as("network")
class GaussianActor(eqx.Module):
    """Observations to a plain Gaussian whose mean lies in [-1, 1], and whose spread starts near 0.7."""

    network: Network
    tanh_mean: bool = eqx.field(static=True, default=True)

    def __init__(self, key: jax.Array, spec: Spec, architecture: Architecture) -> None:
        self.network = Network(key, spec, 2 * spec.action_size, architecture._replace(orthogonal=True), gain=0.01)

    def parameters(self, obs: Tree) -> tuple[jax.Array, jax.Array]:
        """The mean and the log standard deviation."""
        mean, spread = jnp.split(self.network(obs), 2, axis=-1)
        # Bounded softly, since no gradient would bring it back from beyond a hard bound.
        return jnp.tanh(_before_tanh(mean, self.tanh_mean)), math.log(1e-3) * jax.nn.sigmoid(-spread - 3)

    @staticmethod
    def output_for(log_std: np.ndarray) -> np.ndarray:
        """What the network must give for that spread, as far as it lies within the bounds."""
        share = np.clip(log_std / math.log(1e-3), 0.01, 0.99)
        return np.log(1 / share - 1) - 3

    def __call__(self, obs: Tree) -> GaussianPolicy:
        return GaussianPolicy(*self.parameters(obs))


@stored_as("network")
class DeterministicActor(eqx.Module):
    """Observations to one action in [-1, 1]."""

    network: Network
    tanh_mean: bool = eqx.field(static=True, default=True)

    def __init__(self, key: jax.Array, spec: Spec, architecture: Architecture) -> None:
        self.network = Network(key, spec, spec.action_size, architecture)

    def __call__(self, obs: Tree) -> jax.Array:
        return jnp.tanh(_before_tanh(self.network(obs), self.tanh_mean))


AnyActor: TypeAlias = Actor | SquashedActor | GaussianActor | DeterministicActor


@stored_as("network")
class Critic(eqx.Module):
    """The value, `[...]`, of an observation; or with `of_action`, of an observation and an action."""

    network: Network

    def __init__(self, key: jax.Array, spec: Spec, architecture: Architecture, *, of_action: bool = False) -> None:
        self.network = Network(key, spec, 1, architecture, n_extra=spec.n_action_features if of_action else 0)

    def __call__(self, obs: Tree, *action: Tree) -> jax.Array:
        return self.network(obs, *(action_features(self.network.spec, x) for x in action))[..., 0]


@stored_as("first", "second")
class TwinCritic(NamedTuple):
    """Two critics of an observation and an action, whose values are stacked as `[2, ...]`."""

    first: Critic
    second: Critic

    @classmethod
    def create(cls, key: jax.Array, spec: Spec, architecture: Architecture) -> "TwinCritic":
        return cls(*(Critic(key, spec, architecture, of_action=True) for key in jax.random.split(key)))

    def __call__(self, obs: Tree, action: jax.Array) -> jax.Array:
        # On a CPU, two passes are faster than one under `vmap`.
        return jnp.stack([self.first(obs, action), self.second(obs, action)])


@stored_as("actor", "critic")
class ActorCritic(NamedTuple):
    """An actor and a critic as one model, so that one optimizer can train both."""

    actor: Any
    critic: Any

    @classmethod
    def create(
        cls,
        key: jax.Array,
        spec: Spec | Roles,
        architecture: Architecture,
        log_std_init: float,
        critic_sizes: tuple[int, ...] | None = None,
    ) -> "ActorCritic":
        """An `Actor`, and a `Critic` of the observation, whose hidden layers are by default like the actor's."""
        actor_key, critic_key = jax.random.split(key)
        roles = spec if isinstance(spec, Roles) else Roles(spec, spec)
        actor = Actor(actor_key, roles.actor, architecture, log_std_init)
        return cls(actor, Critic(critic_key, roles.critic, architecture.with_sizes(critic_sizes)))


@stored_as("network")
class QNetwork(eqx.Module):
    """Each discrete action's value, `[..., n_actions]`; with `dueling`, a state's value plus centred advantages."""

    network: Network
    dueling: bool = eqx.field(static=True)

    def __init__(self, key: jax.Array, spec: Spec, architecture: Architecture, *, dueling: bool = False) -> None:
        self.network = Network(key, spec, spec.action_choices[0] + dueling, architecture)
        self.dueling = dueling

    def __call__(self, obs: Tree) -> jax.Array:
        outputs = self.network(obs)
        if not self.dueling:
            return outputs
        advantages = outputs[..., 1:]
        return outputs[..., :1] + advantages - advantages.mean(axis=-1, keepdims=True)

    def legal(self, obs: Tree) -> jax.Array | None:
        """An env may rule out every action once it is done. After a time limit, that must not erase the value."""
        mask = self.network.spec.action_mask(obs)
        return None if mask is None else mask | ~mask.any(axis=-1, keepdims=True)

    def best_value(self, obs: Tree) -> jax.Array:
        """That of the best legal action, `[...]`."""
        values, legal = self(obs), self.legal(obs)
        return (values if legal is None else jnp.where(legal, values, -jnp.inf)).max(axis=-1)

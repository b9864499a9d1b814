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
    """The parameters of a distribution over any action space: logits followed by means, and a Gaussian's log std."""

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
    """Picks an action from a distribution, as an algorithm's `act` does: a sample, or the mode.

    Args:
        distribution: A distribution, such as an actor returns.
        key: A JAX random key.
        deterministic: Whether to take the mode instead of a sample.

    Returns:
        `(action, log_prob)` for a sample, and `(action, ())` for the mode. The action is not clipped.
    """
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
    """A stochastic policy network for any action space, as PPO uses.

    Discrete actions get a categorical distribution that respects any action mask in the observation. Continuous actions
    get a Gaussian whose standard deviation is learned, and does not depend on the observation.

    Args:
        key: A JAX random key, for the initial weights.
        spec: The `Spec` of the env's spaces.
        architecture: The `Architecture` of the encoder and the hidden layers.
        log_std_init: The initial log standard deviation of continuous actions.

    Attributes:
        network: The `Network` that gives the logits and the means.
        log_std: The learned log standard deviation, `[action_size]`, or None if no action is continuous.
        tanh_mean: Whether the network's output passes through tanh to give the mean action. Every kind of actor has
            this field. A run with `init_from` copies it from its source, so that the same weights give the same
            actions.
    """

    network: Network
    log_std: jax.Array | None
    tanh_mean: bool = eqx.field(static=True, default=False)

    def __init__(self, key: jax.Array, spec: Spec, architecture: Architecture, log_std_init: float = 0.0) -> None:
        self.network = Network(key, spec, spec.n_action_features, architecture, gain=0.01)
        self.log_std = initial_log_std(spec, log_std_init)

    def parameters(self, obs: Tree) -> ActionParameters:
        """Computes the parameters of the action distribution, before any action mask is applied.

        Args:
            obs: Encoded observations, with any leading axes `[...]`.

        Returns:
            `(outputs, log_std)`, where `outputs` holds the logits and then the means, `[..., n_action_features]`.
        """
        outputs = self.network(obs)
        return ActionParameters(jnp.tanh(outputs) if self.tanh_mean else outputs, self.log_std)

    def __call__(self, obs: Tree) -> Distribution:
        """Computes the action distribution.

        Args:
            obs: Encoded observations, with any leading axes `[...]`.

        Returns:
            A `CategoricalPolicy` for a Discrete space, a `GaussianPolicy` for a Box, and otherwise a product of such
            distributions.
        """
        return self.parameters(obs).distribution(self.network.spec, obs)

    def probabilities(self, obs: Tree) -> jax.Array:
        """Computes the probability of each discrete action. The action space must not be a Box.

        Args:
            obs: Encoded observations, with any leading axes `[...]`.

        Returns:
            The probabilities, `[..., sum(spec.action_choices)]`.
        """
        distribution = self(obs)
        assert not isinstance(distribution, GaussianPolicy)
        return distribution.probs


@stored_as("network")
class SquashedActor(eqx.Module):
    """A policy network that gives a tanh-squashed Gaussian over continuous actions, as SAC uses.

    Both the mean and the standard deviation depend on the observation.

    Args:
        key: A JAX random key, for the initial weights.
        spec: The `Spec` of the env's spaces.
        architecture: The `Architecture` of the encoder and the hidden layers.
    """

    network: Network
    tanh_mean: bool = eqx.field(static=True, default=True)

    def __init__(self, key: jax.Array, spec: Spec, architecture: Architecture) -> None:
        self.network = Network(key, spec, 2 * spec.action_size, architecture)

    def __call__(self, obs: Tree) -> GaussianPolicy:
        """Computes the action distribution.

        Args:
            obs: Encoded observations, with any leading axes `[...]`.

        Returns:
            A `GaussianPolicy` with `squash=True`, over actions `[..., action_size]`.
        """
        mean, log_std = jnp.split(self.network(obs), 2, axis=-1)
        return GaussianPolicy(_before_tanh(mean, self.tanh_mean), log_std, squash=True)


@stored_as("network")
class GaussianActor(eqx.Module):
    """A policy network that gives an unsquashed Gaussian over continuous actions, with its mean in [-1, 1].

    For the two halves `m` and `s` of the network's output:

        mean = tanh(m)
        log_std = log(0.001) * sigmoid(-s - 3)

    The standard deviation therefore starts near 0.7, and stays between 0.001 and 1. Weights always start orthogonal.

    Args:
        key: A JAX random key, for the initial weights.
        spec: The `Spec` of the env's spaces.
        architecture: The `Architecture` of the encoder and the hidden layers.
    """

    network: Network
    tanh_mean: bool = eqx.field(static=True, default=True)

    def __init__(self, key: jax.Array, spec: Spec, architecture: Architecture) -> None:
        self.network = Network(key, spec, 2 * spec.action_size, architecture._replace(orthogonal=True), gain=0.01)

    def parameters(self, obs: Tree) -> tuple[jax.Array, jax.Array]:
        """Computes the parameters of the Gaussian.

        Args:
            obs: Encoded observations, with any leading axes `[...]`.

        Returns:
            `(mean, log_std)`, both `[..., action_size]`.
        """
        mean, spread = jnp.split(self.network(obs), 2, axis=-1)
        # Bounded softly, since no gradient would bring it back from beyond a hard bound.
        return jnp.tanh(_before_tanh(mean, self.tanh_mean)), math.log(1e-3) * jax.nn.sigmoid(-spread - 3)

    @staticmethod
    def output_for(log_std: np.ndarray) -> np.ndarray:
        """Computes the network output `s` that gives a wanted log standard deviation.

        Args:
            log_std: The wanted values, of any shape. Those at or beyond the actor's bounds are moved just inside.

        Returns:
            The outputs, with the same shape.
        """
        share = np.clip(log_std / math.log(1e-3), 0.01, 0.99)
        return np.log(1 / share - 1) - 3

    def __call__(self, obs: Tree) -> GaussianPolicy:
        """Computes the action distribution.

        Args:
            obs: Encoded observations, with any leading axes `[...]`.

        Returns:
            A `GaussianPolicy` over actions `[..., action_size]`. Its samples may lie outside [-1, 1].
        """
        return GaussianPolicy(*self.parameters(obs))


@stored_as("network")
class DeterministicActor(eqx.Module):
    """A policy network that gives one continuous action, `tanh(network(obs))`, as DDPG and TD3 use.

    Args:
        key: A JAX random key, for the initial weights.
        spec: The `Spec` of the env's spaces.
        architecture: The `Architecture` of the encoder and the hidden layers.
    """

    network: Network
    tanh_mean: bool = eqx.field(static=True, default=True)

    def __init__(self, key: jax.Array, spec: Spec, architecture: Architecture) -> None:
        self.network = Network(key, spec, spec.action_size, architecture)

    def __call__(self, obs: Tree) -> jax.Array:
        """Computes the action.

        Args:
            obs: Encoded observations, with any leading axes `[...]`.

        Returns:
            The actions, `[..., action_size]`, between -1 and 1.
        """
        return jnp.tanh(_before_tanh(self.network(obs), self.tanh_mean))


AnyActor: TypeAlias = Actor | SquashedActor | GaussianActor | DeterministicActor


@stored_as("network")
class Critic(eqx.Module):
    """A value network: the state value V(s), or the action value Q(s, a).

    Args:
        key: A JAX random key, for the initial weights.
        spec: The `Spec` of the env's spaces.
        architecture: The `Architecture` of the encoder and the hidden layers.
        of_action: Whether the network also takes an action, which makes it a Q-function.
    """

    network: Network

    def __init__(self, key: jax.Array, spec: Spec, architecture: Architecture, *, of_action: bool = False) -> None:
        self.network = Network(key, spec, 1, architecture, n_extra=spec.n_action_features if of_action else 0)

    def __call__(self, obs: Tree, *action: Tree) -> jax.Array:
        """Computes the value.

        Args:
            obs: Encoded observations, with any leading axes `[...]`.
            *action: With `of_action`, the encoded actions. They may have more leading axes than `obs`, to value several
                actions for each observation.

        Returns:
            The values, `[...]`.
        """
        return self.network(obs, *(action_features(self.network.spec, x) for x in action))[..., 0]


@stored_as("first", "second")
class TwinCritic(NamedTuple):
    """Two independent Q-networks, for the clipped double Q-learning of TD3 and SAC. `create` makes one.

    Attributes:
        first: One `Critic` of an observation and an action.
        second: The other.
    """

    first: Critic
    second: Critic

    @classmethod
    def create(cls, key: jax.Array, spec: Spec, architecture: Architecture) -> "TwinCritic":
        """Makes two critics with different initial weights.

        Args:
            key: A JAX random key, for the initial weights.
            spec: The `Spec` of the env's spaces.
            architecture: The `Architecture` of the encoder and the hidden layers.

        Returns:
            The `TwinCritic`.
        """
        return cls(*(Critic(key, spec, architecture, of_action=True) for key in jax.random.split(key)))

    def __call__(self, obs: Tree, action: jax.Array) -> jax.Array:
        """Computes both critics' Q-values.

        Args:
            obs: Encoded observations, with any leading axes `[...]`.
            action: Encoded actions, `[..., action_size]`.

        Returns:
            The Q-values, `[2, ...]`.
        """
        # On a CPU, two passes are faster than one under `vmap`.
        return jnp.stack([self.first(obs, action), self.second(obs, action)])


@stored_as("actor", "critic")
class ActorCritic(NamedTuple):
    """An actor and a critic as one model, so that one optimizer can train both. They share no weights.

    Attributes:
        actor: The policy network.
        critic: The value network.
    """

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
        """Makes an `Actor`, and a `Critic` of the observation.

        Args:
            key: A JAX random key, for the initial weights.
            spec: The `Spec` of the env's spaces. Or the result of `Algorithm.roles`, if the actor and the critic read
                different entries of the observation.
            architecture: The `Architecture` of the encoder and the hidden layers.
            log_std_init: The actor's initial log standard deviation, for continuous actions.
            critic_sizes: The widths of the critic's hidden layers. None uses the actor's.

        Returns:
            The `ActorCritic`.
        """
        actor_key, critic_key = jax.random.split(key)
        roles = spec if isinstance(spec, Roles) else Roles(spec, spec)
        actor = Actor(actor_key, roles.actor, architecture, log_std_init)
        return cls(actor, Critic(critic_key, roles.critic, architecture.with_sizes(critic_sizes)))


@stored_as("network")
class QNetwork(eqx.Module):
    """A network that gives the Q-value of every action in a Discrete space, as DQN uses.

    Args:
        key: A JAX random key, for the initial weights.
        spec: The `Spec` of the env's spaces.
        architecture: The `Architecture` of the encoder and the hidden layers.
        dueling: Whether to use a dueling head, `Q = V + A - mean(A)` (arXiv:1511.06581).
    """

    network: Network
    dueling: bool = eqx.field(static=True)

    def __init__(self, key: jax.Array, spec: Spec, architecture: Architecture, *, dueling: bool = False) -> None:
        self.network = Network(key, spec, spec.action_choices[0] + dueling, architecture)
        self.dueling = dueling

    def __call__(self, obs: Tree) -> jax.Array:
        """Computes the Q-value of every action, legal or not.

        Args:
            obs: Encoded observations, with any leading axes `[...]`.

        Returns:
            The Q-values, `[..., n_actions]`.
        """
        outputs = self.network(obs)
        if not self.dueling:
            return outputs
        advantages = outputs[..., 1:]
        return outputs[..., :1] + advantages - advantages.mean(axis=-1, keepdims=True)

    def legal(self, obs: Tree) -> jax.Array | None:
        """Reads the action mask from observations.

        A mask that allows nothing is read as allowing everything. Some envs give such a mask with an episode's final
        observation, whose value is still needed after a truncation.

        Args:
            obs: Encoded observations, with any leading axes `[...]`.

        Returns:
            True for each legal action, `[..., n_actions]`, or None if the env has no action mask.
        """
        mask = self.network.spec.action_mask(obs)
        return None if mask is None else mask | ~mask.any(axis=-1, keepdims=True)

    def best_value(self, obs: Tree) -> jax.Array:
        """Computes the largest Q-value among the legal actions.

        Args:
            obs: Encoded observations, with any leading axes `[...]`.

        Returns:
            The values, `[...]`.
        """
        values, legal = self(obs), self.legal(obs)
        return (values if legal is None else jnp.where(legal, values, -jnp.inf)).max(axis=-1)

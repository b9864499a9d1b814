"""Decision Transformer (arXiv:2106.01345)."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback, Recorded
from canter.algorithms.neural import NeuralAlgorithm
from canter.algorithms.parts.history import return_to_go, shift_in
from canter.algorithms.parts.minibatches import swap_leading_axes
from canter.algorithms.parts.optimize import Trained, descend
from canter.arrays import where_leading
from canter.config.kinds import Count, NonNegative, Percent, Positive, Sizes
from canter.errors import InvalidHyperparameter
from canter.networks.encoders import Network
from canter.networks.heads import ActionParameters, Distribution, action_features, choose, initial_log_std
from canter.networks.layers import MLP, Architecture
from canter.networks.transformer import CausalTransformer
from canter.primitives.reductions import masked_mean
from canter.steps import Seen, Spec, Tree
from canter.stored import stored_as


class Context(NamedTuple):
    """The latest steps, oldest first. `actions` are features, and the newest is not looked at."""

    returns: jax.Array
    obs: Tree
    actions: jax.Array
    timesteps: jax.Array
    valid: jax.Array


@stored_as("of_return", "of_obs", "of_action", "of_timestep", "transformer", "head", "log_std")
class DecisionNetwork(eqx.Module):
    """A context `[time, batch, ...]`, with returns in [-1, 1], to the distribution of each step's action."""

    of_return: MLP
    of_obs: Network
    of_action: MLP
    of_timestep: jax.Array
    transformer: CausalTransformer
    head: MLP
    log_std: jax.Array | None

    def __init__(self, key: jax.Array, spec: Spec, config: "DT") -> None:
        keys = jax.random.split(key, 6)
        width = config.embedding_size
        linear = Architecture((), config.architecture.activation)
        self.of_return = MLP(keys[0], 1, width, linear)
        self.of_action = MLP(keys[1], spec.n_action_features, width, linear)
        self.of_obs = Network(keys[2], spec, width, config.architecture)
        self.of_timestep = 0.02 * jax.random.normal(keys[3], (config.max_timesteps, width), jnp.float32)
        self.transformer = CausalTransformer(
            keys[4], width, config.n_layers, config.n_heads, config.architecture.activation
        )
        self.head = MLP(keys[5], width, spec.n_action_features, linear)
        self.log_std = initial_log_std(spec, 0.0)

    def __call__(self, context: Context) -> Distribution:
        returns, obs, actions, timesteps, _ = _blanked(context, context.valid)
        tokens = jnp.stack([self.of_return(returns[..., None]), self.of_obs(obs), self.of_action(actions)], axis=1)
        tokens += self.of_timestep[jnp.minimum(timesteps, len(self.of_timestep) - 1)][:, None]
        outputs = self.transformer(tokens.reshape(-1, *tokens.shape[2:]), context.valid.repeat(3, axis=0))
        return ActionParameters(self.head(outputs[1::3]), self.log_std).distribution(self.of_obs.spec, obs)


class DtPolicy(NamedTuple):
    network: DecisionNetwork
    return_range: jax.Array
    best_return: jax.Array


class DtState(NamedTuple):
    network: Trained[DecisionNetwork]
    return_range: jax.Array
    best_return: jax.Array

    @property
    def policy(self) -> DtPolicy:
        return DtPolicy(self.network.model, self.return_range, self.best_return)


@dataclass(frozen=True, kw_only=True)
class DT(NeuralAlgorithm):
    """A transformer that predicts each action from the last `context_length` steps and their returns-to-go.

    It plays for `target_return`, by default the dataset's best, less each reward that it is told of. `hidden_sizes` are
    of the layers that embed an observation. Steps past `max_timesteps` share one embedding.
    """

    needs_dataset = starts_offline = True

    target_return: float | Literal["auto"] = "auto"
    context_length: Count = 20
    embedding_size: Count = 128
    n_layers: Count = 3
    n_heads: Count = 1
    max_timesteps: Count = 1000
    hidden_sizes: Sizes = ()
    actor_obs: Entries | None = None
    learning_rate: NonNegative = 3e-4
    batch_size: Count = 64
    max_grad_norm: Positive | None = 0.25
    normalize_obs: bool = True
    validation_percent: Percent = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.embedding_size % self.n_heads:
            raise InvalidHyperparameter(f"n_heads, {self.n_heads}, must divide embedding_size, {self.embedding_size}.")

    def data(self) -> Recorded:
        return Recorded(
            batch_size=self.batch_size,
            window=self.context_length,
            history=self.context_length - 1,
            validation_percent=self.validation_percent,
        )

    def init(self, key: jax.Array, spec: Spec) -> DtState:
        network = DecisionNetwork(key, self.roles(spec).actor, self)
        return DtState(self.trained(network), jnp.zeros(2, jnp.float32), jnp.float32(0))

    def initial_carry(self, spec: Spec, n_envs: int) -> Context:
        zeros = jnp.zeros((n_envs, self.context_length), jnp.float32)
        actions = jnp.zeros((*zeros.shape, spec.n_action_features), jnp.float32)
        obs = self.roles(spec).actor.blank_observation(*zeros.shape)
        return Context(zeros, obs, actions, zeros.astype(jnp.int32), zeros > 0)

    def act(self, policy: DtPolicy, carry: Context, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        wanted = return_to_go(carry.returns[:, -1], seen.first, seen.reward, self.target_return, policy.best_return)
        timestep = jnp.where(seen.first, 0, carry.timesteps[:, -1] + 1)
        newest = Context(wanted, seen.obs, jnp.zeros_like(carry.actions[:, -1]), timestep, seen.first)
        carry = shift_in(carry, newest, seen.first)
        carry = carry._replace(valid=jnp.arange(self.context_length)[None, ::-1] <= timestep[:, None])
        context = swap_leading_axes(carry._replace(returns=_scaled(carry.returns, policy.return_range)))
        action = jax.tree.map(lambda x: x[-1], choose(policy.network(context), key, deterministic)[0])
        spec = policy.network.of_obs.spec
        taken = action_features(spec, action)
        taken = jnp.clip(taken, -1, 1) if spec.has_bounded_actions else taken
        return action, carry._replace(actions=carry.actions.at[:, -1].set(taken)), ()

    def loss(self, network: DecisionNetwork, batch: Batch) -> tuple[jax.Array, Metrics]:
        known = batch.hindsight
        assert known
        action = _blanked(batch.steps.action, known.valid)
        returns = _scaled(known.returns, known.return_range)
        features = action_features(network.of_obs.spec, action)
        distribution = network(Context(returns, batch.steps.obs, features, known.timesteps, known.valid))
        loss = -masked_mean(distribution.log_prob(action), known.valid)
        return loss, {"loss": loss}

    def update(self, state: DtState, batch: Batch, key: jax.Array) -> tuple[DtState, Feedback, Metrics]:
        assert batch.hindsight
        network, grad_norm, metrics = descend(
            state.network, lambda model: self.loss(model, batch), self.learning_rate, self.max_grad_norm
        )
        state = DtState(network, batch.hindsight.return_range, batch.hindsight.best_return)
        return state, Feedback(), metrics | {"grad_norm": grad_norm}

    def validate(self, state: DtState, batch: Batch, key: jax.Array) -> Metrics:
        return self.loss(state.network.model, batch)[1]


def _blanked(window: Tree, valid: jax.Array) -> Tree:
    """Padding becomes the newest step. It is never attended to, but a NaN in it would still reach the gradient."""
    return jax.tree.map(lambda x: where_leading(valid, x, x[-1:]), window)


def _scaled(returns: jax.Array, limits: jax.Array) -> jax.Array:
    """A return outside the dataset's range is read as the nearest inside it, which the network has at least seen."""
    low, high = limits
    return jnp.clip((2 * returns - low - high) / jnp.maximum(high - low, 1e-30), -1, 1)

"""Decision Transformer (arXiv:2106.01345)."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from msgspec import Meta

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback, Recorded
from canter.algorithms.neural import NeuralAlgorithm
from canter.algorithms.parts.history import return_to_go, shift_in
from canter.algorithms.parts.minibatches import swap_leading_axes
from canter.algorithms.parts.optimize import Trained, descend
from canter.algorithms.parts.shortfall import Quantile, StateTarget, shortfalls
from canter.arrays import Scalar, where_leading
from canter.config.kinds import Count, CountOrZero, NonNegative, Percent, Positive, Sizes
from canter.config.schedule import falling
from canter.errors import InvalidHyperparameter
from canter.networks.encoders import Network
from canter.networks.heads import ActionParameters, Critic, Distribution, action_features, choose, initial_log_std
from canter.networks.layers import MLP, Architecture
from canter.networks.transformer import CausalTransformer, Dropout
from canter.primitives.moments import no_moments
from canter.primitives.reductions import masked_mean
from canter.steps import Seen, Spec, Tree
from canter.stored import stored_as

Rate = Annotated[float, Meta(ge=0, lt=1, description="a number of at least 0 and under 1")]
_TARGET_SIZES = (64, 64)


class Context(NamedTuple):
    """The latest steps, oldest first. `actions` are features, and the newest is not looked at."""

    returns: jax.Array
    obs: Tree
    actions: jax.Array
    timesteps: jax.Array
    valid: jax.Array


@stored_as("of_return", "of_obs", "of_action", "of_timestep", "transformer", "head", "log_std", "of_shortfall")
class DecisionNetwork(eqx.Module):
    """A context `[time, batch, ...]`, with returns in [-1, 1], to the distribution of each step's action.

    In the columns that are `by_shortfall`, `[batch]`, the returns are shortfalls from each state's target.
    """

    of_return: MLP
    of_obs: Network
    of_action: MLP
    of_timestep: jax.Array
    transformer: CausalTransformer
    head: MLP
    log_std: jax.Array | None
    of_shortfall: MLP | None

    def __init__(self, key: jax.Array, spec: Spec, config: "DT") -> None:
        keys = jax.random.split(key, 7)
        width = config.embedding_size
        linear = Architecture((), config.architecture.activation)
        self.of_return = MLP(keys[0], 1, width, linear)
        self.of_action = MLP(keys[1], spec.n_action_features, width, linear)
        self.of_obs = Network(keys[2], spec, width, config.architecture)
        self.of_timestep = 0.02 * jax.random.normal(keys[3], (config.max_timesteps, width), jnp.float32)
        self.transformer = CausalTransformer(
            keys[4], width, config.n_layers, config.n_heads, config.architecture.activation, config.embedding_norm
        )
        self.head = MLP(keys[5], width, spec.n_action_features, linear)
        self.log_std = initial_log_std(spec, 0.0)
        self.of_shortfall = MLP(keys[6], 1, width, linear) if config.learn_target else None

    def __call__(self, context: Context, by_shortfall: jax.Array, dropout: Dropout) -> Distribution:
        returns, obs, actions, timesteps, _ = _blanked(context, context.valid)
        asked = self.of_return(returns[..., None])
        if self.of_shortfall:
            asked = jnp.where(by_shortfall[None, :, None], self.of_shortfall(returns[..., None]), asked)
        tokens = jnp.stack([asked, self.of_obs(obs), self.of_action(actions)], axis=1)
        tokens += self.of_timestep[jnp.minimum(timesteps, len(self.of_timestep) - 1)][:, None]
        outputs = self.transformer(tokens.reshape(-1, *tokens.shape[2:]), context.valid.repeat(3, axis=0), dropout)
        return ActionParameters(self.head(outputs[1::3]), self.log_std).distribution(self.of_obs.spec, obs)


class DtPolicy(NamedTuple):
    network: DecisionNetwork
    return_range: jax.Array
    best_return: jax.Array


class DtState(NamedTuple):
    network: Trained[DecisionNetwork]
    return_range: jax.Array
    best_return: jax.Array
    target: StateTarget | None
    n_updates: jax.Array | None

    @property
    def policy(self) -> DtPolicy:
        return DtPolicy(self.network.model, self.return_range, self.best_return)


@dataclass(frozen=True, kw_only=True)
class DT(NeuralAlgorithm):
    """Decision Transformer: offline RL as return-conditioned sequence modeling (arXiv:2106.01345).

    A causal transformer predicts each action from the returns-to-go R, observations and actions of the recent steps:

        loss = -mean(weight * log pi(a[t] | R[..t], s[..t], a[..t-1]))

    The policy is then asked for a high return. By default each state has its own target, a learned quantile of the
    returns from that state. R is then the shortfall from the target, and `weight` favors steps with a small shortfall.
    For a plain return-to-go, as in the paper, `weight` is 1.

    Args:
        context_length: The number of recent steps that the transformer sees. Each step is three tokens.
        embedding_size: The width of the tokens and of the transformer.
        n_layers: The number of transformer blocks.
        n_heads: The number of attention heads. It must divide `embedding_size`.
        max_timesteps: The number of timestep embeddings. Later steps share the last one.
        embedding_norm: Whether the tokens pass through a layer normalization before the first block.
        dropout: The dropout rate of the tokens, the attention weights and each layer's output.
        hidden_sizes: The widths of the layers that embed an observation.
        warmup_steps: The number of updates over which the learning rate rises linearly from 0.
        weight_decay: Decoupled weight decay, as in AdamW. It applies to matrices only.
        batch_size: The number of windows of `context_length` steps that each update samples from the dataset.

    Metrics:
        loss: The weighted negative log-likelihood of the dataset's actions.
        validation_action_error: The mean squared error of the most likely action on the held-out episodes. With a
            target for each state, it is weighted toward the steps with the highest returns.
    """

    needs_dataset = starts_offline = True
    usual_steps = 10_000

    target_return: float | Literal["auto"] = "auto"
    learn_target: bool = True
    target_quantile: Quantile = 0.99
    context_length: Count = 10
    embedding_size: Count = 64
    n_layers: Count = 2
    n_heads: Count = 1
    max_timesteps: Count = 1000
    embedding_norm: bool = True
    dropout: Rate = 0.1
    hidden_sizes: Sizes = (64,)
    actor_obs: Entries | None = None
    learning_rate: NonNegative = falling(3e-3)
    warmup_steps: CountOrZero = 100
    weight_decay: NonNegative = 0.1
    batch_size: Count = 64
    max_grad_norm: Positive | None = 0.25
    normalize_obs: bool = True
    validation_percent: Percent = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.embedding_size % self.n_heads:
            raise InvalidHyperparameter(f"n_heads, {self.n_heads}, must divide embedding_size, {self.embedding_size}.")

    @property
    def follows_state(self) -> bool:
        """Whether the target return is the learned one for each state, rather than one for the episode."""
        return self.learn_target and isinstance(self.target_return, str)

    def data(self) -> Recorded:
        return Recorded(
            batch_size=self.batch_size,
            window=self.context_length,
            history=self.context_length - 1,
            validation_percent=self.validation_percent,
        )

    def init(self, key: jax.Array, spec: Spec) -> DtState:
        (key, target_key), spec = jax.random.split(key), self.roles(spec).actor
        network, target = self.trained(DecisionNetwork(key, spec, self)), None
        if self.learn_target:
            critic = Critic(target_key, spec, self.architecture.with_sizes(_TARGET_SIZES))
            target = StateTarget(self.trained(critic), no_moments(jnp, (), jnp.float32))
        n_updates = jnp.float32(0) if self.warmup_steps else None
        return DtState(network, jnp.zeros(2, jnp.float32), jnp.float32(0), target, n_updates)

    def initial_carry(self, spec: Spec, n_envs: int) -> Context:
        zeros = jnp.zeros((n_envs, self.context_length), jnp.float32)
        actions = jnp.zeros((*zeros.shape, spec.n_action_features), jnp.float32)
        obs = self.roles(spec).actor.blank_observation(*zeros.shape)
        return Context(zeros, obs, actions, zeros.astype(jnp.int32), zeros > 0)

    def act(self, policy: DtPolicy, carry: Context, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        wanted = jnp.zeros(len(seen.first), jnp.float32)
        if not self.follows_state:
            wanted = return_to_go(carry.returns[:, -1], seen.first, seen.reward, self.target_return, policy.best_return)
        timestep = jnp.where(seen.first, 0, carry.timesteps[:, -1] + 1)
        newest = Context(wanted, seen.obs, jnp.zeros_like(carry.actions[:, -1]), timestep, seen.first)
        carry = shift_in(carry, newest, seen.first)
        carry = carry._replace(valid=jnp.arange(self.context_length)[None, ::-1] <= timestep[:, None])
        asked = carry.returns if self.follows_state else _scaled(carry.returns, policy.return_range)
        context = swap_leading_axes(carry._replace(returns=asked))
        distribution = policy.network(context, jnp.full(len(wanted), self.follows_state), Dropout())
        action = jax.tree.map(lambda x: x[-1], choose(distribution, key, deterministic)[0])
        spec = policy.network.of_obs.spec
        taken = action_features(spec, action)
        taken = jnp.clip(taken, -1, 1) if spec.has_bounded_actions else taken
        return action, carry._replace(actions=carry.actions.at[:, -1].set(taken)), ()

    def predicted(
        self, network: DecisionNetwork, batch: Batch, shortfall: jax.Array, by_shortfall: jax.Array, dropout: Dropout
    ) -> tuple[Distribution, Tree]:
        """The distribution of each action of the batch, and those actions."""
        known = batch.hindsight
        assert known
        action = _blanked(batch.steps.action, known.valid)
        asked = jnp.where(by_shortfall[None], shortfall, _scaled(known.returns, known.return_range))
        features = action_features(network.of_obs.spec, action)
        context = Context(asked, batch.steps.obs, features, known.timesteps, known.valid)
        return network(context, by_shortfall, dropout), action

    def update(self, state: DtState, batch: Batch, key: jax.Array) -> tuple[DtState, Feedback, Metrics]:
        known, target, n_updates = batch.hindsight, state.target, state.n_updates
        assert known
        rate: Scalar = self.learning_rate
        if n_updates is not None:
            n_updates += 1
            rate *= jnp.minimum(n_updates / self.warmup_steps, 1)
        gaps, n_columns, n_relative = jnp.zeros_like(known.values), known.values.shape[1], 0
        if target:
            # Not given the timestep: good play leaves a bad state early, so later the best from it is poor play's.
            target, gaps = target.updated(batch.steps.obs, known.values, self.target_quantile, rate)
            # Both kinds of target are learned, so that a stored run can be given either. Its own gets the most.
            n_relative = n_columns - n_columns // 4 if self.follows_state else n_columns // 4
        (shortfall, weights), by_shortfall = shortfalls(gaps), jnp.arange(n_columns) < n_relative
        weights = jnp.where(by_shortfall[None], weights, 1)

        def loss(network: DecisionNetwork) -> tuple[jax.Array, Metrics]:
            distribution, action = self.predicted(network, batch, shortfall, by_shortfall, Dropout(key, self.dropout))
            value = -masked_mean(weights * distribution.log_prob(action), known.valid)
            return value, {"loss": value}

        network, grad_norm, metrics = descend(state.network, loss, rate, self.max_grad_norm)
        # As AdamW does it, and to matrices alone.
        decayed = jax.tree.map(lambda x: x - rate * self.weight_decay * x if x.ndim > 1 else x, network.model)
        state = DtState(replace(network, model=decayed), known.return_range, known.best_return, target, n_updates)
        return state, Feedback(), metrics | {"grad_norm": grad_norm}

    def validate(self, state: DtState, batch: Batch, key: jax.Array) -> Metrics:
        """Score held-out windows. With a target for each state, the error favors the best steps, which it imitates."""
        known, network = batch.hindsight, state.network.model
        assert known
        shortfall, weights = jnp.zeros_like(known.values), jnp.ones_like(known.values)
        if state.target and self.follows_state:
            shortfall, _ = shortfalls(state.target.gaps(batch.steps.obs, known.values))
            # Weights that moved with the learned target would make one update's error unlike another's.
            _, weights = shortfalls(jnp.quantile(known.values, 0.9) - known.values)
        by_shortfall = jnp.full(known.values.shape[1], self.follows_state)
        distribution, action = self.predicted(network, batch, shortfall, by_shortfall, Dropout())
        chosen, shown = (action_features(network.of_obs.spec, x) for x in (distribution.mode(), action))
        error = masked_mean(weights * jnp.square(chosen - shown).mean(axis=-1), known.valid)
        return {"loss": -masked_mean(distribution.log_prob(action), known.valid), "action_error": error}


def _blanked(window: Tree, valid: jax.Array) -> Tree:
    """Padding becomes the newest step. It is never attended to, but a NaN in it would still reach the gradient."""
    return jax.tree.map(lambda x: where_leading(valid, x, x[-1:]), window)


def _scaled(returns: jax.Array, limits: jax.Array) -> jax.Array:
    """A return outside the dataset's range is read as the nearest inside it, which the network has at least seen."""
    low, high = limits
    return jnp.clip((2 * returns - low - high) / jnp.maximum(high - low, 1e-30), -1, 1)

"""Multi-agent PPO (arXiv:2103.01955)."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Metrics
from canter.algorithms.data import Batch, Feedback, Rollouts
from canter.algorithms.multi_agent.discounts import gae_lambda_for, gamma_for
from canter.algorithms.multi_agent.sided import Sided
from canter.algorithms.neural import Auto, NeuralAlgorithm
from canter.algorithms.parts.adaptive_rate import with_adaptive_rate
from canter.algorithms.parts.advantages import Samples, ppo_epochs, scaled_advantages
from canter.algorithms.parts.minibatches import merge_leading_axes, swap_leading_axes
from canter.algorithms.parts.optimize import Trained
from canter.algorithms.parts.sequences import cut_sequences
from canter.config.kinds import Count, CountOrZero, Fraction, NonNegative, Positive, Sizes
from canter.config.schedule import falling
from canter.errors import InvalidHyperparameter
from canter.networks import ActorCritic, choose
from canter.networks.agents import ActionLayout, AgentEncoder, StateEncoder, TeamPolicy, normalize_features, remember
from canter.networks.layers import MLP, Activation
from canter.networks.recurrent import LSTM, Memory
from canter.primitives.losses import PpoLoss, ppo_loss
from canter.primitives.moments import Moments, masked_moments, merge_moments, no_moments
from canter.primitives.reductions import masked_mean
from canter.steps import Seen, Spec, Steps, Tree
from canter.stored import stored_as
from canter.team import ACTIVE, ALIVE, REWARDS

# With the usual bonus, agents settle on their roles too soon. Only discrete actions get more, since a
# Gaussian's entropy has no bound.
_USUAL_ENT_COEF, _DISCRETE_ENT_COEF = 0.01, 0.05


@stored_as("encoder", "mlp", "log_std", "lstm")
class TeamActor(eqx.Module):
    """One network for all agents. With an `lstm`, its `mlp` sees each agent's memory beside the features."""

    encoder: AgentEncoder
    mlp: MLP
    log_std: jax.Array
    lstm: LSTM | None
    feature_norm: bool = eqx.field(static=True)

    def features(self, obs: Tree) -> jax.Array:
        return normalize_features(self.encoder(obs)) if self.feature_norm else self.encoder(obs)

    def recall(self, memory: Memory, obs: Tree, fresh: jax.Array) -> Memory:
        """The memory after each step. `fresh`, `[time, batch, agent]`, marks those before which it is cleared."""
        assert self.lstm
        return remember(self.lstm, memory, self.features(obs), fresh)

    def __call__(self, obs: Tree, memory: Memory | None = None) -> TeamPolicy:
        inputs = self.features(obs) if memory is None else jnp.concatenate([self.features(obs), memory.hidden], axis=-1)
        return TeamPolicy(ActionLayout(self.encoder.team), self.mlp(inputs), self.log_std, obs)


@stored_as("encoder", "mlp")
class CentralCritic(eqx.Module):
    """Each agent's standardized value, `[..., agent]`."""

    encoder: StateEncoder
    mlp: MLP
    feature_norm: bool = eqx.field(static=True)

    def __call__(self, obs: Tree) -> jax.Array:
        return self.mlp(normalize_features(self.encoder(obs)) if self.feature_norm else self.encoder(obs))


class Acted(NamedTuple):
    """What a recurrent actor keeps of a step, `[..., agent, ...]`."""

    log_prob: jax.Array
    memory_before: Memory


class Sequences(NamedTuple):
    """`samples` and `fresh` are `[sequence, time, ...]`, and `memory` is the actor's at each start."""

    samples: Samples
    fresh: jax.Array
    memory: Memory


class MappoState(NamedTuple):
    """`returns` are the moments of all the critic's targets so far."""

    networks: Trained[ActorCritic]
    returns: Moments

    @property
    def policy(self) -> TeamActor:
        return self.networks.model.actor


@dataclass(frozen=True, kw_only=True)
class MAPPO(NeuralAlgorithm, Sided):
    """Multi-agent PPO (MAPPO), with decentralized actors and a centralized critic (arXiv:2103.01955).

    All of a team's agents share one actor, and each acts on its own observation. The critic reads the global state and
    gives a value for each agent. The loss is PPO's, over the agents that are present.

    Args:
        gamma: The discount factor. `"auto"` is between 0.95 and 0.99, by the env's step limit.
        gae_lambda: The lambda of generalized advantage estimation (GAE). `"auto"` is between 0.8 and 0.95, by the env's
            step limit.
        normalize_reward: Must stay false, because the critic's targets are always standardized by their running mean
            and variance.
        hidden_sizes: The widths of each network's hidden layers, after the encoder.
        activation: The activation function of the hidden layers.
        feature_norm: Whether each network's input has layer normalization. A constant 0 and 1 are normalized with the
            input, so that its mean and its size are not lost.
        lstm_hidden_size: The number of units in the actor's LSTM, or 0 for none. Each agent has its own LSTM state.
        sequence_length: How many steps back a recurrent actor's gradients reach, up to `n_steps`.
        normalize_advantage: Whether to standardize advantages to a mean of 0 and a standard deviation of 1, within
            each minibatch.
        batch_size: The number of env steps in a minibatch. Each holds the samples of all the team's agents.
        clip_range_vf: How far a value may move from its old estimate before it is clipped, in standard deviations of
            the returns. The loss takes the larger of the clipped and the unclipped error. `null` does not clip.
        ent_coef: The weight of the entropy bonus in the loss. `"auto"` is 0.05 if every agent's actions are Discrete,
            and otherwise 0.01.
        huber_delta: The critic's error, in standard deviations of the returns, beyond which its loss is linear. `null`
            is the squared error.
        shared_reward: If false, each agent maximizes its own rewards until it leaves, and ignores any that it gets
            while away. If true, all maximize the team's reward until the episode ends, so that an agent that leaves is
            credited with what follows.

    Metrics:
        value_loss: The critic's loss, in standard deviations of the returns. It is the squared error up to
            `huber_delta`, and linear beyond.
    """

    multi_agent = True
    usual_steps = 1_000_000
    reward_fields = ("returns",)

    gamma: Fraction | Auto = "auto"  # type: ignore[assignment]
    normalize_obs: bool = True
    learning_rate: NonNegative = falling(1.5e-3)
    hidden_sizes: Sizes = (64, 64)
    critic_hidden_sizes: Sizes | None = None
    activation: Activation = "relu"
    feature_norm: bool = True
    lstm_hidden_size: CountOrZero = 0
    sequence_length: Count = 16
    n_envs: Count = 16
    n_steps: Count = 128
    gae_lambda: Fraction | Auto = "auto"
    normalize_advantage: bool = True
    log_std_init: float = 0.0
    batch_size: Count = 256
    n_epochs: Count = 3
    clip_range: NonNegative = 0.2
    clip_range_vf: NonNegative | None = None
    ent_coef: NonNegative | Auto = "auto"
    vf_coef: NonNegative = 0.5
    huber_delta: Positive | None = 10.0
    max_grad_norm: Positive | None = 0.5
    target_kl: Positive | None = None
    adaptive_kl: Positive | None = None
    shared_reward: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.normalize_reward:
            raise InvalidHyperparameter("mappo always normalizes its values, and so takes no normalize_reward.")

    def sized_for(self, spec: Spec) -> Self:
        bonus = _DISCRETE_ENT_COEF if (spec.team or spec).action_kind == "discrete" else _USUAL_ENT_COEF
        found: dict[str, Any] = {"gamma": gamma_for(spec), "gae_lambda": gae_lambda_for(spec), "ent_coef": bonus}
        return replace(super().sized_for(spec), **{key: x for key, x in found.items() if getattr(self, key) == "auto"})

    def data(self) -> Rollouts:
        return Rollouts(self.n_steps)

    def init(self, key: jax.Array, spec: Spec) -> MappoState:
        assert spec.team
        actor_key, critic_key = jax.random.split(key)
        layout = ActionLayout(spec.team)
        architecture = self.architecture._replace(orthogonal=True)
        own, whole = AgentEncoder(actor_key, spec.team, architecture), StateEncoder(critic_key, spec.team, architecture)
        log_std = jnp.full(layout.reals.shape, self.log_std_init, jnp.float32)
        n_marks, n_memory = 2 * self.feature_norm, self.lstm_hidden_size
        lstm = LSTM(jax.random.fold_in(actor_key, 1), own.size + n_marks, n_memory) if n_memory else None
        mlp = MLP(actor_key, own.size + n_marks + n_memory, layout.n_outputs, architecture, gain=0.01)
        actor = TeamActor(own, mlp, log_std, lstm, self.feature_norm)
        layers = architecture.with_sizes(self.critic_hidden_sizes)
        critic = CentralCritic(whole, MLP(critic_key, whole.size + n_marks, len(spec.team), layers), self.feature_norm)
        networks = self.trained(ActorCritic(actor, critic), eps=1e-5)
        networks = with_adaptive_rate(networks, self.learning_rate, self.adaptive_kl)
        return MappoState(networks, no_moments(jnp, (), jnp.float32))

    def initial_carry(self, spec: Spec, n_envs: int) -> Tree:
        assert spec.team
        blank = jnp.zeros((n_envs, len(spec.team), self.lstm_hidden_size), jnp.float32)
        return Memory(blank, blank) if self.lstm_hidden_size else ()

    def act(self, policy: Any, carry: Tree, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        if not self.lstm_hidden_size:
            action, log_prob = choose(policy(seen.obs), key, deterministic)
            return action, carry, log_prob
        active = seen.obs[ACTIVE] != 0
        step = jax.tree.map(lambda x: x[None], (seen.obs, jnp.broadcast_to(seen.first[:, None], active.shape)))
        memory = Memory(*(x[0] for x in policy.recall(carry, *step)))
        action, log_prob = choose(policy(seen.obs, memory), key, deterministic)
        # An agent that is away comes back with a clear memory.
        return action, Memory(*(jnp.where(active[..., None], x, 0) for x in memory)), Acted(log_prob, carry)

    def action_probabilities(self, policy: TeamActor, obs: Tree) -> jax.Array:
        return policy(obs).probs

    def loss(self, networks: ActorCritic, rows: Samples | Sequences) -> PpoLoss:
        if isinstance(rows, Sequences):
            samples, fresh = swap_leading_axes((rows.samples, rows.fresh))
            memory = networks.actor.recall(rows.memory, samples.obs, fresh)
        else:
            samples, memory = rows, None
        distribution, values = networks.actor(samples.obs, memory), networks.critic(samples.obs)
        return ppo_loss(
            distribution.log_prob(samples.action),
            samples.log_prob,
            scaled_advantages(samples.advantage, self.normalize_advantage, samples.mask),
            values,
            samples.target,
            distribution.entropy(),
            old_values=samples.value,
            clip_range=self.clip_range,
            vf_coef=self.vf_coef,
            ent_coef=_USUAL_ENT_COEF if isinstance(self.ent_coef, str) else self.ent_coef,
            value_clip=self.clip_range_vf,
            huber_delta=self.huber_delta,
            mask=samples.mask,
        )

    def update(self, state: MappoState, batch: Batch, key: jax.Array) -> tuple[MappoState, Feedback, Metrics]:
        steps = self._by_agent(batch.steps)
        active = steps.obs[ACTIVE] != 0
        values, next_values = self.state_values(state, steps.obs), self.state_values(state, steps.next_obs)
        log_probs = steps.extras.log_prob if self.lstm_hidden_size else steps.extras
        samples = Samples.of(steps, log_probs, values, next_values, self.gamma, self.gae_lambda)
        returns = merge_moments(state.returns, masked_moments(samples.target, active))
        spread = jnp.where(self._spread(returns) > 0, self._spread(returns), 1)
        value, target = ((x - returns.mean) / spread for x in (samples.value, samples.target))
        scaled = samples._replace(value=value, target=target, advantage=samples.advantage / spread, mask=active)
        rows, per_minibatch = self._rows(scaled, steps)
        limits = self.max_grad_norm, self.target_kl, self.adaptive_kl
        networks, metrics = ppo_epochs(
            state.networks, self.loss, rows, key, self.n_epochs, per_minibatch, self.learning_rate, *limits
        )
        mean_value = masked_mean(samples.value, active)
        return MappoState(networks, returns), Feedback(), metrics | {"mean_value": mean_value}

    def state_values(self, state: MappoState, obs: Tree) -> jax.Array:
        """A value is trained only where its agent acts, so a shared return runs on through those of the others."""
        values = state.networks.model.critic(obs) * self._spread(state.returns) + state.returns.mean
        if not self.shared_reward:
            return values
        active = obs[ACTIVE] != 0
        known = jnp.where(active.any(-1, keepdims=True), active, obs[ALIVE] != 0)
        mean = jnp.where(known, values, 0).sum(-1, keepdims=True) / jnp.maximum(known.sum(-1, keepdims=True), 1)
        return jnp.where(known, values, mean)

    def _spread(self, returns: Moments) -> jax.Array:
        """What a critic's 1 stands for. It is 0 until there are returns, since any guess would have a unit."""
        if self.normalization == "clipped":
            return jnp.sqrt(jnp.maximum(returns.var, 1e-4))
        # The floor keeps rounding in returns that are all alike from being learned as a signal.
        return jnp.where(returns.total > 0, jnp.maximum(jnp.sqrt(returns.var), 1e-4 * jnp.abs(returns.mean)), 0)

    def _rows(self, samples: Samples, steps: Steps) -> tuple[Samples | Sequences, int]:
        """What minibatches are drawn from, and how many of them make one."""
        if not self.lstm_hidden_size:
            return merge_leading_axes(samples), self.batch_size
        was_away = jnp.pad(steps.obs[ACTIVE][:-1] == 0, ((1, 0), (0, 0), (0, 0)))
        length = min(self.sequence_length, self.n_steps)
        cut, memory = cut_sequences((samples, steps.first[..., None] | was_away), steps.extras.memory_before, length)
        return Sequences(cut[0], cut[1], memory), max(1, self.batch_size // length)

    def _by_agent(self, steps: Steps) -> Steps:
        """With rewards and end flags `[time, env, agent]`."""
        active = steps.obs[ACTIVE] != 0
        after = steps.next_obs
        reward, terminated, truncated = (
            jnp.broadcast_to(x[..., None], active.shape) for x in (steps.reward, steps.terminated, steps.truncated)
        )
        if not self.shared_reward:
            reward = jnp.where(active, jnp.clip(after[REWARDS], -1, 1) if self.clip_reward else after[REWARDS], 0)
            terminated, truncated = terminated | (after[ALIVE] == 0), truncated | (after[ACTIVE] == 0)
        return steps._replace(reward=reward, terminated=terminated, truncated=truncated)

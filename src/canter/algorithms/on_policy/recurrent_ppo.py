"""PPO with an LSTM in the actor and another in the critic."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback, Rollouts
from canter.algorithms.neural import Auto, NeuralAlgorithm
from canter.algorithms.parts.adaptive_rate import with_adaptive_rate
from canter.algorithms.parts.advantages import Samples, ppo_epochs, scaled_advantages
from canter.algorithms.parts.minibatches import merge_leading_axes, swap_leading_axes
from canter.algorithms.parts.optimize import Trained
from canter.algorithms.parts.sequences import cut_sequences
from canter.config.kinds import Count, Fraction, NonNegative, Positive, Sizes
from canter.config.schedule import falling
from canter.errors import InvalidHyperparameter
from canter.networks.heads import ActorCritic, choose, initial_log_std
from canter.networks.layers import Activation
from canter.networks.recurrent import Memory, RecurrentActor, RecurrentNetwork
from canter.networks.sizes import width_for
from canter.primitives.losses import PpoLoss, ppo_loss
from canter.steps import Seen, Spec


class RecurrentState(NamedTuple):
    """The critic takes no part in acting, so each update advances its LSTM state for each env."""

    networks: Trained[ActorCritic]
    critic_memory: Memory

    @property
    def policy(self) -> RecurrentActor:
        return self.networks.model.actor


class Acted(NamedTuple):
    log_prob: jax.Array
    memory_before: Memory


class Sequences(NamedTuple):
    """`samples` and `first` are `[sequence, time, ...]`. `memories` are the actor's and the critic's at each start."""

    samples: Samples
    first: jax.Array
    memories: tuple[Memory, Memory]


@dataclass(frozen=True, kw_only=True)
class RecurrentPPO(NeuralAlgorithm):
    """PPO with an LSTM in the actor and another in the critic, for partially observable envs.

    The loss is PPO's. A minibatch is made of sequences, each of which starts from the LSTM state that was stored at its
    first step. That state is cleared whenever an episode starts.

    Args:
        hidden_sizes: The widths of each network's hidden layers, after its LSTM.
        batch_size: The number of steps in a minibatch, rounded down to whole sequences.
        sequence_length: The length of the sequences that a rollout is cut into, which is how far back gradients reach.
            It is at most `n_steps`, and `null` is the whole rollout.
        lstm_hidden_size: The number of units in each LSTM. `"auto"` is 64, 128 or 256, by the size of the observation
            and the action.
    """

    name = "recurrent_ppo"
    episode_fields = ("critic_memory",)

    normalize_obs: bool = True
    normalize_reward: bool = True
    learning_rate: NonNegative = falling(1e-3)
    hidden_sizes: Sizes = (64,)
    critic_hidden_sizes: Sizes | None = None
    actor_obs: Entries | None = None
    critic_obs: Entries | None = None
    activation: Activation | Auto = "auto"
    n_envs: Count = 8
    n_steps: Count = 128
    gae_lambda: Fraction = 0.95
    normalize_advantage: bool = True
    advantage_scope: Literal["rollout", "minibatch"] = "rollout"
    log_std_init: float = 0.0
    batch_size: Count = 512
    n_epochs: Count = 10
    clip_range: NonNegative = 0.2
    clip_range_vf: NonNegative | None = None
    ent_coef: NonNegative = 0.0
    vf_coef: NonNegative = 0.5
    max_grad_norm: Positive | None = 0.5
    target_kl: Positive | None = None
    adaptive_kl: Positive | None = None
    sequence_length: Count | None = None
    lstm_hidden_size: Count | Auto = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.sequence_length or 0) > self.n_steps:
            raise InvalidHyperparameter(
                f"sequence_length ({self.sequence_length}) must be at most n_steps ({self.n_steps}), since sequences "
                "are cut from one rollout."
            )

    def sized_for(self, spec: Spec) -> Self:
        sized = super().sized_for(spec)
        width = max(width_for(role, self.widths) for role in self.roles(spec))
        return replace(sized, lstm_hidden_size=width) if self.lstm_hidden_size == "auto" else sized

    @property
    def _memory_size(self) -> int:
        return self.widths[0] if self.lstm_hidden_size == "auto" else self.lstm_hidden_size

    def data(self) -> Rollouts:
        return Rollouts(self.n_steps)

    def init(self, key: jax.Array, spec: Spec) -> RecurrentState:
        roles = self.roles(spec)
        actor_key, critic_key = jax.random.split(key)
        architecture = self.architecture._replace(orthogonal=True)
        size = self._memory_size
        network = RecurrentNetwork(actor_key, roles.actor, spec.n_action_features, architecture, size, gain=0.01)
        actor = RecurrentActor(network, initial_log_std(spec, self.log_std_init))
        critic = RecurrentNetwork(critic_key, roles.critic, 1, architecture.with_sizes(self.critic_hidden_sizes), size)
        networks = self.trained(ActorCritic(actor, critic), eps=1e-5)
        networks = with_adaptive_rate(networks, self.learning_rate, self.adaptive_kl)
        return RecurrentState(networks, Memory.blank(self.n_envs, size))

    def initial_carry(self, spec: Spec, n_envs: int) -> Memory:
        return Memory.blank(n_envs, self._memory_size)

    def act(self, policy: RecurrentActor, carry: Memory, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        outputs, memory = policy.network.step(carry, seen.obs, seen.first)
        action, log_prob = choose(policy.distribution(outputs, seen.obs), key, deterministic)
        return action, memory, Acted(log_prob, carry)

    def loss(self, networks: ActorCritic, sequences: Sequences) -> PpoLoss:
        samples, first = swap_leading_axes((sequences.samples, sequences.first))
        outputs, _ = networks.actor.network(sequences.memories[0], samples.obs, first)
        values, _ = networks.critic(sequences.memories[1], samples.obs, first)
        distribution = networks.actor.distribution(outputs, samples.obs)
        return ppo_loss(
            distribution.log_prob(samples.action),
            samples.log_prob,
            scaled_advantages(samples.advantage, self.normalize_advantage and self.advantage_scope == "minibatch"),
            values[..., 0],
            samples.target,
            distribution.entropy(),
            old_values=samples.value,
            clip_range=self.clip_range,
            vf_coef=self.vf_coef,
            ent_coef=self.ent_coef,
            value_clip=self.clip_range_vf,
        )

    def update(self, state: RecurrentState, batch: Batch, key: jax.Array) -> tuple[RecurrentState, Feedback, Metrics]:
        steps = batch.steps
        critic = state.networks.model.critic
        values, after = critic(state.critic_memory, steps.obs, steps.first)
        # A final observation is valued with the memory of the episode that it ends.
        next_values, _ = critic.step(*merge_leading_axes((after, steps.next_obs, jnp.zeros_like(steps.first))))
        next_values = next_values.reshape(steps.first.shape)
        samples = Samples.of(steps, steps.extras.log_prob, values[..., 0], next_values, self.gamma, self.gae_lambda)
        metrics = samples.metrics
        if self.advantage_scope == "rollout":
            samples = samples._replace(advantage=scaled_advantages(samples.advantage, self.normalize_advantage))

        before = jax.tree.map(lambda start, x: jnp.concatenate([start[None], x[:-1]]), state.critic_memory, after)
        length = self.sequence_length or self.n_steps
        (samples, first), memories = cut_sequences((samples, steps.first), (steps.extras.memory_before, before), length)
        sequences = Sequences(samples, first, memories)
        per_minibatch = max(1, self.batch_size // length)
        limits = self.max_grad_norm, self.target_kl, self.adaptive_kl
        networks, fit = ppo_epochs(
            state.networks, self.loss, sequences, key, self.n_epochs, per_minibatch, self.learning_rate, *limits
        )
        state = RecurrentState(networks, jax.tree.map(lambda x: x[-1], after))
        return state, Feedback(), fit | metrics

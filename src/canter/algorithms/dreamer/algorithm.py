"""Dreamer's config, its acting and its update."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback, Replay
from canter.algorithms.dreamer.frames import Frames, decisions, frames_of_steps
from canter.algorithms.dreamer.imagination import LatentActor, dream, imagined_returns, track_spread
from canter.algorithms.dreamer.laprop import laprop
from canter.algorithms.dreamer.layers import Stack, drawn
from canter.algorithms.dreamer.rssm import draw_latents, kl_loss
from canter.algorithms.dreamer.scalars import binned_loss, binned_mean
from canter.algorithms.dreamer.sizes import SIZES, SizeName
from canter.algorithms.dreamer.world import WorldModel
from canter.algorithms.neural import OWN_OPTIMIZER, Auto
from canter.algorithms.off_policy.base import OffPolicy
from canter.algorithms.parts.optimize import Optimizer, Trained, descend, polyak
from canter.arrays import where_leading
from canter.config.kinds import Count, CountOrZero, Fraction, LargeCount, NonNegative, Sizes
from canter.config.schedule import falling
from canter.errors import InvalidHyperparameter
from canter.networks import Architecture
from canter.networks.layers import Activation
from canter.primitives.estimators import compute_td_lambda
from canter.steps import Seen, Spec, Tree


class Networks(NamedTuple):
    world: WorldModel
    actor: LatentActor
    critic: Stack


class DreamerState(NamedTuple):
    """`warmth` is the share of the learning rate that the warm-up has reached.

    With `normalize_reward`, the model's rewards are in units of the `largest_reward` yet drawn, since its bins and its
    entropy bonus suit rewards of about 1.
    """

    networks: Trained[Networks]
    slow_critic: Stack
    return_spread: jax.Array
    warmth: jax.Array
    largest_reward: jax.Array | None

    @property
    def policy(self) -> Networks:
        return self.networks.model


class Carry(NamedTuple):
    """`memory` is that for the next decision, with `action` already taken into it."""

    memory: jax.Array
    action: Tree
    repeats_left: jax.Array


class Acted(NamedTuple):
    """A replayed window starts from a stored `memory`. That lies in [-1, 1], so half precision will do."""

    memory: jax.Array
    repeated: jax.Array


class _Judged(NamedTuple):
    """The losses by name, each `[time, batch]`, and the other results of imagining ahead from a batch's states."""

    losses: dict[str, jax.Array]
    td_errors: jax.Array
    return_spread: jax.Array
    metrics: Metrics


def _refreshed(stored: Acted, ended: jax.Array, memories: jax.Array) -> Acted:
    """With the `memories`, `[n, frames, batch]`, at each decision that had a frame. `ended` is by decision."""
    decision, columns = jnp.cumsum(~stored.repeated, axis=0) - 1, jnp.arange(ended.shape[1])[None]
    frame = frames_of_steps(ended)[jnp.clip(decision, 0, len(ended) - 1), columns]
    was_seen = ~stored.repeated & (decision < len(ended)) & (frame <= len(ended))
    found = jnp.moveaxis(memories, 0, -1)[jnp.minimum(frame, len(ended)), columns].astype(jnp.float16)
    return stored._replace(memory=jnp.where(was_seen[..., None], found, stored.memory))


@dataclass(frozen=True, kw_only=True)
class Dreamer(OffPolicy):
    """DreamerV3: model-based RL that trains an actor and a critic inside a learned world model (arXiv:2301.04104).

    The world model learns from replayed sequences to predict observations, rewards and terminations. From each replayed
    state, the actor takes `horizon` imagined steps in the model. The critic learns their lambda-returns, and the actor
    follows a REINFORCE gradient. The policy is recurrent.

    Args:
        size: The size of all the networks. `"tiny"` and `"small"` suit a CPU. The others are the paper's, named by
            their number of parameters.
        hidden_sizes: If set, these hidden layers replace those that `size` gives the encoder, the decoder, the actor
            and the critic.
        activation: The activation function of the hidden layers.
        actor_obs: The entries of a Dict observation that the world model reads, and so the actor and the critic. `null`
            is all of them.
        optimizer: The optimizer, by name. `"laprop"` is the paper's, and includes adaptive gradient clipping at 0.3. In
            Python it may also be an Optax optimizer, or a function from a learning rate to one.
        learning_rate: The learning rate of all the networks. `"auto"` starts at 4e-3 for `"tiny"`, 2e-3 for `"small"`,
            4e-4 for `"1m"` and 4e-5 for larger sizes, and decays to a twentieth.
        normalize_reward: Whether the model learns rewards in units of the largest one so far. Reported returns stay in
            the env's units.
        warmup_updates: The number of updates over which the learning rate rises from 0.
        batch_size: The number of sequences that each update samples.
        n_steps: The length of those sequences.
        horizon: The number of imagined steps from each replayed state.
        action_repeat: The number of env steps for which each action is held. They count as one step for `gamma`,
            `n_steps` and `horizon`, while all other keys still count env steps. It must be 1 with an action mask or
            hindsight goals.
        tau: The rate at which a slow copy of the critic follows it. The critic is regularized toward that copy.
        free_nats: The KL divergence below which the prior and the posterior are not pulled together.
        dynamics_coef: The weight of the KL term that moves the prior toward the posterior.
        representation_coef: The weight of the KL term that moves the posterior toward the prior.
        replay_critic_coef: The weight of the critic's loss on the replayed, real rewards.
        refresh_memory: Whether each update writes the recurrent states that it computes back to the replay buffer,
            where sequences start from them.
        sample_latents: Whether the deterministic policy samples its latents, from fixed noise, as it does in training.
            If false, it uses their probabilities.

    Metrics:
        observation_loss: The world model's error in reconstructing the observation.
        reward_loss: The cross-entropy of its two-hot prediction of the reward. A two-hot loss does not fall to 0.
        continue_loss: The cross-entropy of its prediction that the episode continues.
        mask_loss: The cross-entropy of its prediction of the action mask, if the env has one.
        kl: The KL divergence of the posterior from the prior: the nats that an observation tells the model beyond what
            it had predicted.
        latent_loss: The sum of the two weighted KL terms, after `free_nats`.
        actor_loss: The actor's loss on imagined steps, including its entropy bonus.
        critic_loss: The critic's two-hot loss on imagined returns, including its pull toward the slow copy.
        replay_critic_loss: The same loss on replayed returns, times `replay_critic_coef`.
        return_scale: What advantages are divided by: the running distance between the 5th and 95th percentiles of the
            imagined returns, or 1 if that is more.
    """

    needs_bounded_actions = True
    reward_fields = ("largest_reward",)

    size: SizeName = "small"
    hidden_sizes: Sizes | None = None  # type: ignore[assignment]
    critic_hidden_sizes: Sizes | None = None
    actor_obs: Entries | None = None
    activation: Activation = "silu"
    optimizer: Annotated[Literal["laprop", "adam", "rmsprop", "sgd"], OWN_OPTIMIZER] = "laprop"  # type: ignore[assignment]
    normalize_obs: bool = True
    normalize_reward: bool = True
    learning_rate: NonNegative | Auto = "auto"  # type: ignore[assignment]
    warmup_updates: Count = 100
    gamma: Fraction = 0.997
    n_envs: Count = 4
    buffer_size: LargeCount = 100_000
    learning_starts: CountOrZero = 1_000
    train_freq: Count = 4
    batch_size: Count = 16
    n_steps: Count = 64
    horizon: Count = 15
    action_repeat: Count = 1
    td_lambda: Fraction = 0.95
    tau: Fraction = 0.02
    ent_coef: NonNegative = 3e-4
    free_nats: NonNegative = 1.0
    dynamics_coef: NonNegative = 1.0
    representation_coef: NonNegative = 0.1
    replay_critic_coef: NonNegative = 0.3
    refresh_memory: bool = True
    sample_latents: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.action_repeat > 1 and self.data().hindsight_goals:
            raise InvalidHyperparameter(
                "A relabeled goal may end an episode in a held action. Set action_repeat=1 or hindsight_goals=0."
            )

    def sized_for(self, spec: Spec) -> Self:
        rate = falling(SIZES[self.size].learning_rate) if self.learning_rate == "auto" else self.learning_rate
        return dataclasses.replace(self, learning_rate=rate, hindsight_goals=self.data().hindsight_goals)

    @property
    def architecture(self) -> Architecture:
        size = SIZES[self.size]
        hidden = (size.width,) * size.layers if self.hidden_sizes is None else self.hidden_sizes
        return Architecture(hidden, self.activation, encoder=self.encoder)

    def data(self) -> Replay:
        # A window may open with the repeats of an action that was chosen before it.
        window = (self.n_steps + 1) * self.action_repeat - 1
        needs = {"random_warmup": False, "whole_windows": True, "rewrites_extras": self.refresh_memory}
        return dataclasses.replace(super().data(), window=window, **needs)  # type: ignore[arg-type]

    def init(self, key: jax.Array, spec: Spec) -> DreamerState:
        if self.action_repeat > 1 and spec.action_mask(spec.blank_observation()) is not None:
            raise InvalidHyperparameter("action_repeat must be 1 with an action mask, which may forbid a repeat.")
        world_key, key = jax.random.split(key)
        size = SIZES[self.size]
        architecture = self.architecture
        layers = architecture.with_sizes(self.critic_hidden_sizes).hidden_sizes
        critic = Stack(size.features, layers, self.activation, size.bins, gain=0)
        actor, critic = drawn((LatentActor(spec, size.features, architecture), critic), key)
        networks = Networks(WorldModel(world_key, self.roles(spec).actor, size, architecture), actor, critic)
        optimizer = Optimizer(laprop if self.optimizer == "laprop" else self.optimizer)
        largest = jnp.float32(0) if self.normalize_reward and self.normalization == "unit-free" else None
        return DreamerState(optimizer.start(networks), critic, jnp.float32(0), jnp.float32(0), largest)

    def initial_carry(self, spec: Spec, n_envs: int) -> Carry:
        choices = jnp.zeros((n_envs, len(spec.action_choices)), jnp.int32)
        reals = jnp.zeros((n_envs, spec.action_size), jnp.float32)
        count = jnp.zeros(n_envs, jnp.int32)
        action = {"discrete": count, "continuous": reals, "composite": (choices, reals)}[spec.action_kind]
        return Carry(jnp.zeros((n_envs, SIZES[self.size].memory), jnp.float32), action, count)

    def act(self, policy: Networks, carry: Carry, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        latent_key, action_key = jax.random.split(key)
        world = policy.world
        memory = jnp.where(seen.first[None], 0, carry.memory.T)
        if deterministic:
            uniform = world.rssm.fixed_noise(len(seen.first)) if self.sample_latents else None
        else:
            uniform = world.rssm.noise(latent_key, 1, len(seen.first))[0]
        features = jnp.concatenate([memory, draw_latents(world.rssm.posterior(memory, world.embed(seen.obs)), uniform)])
        distribution = policy.actor(features, world.spec.action_mask(seen.obs))
        action = distribution.mode() if deterministic else distribution.sample(action_key)
        next_memory = world.rssm.next_memory(features, world.action_features(action)).T

        repeats = (carry.repeats_left > 0) & ~seen.first
        decided = Carry(next_memory, action, jnp.full_like(carry.repeats_left, self.action_repeat - 1))
        held = carry._replace(repeats_left=carry.repeats_left - 1)
        carry = jax.tree.map(lambda x, y: where_leading(repeats, x, y), held, decided)
        return carry.action, carry, Acted(memory.T.astype(jnp.float16), repeats)

    def open_loop(self, policy: Networks, obs: Tree, actions: Tree, key: jax.Array) -> Tree:
        """Predict an episode from its first observations, `[seen, ...]`, and its `n >= seen` actions.

        The result is `[n + 1, ...]`: those observations as the model reconstructs them, and then the ones it imagines.
        """
        noise = policy.world.rssm.noise(key, len(jax.tree.leaves(actions)[0]) + 1, 1)
        return policy.world.open_loop(obs, actions, noise)

    def update(self, state: DreamerState, batch: Batch, key: jax.Array) -> tuple[DreamerState, Feedback, Metrics]:
        largest, unit = state.largest_reward, jnp.float32(1)
        if largest is not None:
            largest = jnp.maximum(largest, batch.reward_scale * jnp.abs(batch.steps.reward).max())
            unit = jnp.where(largest > 0, largest / batch.reward_scale, 1)
        steps = batch.steps._replace(reward=batch.steps.reward / unit)
        steps = decisions(steps, steps.extras.repeated, self.n_steps) if self.action_repeat > 1 else steps
        observe_key, dream_key = jax.random.split(key)
        frames = Frames.of(steps)
        memory = steps.extras.memory[0].T.astype(jnp.float32)
        # A stored memory was made by older weights, so what the prior makes of it is not worth learning from.
        predictable = frames.arrived | frames.first

        def loss(networks: Networks) -> tuple[jax.Array, tuple[_Judged, jax.Array]]:
            observed = networks.world.observe(memory, frames, observe_key)
            coefficients = self.free_nats, self.dynamics_coef, self.representation_coef
            latent_loss, kl = kl_loss(observed.posterior, observed.prior, *coefficients)
            judged = self._judge(networks, state, observed.features, frames, dream_key)
            losses = observed.losses | judged.losses | {"latent_loss": predictable * latent_loss}
            by_window = jnp.stack([x.mean(axis=0) for x in losses.values()])
            total = (by_window if batch.weights is None else by_window * batch.weights[None]).sum(axis=0).mean()
            metrics = dict(zip(losses, by_window.mean(axis=1), strict=True)) | {"kl": kl.mean(where=predictable)}
            return total, (
                judged._replace(losses={}, metrics=judged.metrics | metrics),
                observed.features[: len(memory)],
            )

        warmth = jnp.minimum(state.warmth + 1 / self.warmup_updates, 1)
        rate = SIZES[self.size].learning_rate if isinstance(self.learning_rate, str) else self.learning_rate
        networks, norm, (judged, memories) = descend(state.networks, loss, warmth * rate)
        slow_critic = polyak(state.slow_critic, networks.model.critic, self.tau)
        state = DreamerState(networks, slow_critic, judged.return_spread, warmth, largest)
        extras = _refreshed(batch.steps.extras, steps.ended, memories) if self.refresh_memory else None
        return (
            state,
            Feedback(judged.td_errors, extras),
            judged.metrics | {"mean_value": unit * judged.metrics["mean_value"], "grad_norm": norm},
        )

    def _judge(
        self, networks: Networks, state: DreamerState, features: jax.Array, frames: Frames, key: jax.Array
    ) -> _Judged:
        """The actor's and the critic's losses, from a dream that starts at each frame."""
        shape = frames.first.shape
        played = dream(networks.world, networks.actor, features.reshape(len(features), -1), self.horizon, key)
        logits = networks.critic(played.features)
        slow_values = binned_mean(state.slow_critic(played.features))
        values = binned_mean(jax.lax.stop_gradient(logits))
        discounts = self.gamma * played.continues
        returns = imagined_returns(played.reward, values[1:], discounts, self.td_lambda)
        # Each imagined step counts by the discounted chance that its episode lasts that long.
        reached = jnp.cumprod(jnp.concatenate([~frames.terminated.reshape(1, -1), discounts[:-1]]), axis=0)

        spread, scale = track_spread(state.return_spread, returns)
        distribution = networks.actor(played.features[:, :-1], played.mask)
        entropy = distribution.entropy()
        gains = distribution.log_prob(played.action) * (returns - values[:-1]) / scale + self.ent_coef * entropy
        imagined = {"actor_loss": -gains, "critic_loss": binned_loss(logits[:, :-1], returns, slow_values[:-1])}
        losses = {name: (reached * x).mean(axis=0).reshape(shape) for name, x in imagined.items()}

        # The critic also learns from the real rewards, with each dream's return as the value of the frame that it left.
        next_values = returns[0].reshape(shape)[1:]
        flags = frames.terminated[1:], frames.ended[1:]
        targets = compute_td_lambda(frames.reward[1:], next_values, *flags, gamma=self.gamma, lam=self.td_lambda)
        replayed = binned_loss(networks.critic(features[:, :-1]), targets, slow_values[0].reshape(shape)[:-1])
        losses["replay_critic_loss"] = self.replay_critic_coef * frames.arrived[1:] * replayed
        td_errors = jnp.abs(targets - values[0].reshape(shape)[:-1]).mean(axis=0, where=frames.arrived[1:])
        metrics = {"entropy": entropy.mean(), "mean_value": values[0].mean(), "return_scale": scale}
        return _Judged(losses, td_errors, spread, metrics)

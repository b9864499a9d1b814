"""Diffusion Policy (arXiv:2303.04137)."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from canter.algorithms.base import Decision, Entries, Metrics
from canter.algorithms.data import Batch, Feedback, Recorded
from canter.algorithms.neural import NeuralAlgorithm
from canter.algorithms.parts.history import shift_in
from canter.algorithms.parts.minibatches import swap_leading_axes
from canter.algorithms.parts.optimize import Trained, descend, polyak
from canter.config.kinds import Count, Fraction, NonNegative, Percent, Positive, Sizes
from canter.config.schedule import falling
from canter.errors import InvalidHyperparameter
from canter.networks.encoders import Encoder, make_encoder
from canter.networks.layers import MLP, Activation
from canter.networks.unet import FilmUNet
from canter.steps import Seen, Spec, Tree
from canter.stored import stored_as

_N_FREQUENCIES = 8
# Small, so that the sample is a typical one; and not 0, which would leave it balanced between two equal modes.
_FIXED_NOISE_STD = 0.25
_N_SAMPLED_WINDOWS = 128


def signal_shares(n_levels: int) -> np.ndarray:
    """The share of the variance that is signal at each level of noise, by the cosine schedule (arXiv:2102.09672)."""
    curve = np.cos((np.arange(n_levels + 1) / n_levels + 0.008) / 1.008 * np.pi / 2) ** 2
    return np.cumprod(np.maximum(curve[1:] / curve[:-1], 0.001)).astype(np.float32)


@stored_as("encoder", "conditioner", "unet")
class Denoiser(eqx.Module):
    encoder: Encoder
    conditioner: MLP
    unet: FilmUNet

    def __init__(self, key: jax.Array, spec: Spec, config: "Diffusion") -> None:
        key, unet_key = jax.random.split(key)
        self.encoder = make_encoder(key, spec, config.architecture)
        n_in = config.n_obs_steps * self.encoder.size + 2 * _N_FREQUENCIES
        self.conditioner = MLP(key, n_in, config.channels[-1], config.architecture)
        self.unet = FilmUNet(unet_key, spec.action_size, config.channels, config.channels[-1], config.activation)

    def features(self, history: Tree) -> jax.Array:
        """Observations `[time, batch, ...]` to `[batch, n]`."""
        return jnp.concatenate(list(self.encoder(history)), axis=-1)

    def __call__(self, features: jax.Array, noised: jax.Array, level: jax.Array) -> jax.Array:
        """The noise in actions `[horizon, batch, n]`. `level`, `[batch]`, runs from 0 to 1."""
        angles = level[:, None] * np.geomspace(1, 100, _N_FREQUENCIES, dtype=np.float32)[None]
        return self.unet(noised, self.conditioner(jnp.concatenate([features, jnp.sin(angles), jnp.cos(angles)], 1)))


class DiffusionState(NamedTuple):
    """`policy` is the exponential moving average of the network's weights."""

    network: Trained[Denoiser]
    policy: Denoiser
    n_averaged: jax.Array


class Plan(NamedTuple):
    """`[env, time, ...]`: the latest observations, and the actions planned, of which `used` have been taken."""

    history: Tree
    actions: jax.Array
    used: jax.Array


@dataclass(frozen=True, kw_only=True)
class Diffusion(NeuralAlgorithm):
    """Diffusion Policy: imitation by denoising a sequence of actions (arXiv:2303.04137).

    It needs no rewards, and can represent several ways to act in one state. A FiLM-conditioned U-Net learns to predict
    the Gaussian noise that was added to a sequence of the dataset's actions, at a random level k:

        noised = sqrt(signal[k]) * actions + sqrt(1 - signal[k]) * noise
        loss   = mean((network(observations, noised, k) - noise) ** 2)

    The policy acts with an exponential moving average of the weights. A deterministic action is a sample from small,
    fixed noise.

    Args:
        n_obs_steps: The number of recent observations that a plan is conditioned on.
        horizon: The number of actions in a plan.
        n_action_steps: The number of a plan's actions that are taken before planning again. At most `horizon`.
        n_noise_levels: The number of levels in the cosine noise schedule that training uses.
        n_sampling_steps: The number of those levels that sampling visits, from 2 to `n_noise_levels`. Fewer is faster.
        sampler: `"ddim"` denoises deterministically from the initial noise; `"ddpm"` adds fresh noise at each level.
        ema_decay: The highest decay of the weights' moving average. The decay rises toward this during training.
        channels: The width of each level of the U-Net. Each level doubles how far apart two actions can be and still be
            coordinated, so a `horizon` of 16 needs three levels.
        hidden_sizes: The widths of the layers that turn the observations and the noise level into the U-Net's
            conditioning.
        activation: The activation function of those layers and of the U-Net.
        batch_size: The number of action sequences that each update samples from the dataset.

    Metrics:
        loss: The mean squared error of the predicted noise.
        validation_action_error: The energy score of sampled plans on the held-out episodes. It is lowest when the
            samples are distributed as the data's actions are.
    """

    action_kinds = ("continuous",)
    needs_bounded_actions = needs_dataset = starts_offline = True
    usual_steps = 10_000

    n_obs_steps: Count = 2
    horizon: Count = 16
    n_action_steps: Count = 8
    n_noise_levels: Count = 100
    n_sampling_steps: Count = 10
    sampler: Literal["ddim", "ddpm"] = "ddim"
    ema_decay: Fraction = 0.9999
    channels: Sizes = (32, 64, 64)
    hidden_sizes: Sizes = (256,)
    actor_obs: Entries | None = None
    activation: Activation = "silu"
    learning_rate: NonNegative = falling(3e-3)
    batch_size: Count = 64
    max_grad_norm: Positive | None = None
    normalize_obs: bool = True
    validation_percent: Percent = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.channels:
            raise InvalidHyperparameter("channels needs an entry for each level of the U-Net, such as [32, 64].")
        if self.n_sampling_steps < 2:
            raise InvalidHyperparameter("n_sampling_steps must be 2 or more: one step would take noise for an action.")
        for less, more in (("n_action_steps", "horizon"), ("n_sampling_steps", "n_noise_levels")):
            if getattr(self, less) > getattr(self, more):
                raise InvalidHyperparameter(f"{less}, {getattr(self, less)}, exceeds {more}, {getattr(self, more)}.")

    def data(self) -> Recorded:
        return Recorded(
            batch_size=self.batch_size,
            window=self.n_obs_steps - 1 + self.horizon,
            history=self.n_obs_steps - 1,
            validation_percent=self.validation_percent,
            needs_rewards=False,
        )

    def init(self, key: jax.Array, spec: Spec) -> DiffusionState:
        network = Denoiser(key, self.roles(spec).actor, self)
        return DiffusionState(self.trained(network), network, jnp.float32(0))

    def initial_carry(self, spec: Spec, n_envs: int) -> Plan:
        actions = jnp.zeros((n_envs, self.n_action_steps, spec.action_size), jnp.float32)
        history = self.roles(spec).actor.blank_observation(n_envs, self.n_obs_steps)
        return Plan(history, actions, jnp.zeros(n_envs, jnp.int32))

    def act(self, policy: Denoiser, carry: Plan, seen: Seen, key: jax.Array, deterministic: bool) -> Decision:
        history = shift_in(carry.history, seen.obs, seen.first)
        used = jnp.where(seen.first, 0, carry.used % self.n_action_steps)

        def replanned() -> jax.Array:
            drawn = self.sample(policy, policy.features(swap_leading_axes(history)), None if deterministic else key)
            return jnp.where(used[:, None, None] == 0, drawn[: self.n_action_steps].swapaxes(0, 1), carry.actions)

        actions = jax.lax.cond((used == 0).any(), replanned, lambda: carry.actions)
        return actions[jnp.arange(len(used)), used], Plan(history, actions, used + 1), ()

    def sample(self, network: Denoiser, features: jax.Array, key: jax.Array | None) -> jax.Array:
        """Actions `[horizon, batch, n]`. With no key, every row gets the same noise each time."""
        n = self.n_sampling_steps
        size = network.encoder.spec.action_size
        levels = (np.arange(n) * self.n_noise_levels // n)[::-1]
        shares = signal_shares(self.n_noise_levels)[levels]
        shape = (n + 1, self.horizon, len(features), size)
        if key is None:
            fixed = _FIXED_NOISE_STD * np.random.RandomState(0).randn(*shape[:2], 1, size).astype(np.float32)
            noise = jnp.broadcast_to(fixed, shape)
        else:
            noise = jax.random.normal(key, shape, jnp.float32)

        def denoise(x: jax.Array, given: tuple[Any, ...]) -> tuple[jax.Array, None]:
            level, share, next_share, fresh = given
            guess = network(features, x, jnp.full(len(features), level))
            clean = jnp.clip((x - jnp.sqrt(1 - share) * guess) / jnp.sqrt(share), -1, 1)
            kept = (x - jnp.sqrt(share) * clean) / jnp.sqrt(1 - share)
            # DDIM keeps all of the noise that it found; DDPM redraws as much as the posterior's variance.
            variance = (1 - next_share) / (1 - share) * (1 - share / next_share) * (self.sampler == "ddpm")
            spread = jnp.sqrt(jnp.maximum(1 - next_share - variance, 0))
            return jnp.sqrt(next_share) * clean + spread * kept + jnp.sqrt(variance) * fresh, None

        steps = np.float32(levels / self.n_noise_levels), shares, np.append(shares[1:], np.float32(1)), noise[1:]
        return jax.lax.scan(denoise, noise[0], steps)[0]

    def loss(self, network: Denoiser, batch: Batch, key: jax.Array) -> tuple[jax.Array, Metrics]:
        level_key, noise_key = jax.random.split(key)
        history = jax.tree.map(lambda x: x[: self.n_obs_steps], batch.steps.obs)
        clean = batch.steps.action[self.n_obs_steps - 1 :]
        levels = jax.random.randint(level_key, clean.shape[1:2], 0, self.n_noise_levels)
        share = jnp.asarray(signal_shares(self.n_noise_levels))[levels][None, :, None]
        noise = jax.random.normal(noise_key, clean.shape, jnp.float32)
        noised = jnp.sqrt(share) * clean + jnp.sqrt(1 - share) * noise
        guess = network(network.features(history), noised, levels / self.n_noise_levels)
        loss = jnp.square(guess - noise).mean()
        return loss, {"loss": loss}

    def update(self, state: DiffusionState, batch: Batch, key: jax.Array) -> tuple[DiffusionState, Feedback, Metrics]:
        network, grad_norm, metrics = descend(
            state.network, lambda model: self.loss(model, batch, key), self.learning_rate, self.max_grad_norm
        )
        # The average reaches further back as training goes on, so that it never lags far behind.
        rate = jnp.maximum((1 + state.n_averaged) ** -0.75, 1 - self.ema_decay)
        state = DiffusionState(network, polyak(state.policy, network.model, rate), state.n_averaged + 1)
        return state, Feedback(), metrics | {"grad_norm": grad_norm}

    def validate(self, state: DiffusionState, batch: Batch, key: jax.Array) -> Metrics:
        """Score held-out windows. `action_error` is the energy score of the actions that the policy would take.

        A plain distance from the logged actions would be lowest for their mean. This is lowest for their distribution.
        """
        steps, n = jax.tree.map(lambda x: x[:, :_N_SAMPLED_WINDOWS], batch.steps), self.n_action_steps
        features = state.policy.features(jax.tree.map(lambda x: x[: self.n_obs_steps], steps.obs))
        first, second = jnp.split(self.sample(state.policy, jnp.tile(features, (2, 1)), key)[:n], 2, axis=1)
        shown = steps.action[self.n_obs_steps - 1 :][:n]

        def distance(a: jax.Array, b: jax.Array) -> jax.Array:
            return jnp.sqrt(jnp.square(a - b).mean(axis=(0, 2))).mean()

        error = (distance(first, shown) + distance(second, shown) - distance(first, second)) / 2
        return self.loss(state.network.model, batch, key)[1] | {"action_error": error}

"""The world model: what it predicts from its state, and the loss that teaches it."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from canter.algorithms.dreamer.frames import Frames
from canter.algorithms.dreamer.layers import Stack, drawn
from canter.algorithms.dreamer.observations import Decoder, Encoder, split_by
from canter.algorithms.dreamer.rssm import RSSM
from canter.algorithms.dreamer.scalars import binned_loss
from canter.algorithms.dreamer.sizes import Size
from canter.algorithms.parts.minibatches import merge_leading_axes
from canter.networks import Architecture
from canter.networks.encoders import OwnEncoder
from canter.networks.heads import action_features
from canter.steps import Spec, Tree
from canter.stored import stored_as


class Observed(NamedTuple):
    """The model's states along some frames, and its errors there. Each ends in `[time, batch]`."""

    features: jax.Array
    posterior: jax.Array
    prior: jax.Array
    losses: dict[str, jax.Array]


@stored_as("encoder", "rssm", "decoder", "reward", "continues", "legality")
class WorldModel(eqx.Module):
    """`legality` predicts the action mask, if there is one, so that imagined play keeps to it."""

    encoder: Encoder | OwnEncoder
    rssm: RSSM
    decoder: Decoder
    reward: Stack
    continues: Stack
    legality: Stack | None

    def __init__(self, key: jax.Array, spec: Spec, size: Size, architecture: Architecture) -> None:
        own_key, key = jax.random.split(key)
        own = OwnEncoder(own_key, spec, architecture.encoder) if callable(architecture.encoder) else None
        encoder = own or Encoder(spec, size, architecture)
        activation = architecture.activation
        n_options = sum(spec.action_choices)
        is_masked = spec.action_mask(spec.blank_observation()) is not None

        def head(n_out: int, gain: float = 1.0) -> Stack:
            return Stack(size.features, (size.width,), activation, n_out, gain)

        rssm = RSSM(size, encoder.size, spec.n_action_features, activation)
        heads = head(size.bins, gain=0), head(1), head(n_options) if is_masked else None
        parts = drawn((None if own else encoder, rssm, Decoder(spec, size, architecture), *heads), key)
        self.encoder = parts[0] or encoder
        self.rssm, self.decoder, self.reward, self.continues, self.legality = parts[1:]

    @property
    def spec(self) -> Spec:
        return self.encoder.spec

    def embed(self, obs: Tree) -> jax.Array:
        """Observations `[batch, ...]` to `[n, batch]`."""
        return self.encoder(obs).T if isinstance(self.encoder, OwnEncoder) else self.encoder(obs)

    def action_features(self, action: Tree) -> jax.Array:
        """Actions with any leading axes to `[n, ...]`. Real ones are clipped, as they are on their way to the env."""
        return jnp.clip(jnp.moveaxis(action_features(self.spec, action), -1, 0), -1, 1)

    def likely_mask(self, features: jax.Array) -> jax.Array | None:
        """The options that are probably legal, and always the likeliest of each choice, `[..., options]`."""
        if self.legality is None:
            return None
        choices = split_by(self.legality(features), self.spec.action_choices)
        return jnp.moveaxis(
            jnp.concatenate([x >= jnp.minimum(x.max(axis=0, keepdims=True), 0) for x in choices]), 0, -1
        )

    def observe(self, memory: jax.Array, frames: Frames, key: jax.Array) -> Observed:
        """`memory` is that at the first frame, `[n, batch]`."""
        shape = frames.first.shape
        rows = merge_leading_axes(frames.obs)
        embeddings = self.embed(rows).reshape(-1, *shape)
        actions = self.action_features(frames.action)
        features, posterior = self.rssm.observe(memory, embeddings, actions, frames.first, self.rssm.noise(key, *shape))
        goes_on = 1 - frames.terminated.astype(jnp.float32)
        losses = {
            "observation_loss": self.decoder.loss(features.reshape(len(features), -1), rows).reshape(shape),
            "reward_loss": frames.arrived * binned_loss(self.reward(features), frames.reward),
            "continue_loss": frames.arrived * optax.sigmoid_binary_cross_entropy(self.continues(features)[0], goes_on),
        }
        if self.legality:
            logits, legal = jnp.moveaxis(self.legality(features), 0, -1), self.spec.action_mask(frames.obs)
            # A final observation's mask may rule out everything, but imagined play goes on past a time limit.
            losses["mask_loss"] = ~frames.ended * optax.sigmoid_binary_cross_entropy(logits, legal).sum(axis=-1)
        return Observed(features, posterior, self.rssm.prior(features[: self.rssm.size.memory]), losses)

    def open_loop(self, obs: Tree, actions: Tree, noise: jax.Array) -> Tree:
        """The observations of one episode, `[time, ...]`, given its first few and every action but the last one's."""
        embeddings, moves = self.embed(obs)[..., None], self.action_features(actions)[..., None]
        seen = embeddings.shape[1]
        blank = jnp.zeros((self.rssm.size.memory, 1), jnp.float32)
        known, _ = self.rssm.observe(blank, embeddings, moves[:, :seen], jnp.zeros((seen, 1), bool), noise[:seen])

        def step(features: jax.Array, given: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            features = self.rssm.imagine(features, *given)
            return features, features[:, 0]

        _, imagined = jax.lax.scan(step, known[:, -1], (moves.swapaxes(0, 1)[seen - 1 :], noise[seen:]))
        return self.decoder(jnp.concatenate([known[..., 0], imagined.T], axis=1))

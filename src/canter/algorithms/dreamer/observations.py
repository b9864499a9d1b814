"""From an observation of any space to an embedding, and from the model's state back to an observation."""

import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from gymnasium import spaces

from canter.algorithms.dreamer.images import Downward, Pyramid, Upward
from canter.algorithms.dreamer.layers import Stack
from canter.algorithms.dreamer.scalars import symexp, symlog
from canter.algorithms.dreamer.sizes import Size
from canter.errors import InvalidHyperparameter
from canter.networks import Architecture
from canter.networks.images import image_axes
from canter.spaces import leaves, map_space
from canter.steps import Spec, Tree, choice_sizes
from canter.stored import stored_as


class Part:
    """One leaf of an observation as the networks see it, `[size, batch]`.

    Choices are one-hot, bytes and bits lie in [-0.5, 0.5], and real numbers go through symlog.
    """

    def __init__(self, leaf: Any) -> None:
        self.shape = leaf.shape
        self.choices = choice_sizes(leaf) if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete) else []
        self.size = sum(self.choices) or math.prod(leaf.shape)
        is_bytes = isinstance(leaf, spaces.Box) and leaf.dtype.char in "B?"
        self.brightest = max(int(leaf.high.max()), 1) if is_bytes else int(isinstance(leaf, spaces.MultiBinary))

    def columns(self, value: jax.Array) -> jax.Array:
        flat = value.reshape(-1, math.prod(self.shape)).T
        if self.choices:
            return _one_hots(flat, self.choices)
        return flat.astype(jnp.float32) / self.brightest - 0.5 if self.brightest else symlog(flat)

    def loss(self, outputs: jax.Array, value: jax.Array) -> jax.Array:
        if not self.choices:
            return jnp.square(outputs - self.columns(value)).sum(axis=0)
        log_probs = jnp.concatenate([jax.nn.log_softmax(x, axis=0) for x in split_by(outputs, self.choices)])
        return -(self.columns(value) * log_probs).sum(axis=0)

    def value(self, outputs: jax.Array) -> jax.Array:
        """What the decoder's outputs stand for, `[batch, *shape]`. Bytes and bits are not rounded."""
        if self.choices:
            flat = jnp.stack([x.argmax(axis=0) for x in split_by(outputs, self.choices)])
        else:
            flat = jnp.clip(outputs + 0.5, 0, 1) * self.brightest if self.brightest else symexp(outputs)
        return flat.T.reshape(-1, *self.shape)


def split_by(x: jax.Array, sizes: Any, axis: int = 0) -> list[jax.Array]:
    return jnp.split(x, list(itertools.accumulate(sizes))[:-1], axis)


def _one_hots(indices: jax.Array, sizes: Any) -> jax.Array:
    """`[len(sizes), ...]` to `[sum(sizes), ...]`."""
    return jnp.concatenate([jax.nn.one_hot(indices[i], n, dtype=jnp.float32, axis=0) for i, n in enumerate(sizes)])


def _layout(spec: Spec, size: Size, architecture: Architecture) -> tuple[list[Pyramid | None], int]:
    """A pyramid for each leaf that is an image, and the size of all other leaves together."""
    found = [leaf for (leaf,) in leaves(spec.observation_space)]
    if spec.embeds(most := max((n for leaf in found for n in Part(leaf).choices), default=0)):
        raise InvalidHyperparameter(
            f"dreamer predicts each value of a discrete observation, and takes up to {spec.max_one_hot:,}; this one "
            f"has {most:,}. Use ppo, dqn or sac, which embed it, or split it into a MultiDiscrete of smaller parts."
        )
    axes = [None if architecture.encoder == "flat" else image_axes(leaf) for leaf in found]
    pyramids = [Pyramid.of(leaf.shape, x, size) if x else None for leaf, x in zip(found, axes, strict=True)]
    return pyramids, sum(Part(leaf).size for leaf, x in zip(found, axes, strict=True) if not x)


@stored_as("images", "vectors")
class Encoder(eqx.Module):
    """Observations `[batch, ...]` to `[size, batch]`. Each image has its convolutions, and all else shares an MLP."""

    images: tuple[Downward | None, ...]
    vectors: Stack | None
    spec: Spec = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(self, spec: Spec, size: Size, architecture: Architecture) -> None:
        pyramids, n_flat = _layout(spec, size, architecture)
        self.spec = spec
        self.images = tuple(Downward(x, architecture.activation) if x else None for x in pyramids)
        self.vectors = Stack(n_flat, architecture.hidden_sizes, architecture.activation) if n_flat else None
        self.size = sum(math.prod(x.top) for x in pyramids if x) + (self.vectors.size if self.vectors else 0)

    def __call__(self, obs: Tree) -> jax.Array:
        parts = [Part(leaf).columns(value) for leaf, value in leaves(self.spec.observation_space, obs)]
        embeddings = [image(part) for image, part in zip(self.images, parts, strict=True) if image]
        if self.vectors:
            flat = [part for image, part in zip(self.images, parts, strict=True) if not image]
            embeddings.append(self.vectors(jnp.concatenate(flat)))
        return jnp.concatenate(embeddings)


@stored_as("images", "vectors")
class Decoder(eqx.Module):
    """Features `[n, batch]` to observations."""

    images: tuple[Upward | None, ...]
    vectors: Stack | None
    spec: Spec = eqx.field(static=True)

    def __init__(self, spec: Spec, size: Size, architecture: Architecture) -> None:
        pyramids, n_flat = _layout(spec, size, architecture)
        self.spec = spec
        hidden, activation = architecture.hidden_sizes, architecture.activation
        self.images = tuple(Upward(size.features, x, activation) if x else None for x in pyramids)
        self.vectors = Stack(size.features, hidden, activation, n_flat) if n_flat else None

    def __call__(self, features: jax.Array) -> Tree:
        outputs = iter(self._outputs(features))
        return map_space(lambda leaf: Part(leaf).value(next(outputs)), self.spec.observation_space)

    def loss(self, features: jax.Array, obs: Tree) -> jax.Array:
        pairs = zip(leaves(self.spec.observation_space, obs), self._outputs(features), strict=True)
        return jnp.stack([Part(leaf).loss(outputs, value) for (leaf, value), outputs in pairs]).sum(axis=0)

    def _outputs(self, features: jax.Array) -> list[jax.Array]:
        pairs = zip(leaves(self.spec.observation_space), self.images, strict=True)
        sizes = [Part(leaf).size for (leaf,), image in pairs if not image]
        flat = iter(split_by(self.vectors(features), sizes) if self.vectors else ())
        return [image(features) if image else next(flat) for image in self.images]

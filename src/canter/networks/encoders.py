"""From an observation of any space to one vector of features."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from gymnasium import spaces
from gymnasium.spaces import Space

from canter.errors import InvalidHyperparameter
from canter.networks.images import ImageEncoder, image_axes
from canter.networks.layers import MLP, Architecture
from canter.spaces import leaves
from canter.steps import Spec, Tree, choice_sizes
from canter.stored import stored_as

_EMBEDDING_SIZE = 16


@stored_as("images", "tables")
class SpaceEncoder(eqx.Module):
    """The default encoder: discrete values become one-hot, bytes lie in [0, 1], and images go through convolutions.

    A discrete observation with too many values for a one-hot vector gets an embedding table, one of `tables`.
    """

    images: tuple[ImageEncoder | None, ...]
    tables: tuple[jax.Array, ...]
    spec: Spec = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(self, key: jax.Array, spec: Spec, architecture: Architecture) -> None:
        images: list[ImageEncoder | None] = []
        tables: list[jax.Array] = []
        self.spec = spec
        self.size = 0
        for index, (leaf,) in enumerate(leaves(spec.observation_space)):
            axes = image_axes(leaf) if architecture.encoder == "auto" else None
            image = ImageEncoder(jax.random.fold_in(key, index), leaf.shape, axes, architecture) if axes else None
            images.append(image)
            if image or not _is_choice(leaf):
                self.size += image.size if image else math.prod(leaf.shape)
                continue
            for n in choice_sizes(leaf):
                self.size += _EMBEDDING_SIZE if spec.embeds(n) else n
                if spec.embeds(n):  # A row starts about as long as a one-hot vector.
                    own_key = jax.random.fold_in(jax.random.fold_in(key, index), len(tables))
                    tables.append(jax.random.normal(own_key, (n, _EMBEDDING_SIZE), jnp.float32) / _EMBEDDING_SIZE**0.5)
        self.images = tuple(images)
        self.tables = tuple(tables)

    def __call__(self, obs: Tree) -> jax.Array:
        parts, tables = [], iter(self.tables)

        def features_of(choice: jax.Array, n: int) -> jax.Array:
            return next(tables)[choice] if self.spec.embeds(n) else jax.nn.one_hot(choice, n, dtype=jnp.float32)

        for (leaf, value), image in zip(leaves(self.spec.observation_space, obs), self.images, strict=True):
            part = _flat_features(leaf, value, features_of)
            parts.append(image(part.reshape(-1, *leaf.shape)).reshape(*part.shape[:-1], -1) if image else part)
        return jnp.concatenate(parts, axis=-1)


@stored_as("weights")
class OwnEncoder(eqx.Module):
    """Wraps the user's encoder module, which takes a single observation, so that it takes a batch."""

    weights: Any
    rest: Any = eqx.field(static=True)
    spec: Spec = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(self, key: jax.Array, spec: Spec, make: Callable[[jax.Array, Space], Any]) -> None:
        # The user's initializers may be among those that take only JAX's default generator.
        key = jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")
        module: Any = make(key, spec.observation_space)
        self.weights, self.rest = eqx.partition(module, eqx.is_inexact_array)
        is_module = isinstance(module, eqx.Module)
        if not is_module or any(isinstance(x, jax.Array) for x in jax.tree.leaves(self.rest)):
            raise InvalidHyperparameter(
                f"encoder must give an Equinox module whose JAX arrays are all real-valued weights, got {module!r}."
            )
        output = jax.eval_shape(module, spec.blank_observation())
        if getattr(output, "ndim", None) != 1:
            raise InvalidHyperparameter(f"The encoder must turn one observation into a vector, but gave {output}.")
        self.spec, self.size = spec, output.shape[0]

    def __call__(self, obs: Tree) -> jax.Array:
        (leaf, value), *_ = leaves(self.spec.observation_space, obs)
        leading = value.shape[: value.ndim - len(leaf.shape)]
        rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(leading) :]), self.spec.picked(obs))
        return jax.vmap(eqx.combine(self.weights, self.rest))(rows).astype(jnp.float32).reshape(*leading, self.size)


Encoder = SpaceEncoder | OwnEncoder
"""Observations with any leading axes to `[..., size]`."""


def make_encoder(key: jax.Array, spec: Spec, architecture: Architecture) -> Encoder:
    key = jax.random.fold_in(key, 1)  # So that the layers after it may draw from the same key.
    if callable(architecture.encoder):
        return OwnEncoder(key, spec, architecture.encoder)
    return SpaceEncoder(key, spec, architecture)


@stored_as("encoder", "mlp")
class Network(eqx.Module):
    """An observation encoder followed by an `MLP`. Every actor and critic in `canter.networks` is built on one.

        output = mlp(concatenate(encoder(obs), *extra))

    Args:
        key: A JAX random key, for the initial weights.
        spec: The `Spec` of the env's spaces.
        n_out: The size of an output.
        architecture: The `Architecture` of the encoder and the hidden layers.
        n_extra: The total size of any further inputs, such as an action, which join after the encoder.
        gain: The scale of the output layer's initial weights, if `architecture.orthogonal` is true.
    """

    encoder: Encoder
    mlp: MLP

    def __init__(
        self, key: jax.Array, spec: Spec, n_out: int, architecture: Architecture, *, n_extra: int = 0, gain: float = 1.0
    ) -> None:
        self.encoder = make_encoder(key, spec, architecture)
        self.mlp = MLP(key, self.encoder.size + n_extra, n_out, architecture, gain)

    @property
    def spec(self) -> Spec:
        """The `Spec` that the network was made for."""
        return self.encoder.spec

    def __call__(self, obs: Tree, *extra: jax.Array) -> jax.Array:
        """Applies the network.

        Args:
            obs: Encoded observations, with any leading axes `[...]`.
            *extra: Further inputs, `[..., size]`, whose sizes add up to `n_extra`. They may have more leading axes than
                `obs`, such as several actions for each observation, which is then encoded only once.

        Returns:
            The outputs, `[..., n_out]`.
        """
        return self.mlp(joined(self.encoder(obs), *extra))


def joined(features: jax.Array, *extra: jax.Array) -> jax.Array:
    """Concatenates `features` with `extra`, broadcasting `features` over any further leading axes of `extra`."""
    leading = (extra[0] if extra else features).shape[:-1]
    return jnp.concatenate([jnp.broadcast_to(features, (*leading, features.shape[-1])), *extra], axis=-1)


def _is_choice(leaf: Space) -> bool:
    return isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)


def _flat_features(leaf: Space, value: jax.Array, features_of: Callable[[jax.Array, int], jax.Array]) -> jax.Array:
    shape = leaf.shape or ()
    flat = value.reshape((*value.shape[: value.ndim - len(shape)], math.prod(shape)))
    if _is_choice(leaf):
        return jnp.concatenate([features_of(flat[..., i], n) for i, n in enumerate(choice_sizes(leaf))], axis=-1)
    if isinstance(leaf, spaces.Box) and flat.dtype == jnp.uint8:
        return flat.astype(jnp.float32) / max(int(leaf.high.max()), 1)
    return flat.astype(jnp.float32)

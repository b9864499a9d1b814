"""A causal transformer."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.networks.layers import Activation, Dense, LayerNorm, activate
from canter.stored import stored_as


@stored_as("norms", "project", "mix", "widen", "narrow")
class _Block(eqx.Module):
    """Self-attention and then a wide layer, each on a normalised input and added to it, over `[width, time, batch]`."""

    norms: tuple[LayerNorm, LayerNorm]
    project: Dense
    mix: Dense
    widen: Dense
    narrow: Dense
    n_heads: int = eqx.field(static=True)
    activation: Activation = eqx.field(static=True)

    def __init__(self, key: jax.Array, width: int, n_heads: int, activation: Activation) -> None:
        sizes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
        self.project, self.mix, self.widen, self.narrow = Dense.several(key, sizes)
        self.norms = (LayerNorm(width), LayerNorm(width))
        self.n_heads = n_heads
        self.activation = activation

    def __call__(self, x: jax.Array, visible: jax.Array) -> jax.Array:
        columns = x.reshape(len(x), -1)
        query, key, value = self.project(self.norms[0](columns)).reshape(3, self.n_heads, -1, *x.shape[1:])
        scores = jnp.einsum("hdtb,hdsb->hbts", query, key) / math.sqrt(query.shape[1])
        shares = jax.nn.softmax(jnp.where(visible[None], scores, -jnp.inf), axis=-1)
        columns += self.mix(jnp.einsum("hbts,hdsb->hdtb", shares, value).reshape(columns.shape))
        columns += self.narrow(activate(self.activation, self.widen(self.norms[1](columns))))
        return columns.reshape(x.shape)


@stored_as("blocks", "norm")
class CausalTransformer(eqx.Module):
    """Tokens `[time, batch, width]` to the same. Each attends to itself, and to the earlier ones that are `valid`."""

    blocks: tuple[_Block, ...]
    norm: LayerNorm

    def __init__(self, key: jax.Array, width: int, n_layers: int, n_heads: int, activation: Activation) -> None:
        self.blocks = tuple(_Block(part, width, n_heads, activation) for part in jax.random.split(key, n_layers))
        self.norm = LayerNorm(width)

    def __call__(self, tokens: jax.Array, valid: jax.Array) -> jax.Array:
        earlier, itself = jnp.tri(len(valid), dtype=bool), jnp.eye(len(valid), dtype=bool)
        x = jnp.moveaxis(tokens, -1, 0)
        visible = (earlier[None] & valid.T[:, None]) | itself[None]
        for block in self.blocks:
            x = block(x, visible)
        return jnp.moveaxis(self.norm(x.reshape(len(x), -1)).reshape(x.shape), 0, -1)

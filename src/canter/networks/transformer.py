"""A causal transformer."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.arrays import Scalar
from canter.networks.layers import Activation, Dense, LayerNorm, activate
from canter.stored import stored_as


class Dropout(NamedTuple):
    """Zeroes each entry with the chance `rate`, and scales the rest up to keep the mean; if it has a `key`."""

    key: jax.Array | None = None
    rate: Scalar = 0.0

    def split(self, n: int) -> list["Dropout"]:
        return [self] * n if self.key is None else [Dropout(key, self.rate) for key in jax.random.split(self.key, n)]

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.key is None:
            return x
        return x * (jax.random.uniform(self.key, x.shape, jnp.float32) >= self.rate) / (1 - self.rate)


@stored_as("norms", "project", "mix", "widen", "narrow")
class _Block(eqx.Module):
    """Self-attention and then a wide layer, each on a normalized input and added to it, over `[width, time, batch]`."""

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

    def __call__(self, x: jax.Array, visible: jax.Array, dropout: Dropout) -> jax.Array:
        of_shares, of_mixed, of_wide = dropout.split(3)
        columns = x.reshape(len(x), -1)
        query, key, value = self.project(self.norms[0](columns)).reshape(3, self.n_heads, -1, *x.shape[1:])
        scores = jnp.einsum("hdtb,hdsb->hbts", query, key) / math.sqrt(query.shape[1])
        shares = of_shares(jax.nn.softmax(jnp.where(visible[None], scores, -jnp.inf), axis=-1))
        columns += of_mixed(self.mix(jnp.einsum("hbts,hdsb->hdtb", shares, value).reshape(columns.shape)))
        columns += of_wide(self.narrow(activate(self.activation, self.widen(self.norms[1](columns)))))
        return columns.reshape(x.shape)


@stored_as("blocks", "norm", "input_norm")
class CausalTransformer(eqx.Module):
    """Tokens `[time, batch, width]` to the same. Each attends to itself, and to the earlier ones that are `valid`.

    As in GPT-2, dropout applies to the tokens, to the shares of attention, and to what each layer adds.
    """

    blocks: tuple[_Block, ...]
    norm: LayerNorm
    input_norm: LayerNorm | None

    def __init__(
        self, key: jax.Array, width: int, n_layers: int, n_heads: int, activation: Activation, input_norm: bool
    ) -> None:
        self.blocks = tuple(_Block(part, width, n_heads, activation) for part in jax.random.split(key, n_layers))
        self.norm = LayerNorm(width)
        self.input_norm = LayerNorm(width) if input_norm else None

    def __call__(self, tokens: jax.Array, valid: jax.Array, dropout: Dropout) -> jax.Array:
        earlier, itself = jnp.tri(len(valid), dtype=bool), jnp.eye(len(valid), dtype=bool)
        visible = (earlier[None] & valid.T[:, None]) | itself[None]
        of_tokens, *of_blocks = dropout.split(1 + len(self.blocks))
        x = jnp.moveaxis(tokens, -1, 0)
        x = of_tokens(_normalized(self.input_norm, x) if self.input_norm else x)
        for block, of_block in zip(self.blocks, of_blocks, strict=True):
            x = block(x, visible, of_block)
        return jnp.moveaxis(_normalized(self.norm, x), 0, -1)


def _normalized(norm: LayerNorm, x: jax.Array) -> jax.Array:
    return norm(x.reshape(len(x), -1)).reshape(x.shape)

"""Convolutions that halve an image a few times, and those that double it back."""

import itertools
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from canter.algorithms.dreamer.layers import Activate, dense, spread
from canter.algorithms.dreamer.sizes import Size
from canter.networks.images import Convolution
from canter.networks.layers import Activation, Dense
from canter.stored import stored_as

_CHANNEL_MULTIPLES = (2, 3, 4, 4)


class Pyramid(NamedTuple):
    """An image's `shape`, with its height and width on `axes`, and its channels before and after each halving."""

    shape: tuple[int, ...]
    axes: tuple[int, int]
    channels: tuple[int, ...]

    @classmethod
    def of(cls, shape: tuple[int, ...], axes: tuple[int, int], size: Size) -> "Pyramid":
        height, width = (shape[axis] for axis in axes)
        multiples = _CHANNEL_MULTIPLES[: math.ceil(math.log2(min(height, width) / 4))]
        return cls(shape, axes, (math.prod(shape) // (height * width), *(size.channels * x for x in multiples)))

    def level(self, index: int) -> tuple[int, ...]:
        """Channels, height and width. An odd side is rounded up when it is halved."""
        return self.channels[index], *(math.ceil(self.shape[axis] / 2**index) for axis in self.axes)

    @property
    def top(self) -> tuple[int, ...]:
        return self.level(len(self.channels) - 1)


def _convolution(n_in: int, n_out: int, kernel: int, stride: int) -> Convolution:
    return Convolution(spread((n_out, n_in, kernel, kernel), n_in * kernel**2), jnp.zeros(n_out, jnp.float32), stride)


@stored_as("layers")
class Downward(eqx.Module):
    """`[pixels, batch]` to `[size, batch]`, by 4x4 convolutions of stride 2."""

    layers: tuple[tuple[Convolution, Activate], ...]
    pyramid: Pyramid = eqx.field(static=True)

    def __init__(self, pyramid: Pyramid, activation: Activation) -> None:
        pairs = itertools.pairwise(pyramid.channels)
        self.pyramid = pyramid
        self.layers = tuple((_convolution(a, b, kernel=4, stride=2), Activate(b, activation)) for a, b in pairs)

    def __call__(self, pixels: jax.Array) -> jax.Array:
        x = jnp.moveaxis(pixels.reshape(*self.pyramid.shape, -1), self.pyramid.axes, (-3, -2))
        x = x.reshape(*self.pyramid.level(0), -1)
        for convolution, activate in self.layers:
            x = activate(convolution(jnp.pad(x, [(0, 0), *((1, 1 + side % 2) for side in x.shape[1:3]), (0, 0)])))
        return x.reshape(-1, x.shape[-1])


@stored_as("first", "layers")
class Upward(eqx.Module):
    """`[features, batch]` to `[pixels, batch]`, by transposed 4x4 convolutions of stride 2."""

    first: Dense
    layers: tuple[tuple[Activate, Convolution], ...]
    pyramid: Pyramid = eqx.field(static=True)

    def __init__(self, n_in: int, pyramid: Pyramid, activation: Activation) -> None:
        pairs = itertools.pairwise(pyramid.channels)
        self.pyramid = pyramid
        self.first = dense(n_in, math.prod(pyramid.top))
        # Each is a 2x2 convolution that gives a tile of four pixels.
        self.layers = tuple((Activate(b, activation), _convolution(b, 4 * a, kernel=2, stride=1)) for a, b in pairs)

    def __call__(self, features: jax.Array) -> jax.Array:
        shape, axes, _ = self.pyramid
        batch = features.shape[-1]
        x = self.first(features).reshape(*self.pyramid.top, batch)
        for index, (activate, convolution) in reversed(list(enumerate(self.layers))):
            tiles = convolution(jnp.pad(activate(x), [(0, 0), (1, 1), (1, 1), (0, 0)]))
            channels, height, width = self.pyramid.level(index)
            rows, columns = tiles.shape[1:3]
            x = tiles.reshape(channels, 2, 2, rows, columns, batch).transpose(0, 3, 1, 4, 2, 5)
            x = x.reshape(channels, 2 * rows, 2 * columns, batch)[:, 1 : height + 1, 1 : width + 1]
        x = x.reshape(*(side for axis, side in enumerate(shape) if axis not in axes), *x.shape[1:])
        return jnp.moveaxis(x, (-3, -2), axes).reshape(-1, batch)

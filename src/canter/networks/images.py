"""Convolutional encoders, chosen from an image's size."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from gymnasium import spaces
from gymnasium.spaces import Space

from canter.networks.layers import ACTIVATIONS, Activation, Architecture, LayerNorm

# Each layer's channels, kernel size and stride, by the shortest side that it needs. The first is from the Nature DQN
# paper, and the last from MinAtar's.
_CONVOLUTIONS = {36: ((32, 8, 4), (64, 4, 2), (64, 3, 1)), 16: ((16, 4, 2), (32, 3, 2)), 5: ((16, 3, 1),)}


def image_axes(leaf: Space) -> tuple[int, int] | None:
    """Which axes of a Box are height and width; all others are channels. None if it is not an image.

    Two axes are an image only if they hold bytes, since a table of real numbers has the same shape.
    """
    if not isinstance(leaf, spaces.Box | spaces.MultiBinary) or not 2 <= len(shape := leaf.shape) <= 4:
        return None
    if len(shape) == 2 and (leaf.dtype != "uint8" or min(shape) < 16):
        return None
    first = max(range(len(shape) - 1), key=lambda axis: min(shape[axis : axis + 2]))
    return (first, first + 1) if min(shape[first : first + 2]) >= min(_CONVOLUTIONS) else None


class Convolution(eqx.Module):
    """`[batch, height, width, channels]` to the same, with no padding."""

    weight: jax.Array
    bias: jax.Array
    stride: int = eqx.field(static=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        layout = ("NHWC", "HWIO", "NHWC")
        strides = (self.stride, self.stride)
        y = jax.lax.conv_general_dilated(x, self.weight, strides, "VALID", dimension_numbers=layout)
        return y + self.bias[None, None, None]


class ImageEncoder(eqx.Module):
    """A batch of images, `[batch, *space.shape]` as real numbers, to `[batch, size]`."""

    layers: tuple[Convolution, ...]
    norms: tuple[LayerNorm, ...]
    axes: tuple[int, int] = eqx.field(static=True)
    activation: Activation = eqx.field(static=True)
    size: int = eqx.field(static=True)

    def __init__(
        self, key: jax.Array, shape: tuple[int, ...], axes: tuple[int, int], architecture: Architecture
    ) -> None:
        sides = [shape[axis] for axis in axes]
        channels, layers = math.prod(shape) // math.prod(sides), []
        plan = next(plan for least, plan in _CONVOLUTIONS.items() if min(sides) >= least)
        for layer_key, (n_out, kernel, stride) in zip(jax.random.split(key, len(plan)), plan, strict=True):
            weight = jax.nn.initializers.he_normal()(layer_key, (kernel, kernel, channels, n_out), jnp.float32)
            layers.append(Convolution(weight, jnp.zeros(n_out, jnp.float32), stride))
            sides, channels = [(side - kernel) // stride + 1 for side in sides], n_out
        self.layers, self.axes, self.activation = tuple(layers), axes, architecture.activation
        self.norms = tuple(LayerNorm(n_out) for n_out, _, _ in plan) if architecture.layer_norm else ()
        self.size = math.prod(sides) * channels

    def __call__(self, images: jax.Array) -> jax.Array:
        x = jnp.moveaxis(images, [axis + 1 for axis in self.axes], (1, 2))
        x = x.reshape(*x.shape[:3], -1)
        for index, layer in enumerate(self.layers):
            x = layer(x)
            if self.norms:
                x = self.norms[index](x.reshape(-1, x.shape[-1]).T).T.reshape(x.shape)
            x = ACTIVATIONS[self.activation](x)
        return x.reshape(len(x), self.size)

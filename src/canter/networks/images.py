"""Convolutional encoders, chosen from an image's size."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from gymnasium import spaces
from gymnasium.spaces import Space

from canter.networks.layers import Activation, Architecture, Dense, LayerNorm, activate
from canter.stored import stored_as

LARGE_IMAGE = 36
# Each layer's channels, kernel size and stride, by the shortest side that it needs. The first is from the Nature DQN
# paper, and the last from MinAtar's.
_CONVOLUTIONS = {LARGE_IMAGE: ((32, 8, 4), (64, 4, 2), (64, 3, 1)), 16: ((16, 4, 2), (32, 4, 2)), 5: ((16, 3, 1),)}


def image_axes(leaf: Space) -> tuple[int, int] | None:
    """Which axes of a space are height and width; all others are channels. None if it is not an image.

    Two axes are an image only if they hold bytes or bits, since a table of real numbers has the same shape.
    """
    if not isinstance(leaf, spaces.Box | spaces.MultiBinary) or not 2 <= len(shape := leaf.shape) <= 4:
        return None
    if len(shape) == 2 and (leaf.dtype not in ("uint8", "int8", "bool") or min(shape) < 16):
        return None
    # A board may have more channels than rows, as [12, 8, 8] has, and is then told by being square.
    first = max(range(len(shape) - 1), key=lambda axis: (min(shape[axis : axis + 2]), shape[axis] == shape[axis + 1]))
    return (first, first + 1) if min(shape[first : first + 2]) >= min(_CONVOLUTIONS) else None


@stored_as("weight", "bias")
class Convolution(eqx.Module):
    """`[channels, height, width, batch]` to the same, with no padding.

    `weight` is `[outputs, channels, kernel, kernel]`, and the kernel's size a multiple of `stride`. It is one matrix
    product over patches, since inside a loop the gradient of XLA's own convolution is far slower on a CPU.
    """

    weight: jax.Array
    bias: jax.Array
    stride: int = eqx.field(static=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        channels, height, width, batch = x.shape
        stride = self.stride
        n_out = len(self.weight)
        reach = self.weight.shape[-1] // stride
        height, width = height // stride, width // stride
        # With each tile of stride by stride pixels folded into the channels, a patch is a few slices without a stride.
        tiles = x[:, : height * stride, : width * stride].reshape(channels, height, stride, width, stride, batch)
        tiles = tiles.transpose(2, 4, 0, 1, 3, 5).reshape(-1, height, width, batch)
        weight = self.weight.reshape(n_out, channels, reach, stride, reach, stride).transpose(0, 2, 4, 3, 5, 1)
        height, width = height - reach + 1, width - reach + 1
        patches = jnp.concatenate([tiles[:, i : i + height, j : j + width] for i in range(reach) for j in range(reach)])
        columns = Dense(weight.reshape(n_out, -1), self.bias)(patches.reshape(len(patches), -1))
        return columns.reshape(n_out, height, width, batch)


@stored_as("layers", "norms")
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
        channels = math.prod(shape) // math.prod(sides)
        layers = []
        plan = next(plan for least, plan in _CONVOLUTIONS.items() if min(sides) >= least)
        for layer_key, (n_out, kernel, stride) in zip(jax.random.split(key, len(plan)), plan, strict=True):
            normal = jax.random.normal(layer_key, (n_out, channels, kernel, kernel), jnp.float32)
            layers.append(Convolution(normal * math.sqrt(2 / normal[0].size), jnp.zeros(n_out, jnp.float32), stride))
            sides = [(side - kernel) // stride + 1 for side in sides]
            channels = n_out
        self.layers = tuple(layers)
        self.axes = axes
        self.activation = architecture.activation
        self.norms = tuple(LayerNorm(n_out) for n_out, _, _ in plan) if architecture.layer_norm else ()
        self.size = math.prod(sides) * channels

    def __call__(self, images: jax.Array) -> jax.Array:
        x = jnp.moveaxis(images, [*(axis + 1 for axis in self.axes), 0], (-3, -2, -1))
        x = x.reshape(-1, *x.shape[-3:])
        for index, layer in enumerate(self.layers):
            x = layer(x)
            if self.norms:
                x = self.norms[index](x.reshape(len(x), -1)).reshape(x.shape)
            x = activate(self.activation, x)
        return x.reshape(self.size, -1).T

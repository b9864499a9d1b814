import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from canter.networks import Architecture
from canter.networks.encoders import SpaceEncoder
from canter.networks.images import Convolution, image_axes
from canter.steps import Spec


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def windows(x, kernel, stride):
    """Each output position, and the part of `[channels, height, width]` that it sees."""
    rows, columns = ((side - kernel) // stride + 1 for side in x.shape[1:])
    for i, j in np.ndindex(rows, columns):
        yield i, j, np.s_[:, i * stride : i * stride + kernel, j * stride : j * stride + kernel]


def convolve(x, layer):
    weight = np.asarray(layer.weight, np.float64)
    parts = list(windows(x, weight.shape[-1], layer.stride))
    y = np.zeros((len(weight), parts[-1][0] + 1, parts[-1][1] + 1))
    for i, j, part in parts:
        y[:, i, j] = (weight * x[part]).sum(axis=(1, 2, 3)) + layer.bias
    return y


def features(image, encoder):
    for index, layer in enumerate(encoder.layers):
        image = convolve(image, layer)
        if encoder.norms:
            scale, shift = (np.asarray(x)[:, None, None] for x in jax.tree.leaves(encoder.norms[index]))
            image = (image - image.mean(axis=0)) / np.sqrt(image.var(axis=0) + 1e-6) * scale + shift
        image = np.maximum(image, 0)
    return image.ravel()


def encoder_for(space, **options):
    """With NumPy's numbers in every weight, so that biases and norms count too."""
    spec, rng = Spec(space, spaces.Discrete(2)), np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: SpaceEncoder(jax.random.key(0), spec, Architecture((), "relu", **options)))
    return jax.tree.map(lambda x: rng.normal(0, x.size**-0.25, x.shape).astype(np.float32), shapes)


@pytest.mark.parametrize(
    ("space", "axes"),
    [
        (pixels(4, 84, 84), (1, 2)),
        (pixels(210, 160, 3), (0, 1)),
        (pixels(4, 96, 96, 3), (1, 2)),
        (pixels(4, 3, 64, 48), (2, 3)),
        (pixels(84, 84), (0, 1)),
        (pixels(10, 10, 10), (0, 1)),
        (spaces.Box(0, 1, (12, 8, 8)), (1, 2)),
        (spaces.MultiBinary([8, 8, 12]), (0, 1)),
        (spaces.MultiBinary([20, 20]), (0, 1)),
        (spaces.Box(0, 1, (20, 20), bool), (0, 1)),
        (spaces.Box(0, 1, (20, 20)), None),
        (pixels(4, 128), None),
        (pixels(3, 3, 2), None),
        (pixels(128), None),
        (spaces.MultiDiscrete(np.full((8, 8, 2), 3)), None),
    ],
)
def test_height_and_width_are_found_from_the_shape(space, axes):
    assert image_axes(space) == axes


@pytest.mark.parametrize(
    ("space", "as_planes", "layer_norm"),
    [
        (pixels(4, 38, 45), lambda x: x / 255, False),
        (pixels(16, 21, 3), lambda x: x.transpose(2, 0, 1) / 255, True),
        (pixels(19, 16), lambda x: x[None] / 255, False),
        (pixels(2, 7, 6, 3), lambda x: x.transpose(0, 3, 1, 2).reshape(6, 7, 6) / 255, False),
        (spaces.MultiBinary([5, 6, 2]), lambda x: x.transpose(2, 0, 1), False),
        (spaces.Box(-3, 3, (2, 5, 5)), lambda x: x, False),
    ],
    ids=["channels first", "channels last", "grey", "stacked colour", "bits", "reals"],
)
def test_features_equal_a_plain_loop(space, as_planes, layer_norm):
    space.seed(0)
    encoder, images = encoder_for(space, layer_norm=layer_norm), np.array([space.sample() for _ in range(6)])
    found = jax.jit(SpaceEncoder.__call__)(encoder, encoder.spec.encode_observation(images.reshape(2, 3, *space.shape)))
    expected = [features(as_planes(image.astype(np.float64)), encoder.images[0]) for image in images]
    assert found.shape == (2, 3, encoder.size) and np.count_nonzero(expected)
    np.testing.assert_allclose(found.reshape(6, -1), expected, rtol=1e-4, atol=1e-4)


def test_an_image_inside_a_dict_is_joined_with_the_rest():
    space = spaces.Dict(speed=spaces.Box(-1, 1, (2,)), camera=pixels(3, 6, 6), gear=spaces.Discrete(3), seed=0)
    encoder, obs = encoder_for(space), space.sample()
    expected = [*features(obs["camera"] / 255, encoder.images[0]), *np.eye(3)[obs["gear"]], *obs["speed"]]
    found = jax.jit(SpaceEncoder.__call__)(encoder, encoder.spec.encode_observation(obs))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_atari_gets_the_network_of_the_nature_paper_unless_the_encoder_is_flat():
    encoder = encoder_for(pixels(4, 84, 84))
    layers = [(layer.weight.shape, layer.stride) for layer in encoder.images[0].layers]
    assert layers == [((32, 4, 8, 8), 4), ((64, 32, 4, 4), 2), ((64, 64, 3, 3), 1)] and encoder.size == 3136
    assert encoder_for(pixels(4, 84, 84), encoder="flat").size == 4 * 84 * 84


def test_gradients_equal_a_plain_loop():
    rng = np.random.default_rng(0)
    x, weight, cotangent = (rng.normal(size=shape) for shape in ((2, 9, 11, 3), (5, 2, 4, 4), (5, 3, 4, 3)))
    of_x, of_weight = np.zeros_like(x), np.zeros_like(weight)
    for n in range(3):
        for i, j, part in windows(x[..., n], 4, 2):
            of_x[..., n][part] += np.tensordot(cotangent[:, i, j, n], weight, 1)
            of_weight += np.multiply.outer(cotangent[:, i, j, n], x[..., n][part])
    layer = Convolution(jnp.asarray(weight), jnp.zeros(5), 2)
    found, found_of_x = jax.jit(jax.grad(lambda layer, x: (layer(x) * cotangent).sum(), (0, 1)))(layer, jnp.asarray(x))
    np.testing.assert_allclose(found_of_x, of_x, atol=1e-4)
    np.testing.assert_allclose(found.weight, of_weight, atol=1e-4)
    np.testing.assert_allclose(found.bias, cotangent.sum(axis=(1, 2, 3)), atol=1e-4)

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from canter.networks import MLP, Architecture


@pytest.mark.parametrize(
    ("activation", "width", "layer_norm"), [("tanh", 5, False), ("relu", 130, False), ("relu", 7, True)]
)
def test_outputs_and_gradients_equal_a_plain_networks(activation, width, layer_norm):
    def plain(mlp, x):
        for index, layer in enumerate(mlp.layers[:-1]):
            x = x @ layer.weight.T + layer.bias
            if layer_norm:
                x = jax.nn.standardize(x, epsilon=1e-6) * mlp.norms[index].scale + mlp.norms[index].shift
            x = getattr(jax.nn, activation)(x)
        return x @ mlp.layers[-1].weight.T + mlp.layers[-1].bias

    mlp = MLP(jax.random.key(0), 3, 2, Architecture((width, width), activation, layer_norm=layer_norm))
    x = jax.random.normal(jax.random.key(1), (4, 6, 3))
    expected, found = (
        jax.value_and_grad(lambda pair, f=f: jnp.sin(f(*pair)).sum())((mlp, x)) for f in (plain, MLP.__call__)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


def test_orthogonal_layers_have_their_gains_and_no_bias():
    mlp = MLP(jax.random.key(0), 3, 2, Architecture((8, 8), "tanh", orthogonal=True), gain=0.01)
    for layer, gain in zip(mlp.layers, [2**0.5, 2**0.5, 0.01], strict=True):
        np.testing.assert_allclose(np.linalg.svd(layer.weight, compute_uv=False), gain, rtol=1e-5)
        assert not layer.bias.any()


def test_other_layers_are_uniform_within_one_over_root_fan_in():
    (layer,) = MLP(jax.random.key(0), 100, 400, Architecture((), "relu")).layers
    for values in (layer.weight, layer.bias):
        assert np.quantile(values, [0, 0.5, 1]) == pytest.approx([-0.1, 0, 0.1], abs=0.015)

"""The fused MLP against a float64 one whose gradients are written out."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from canter.kernels.xla import loading
from canter.kernels.xla.one_core import on_one_core
from canter.networks import fused
from canter.networks.layers import MLP, Architecture
from canter.training.backend import fastest_for, jit_for
from tests.support import run_python, slow

pytestmark = pytest.mark.skipif(not loading.vector_lanes(), reason="this CPU gets the plain version")
FUNCTIONS = {"tanh": (np.tanh, lambda y: 1 - y * y), "relu": (lambda x: np.maximum(x, 0), lambda y: y > 0)}


def drawn(seed, rows, sizes):
    rng = np.random.default_rng(seed)
    layers = [(rng.normal(size=(b, a)) / a**0.5, rng.normal(size=b)) for a, b in itertools.pairwise(sizes)]
    arrays = rng.normal(size=(rows, sizes[-1])), rng.normal(size=(rows, sizes[0])), *itertools.chain(*layers)
    return [np.float32(x) for x in arrays]


def reference(activation, *arrays):
    """The output, then the gradients of its product with `dy`."""
    (dy, x, *parameters), (function, slope) = (x.astype(np.float64) for x in arrays), FUNCTIONS[activation]
    inputs, gradients = [x], []
    for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
        y = inputs[-1] @ weight.T + bias
        inputs.append(function(y))
    for layer in reversed(range(len(parameters) // 2)):
        gradients[:0] = dy.T @ inputs[layer], dy.sum(axis=0)
        dy = dy @ parameters[2 * layer] * (slope(inputs[layer]) if layer else 1)
    return y, dy, *gradients


def both_ways(activation, dy, *arguments):
    y, pull_back = jax.vjp(functools.partial(fused.fused_mlp, activation), *arguments)
    return y, *pull_back(dy)


def assert_close(found, expected):
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_allclose(x, y, rtol=0, atol=4e-6 * max(1, np.abs(y).max()))


@pytest.fixture(params=[8, slow(16)])
def lanes(request, monkeypatch):
    """LLVM splits vectors that are wider than this CPU's."""
    monkeypatch.setattr(fused, "vector_lanes", lambda: request.param)


@pytest.mark.usefixtures("lanes")
@pytest.mark.parametrize("activation", FUNCTIONS)
def test_awkward_sizes_match_float64_and_repeat_bit_for_bit(activation):
    rng = np.random.default_rng(0)
    for seed, rows in enumerate([1, 2, 3, 5, 7, 8, 13, 95, 96, 97, 193, 256]):
        sizes = rng.choice([1, 2, 5, 6, 7, 8, 9, 15, 17, 31, 33, 64, 70, 129], rng.integers(2, 6))
        arrays, run = drawn(seed, rows, sizes), jax.jit(functools.partial(both_ways, activation))
        assert_close(found := run(*arrays), reference(activation, *arrays))
        assert [np.asarray(x).tobytes() for x in found] == [np.asarray(x).tobytes() for x in run(*arrays)]
        np.testing.assert_array_equal(fused.fused_mlp(activation, *arrays[1:]), found[0])


@pytest.mark.parametrize("n_out", [2, 11])
def test_a_row_s_output_does_not_depend_on_its_batch(n_out):
    _, x, *parameters = drawn(0, 107, [5, 40, 64, n_out])
    whole = fused.fused_mlp("tanh", x, *parameters)
    for rows in (slice(0, 1), slice(100, 107), slice(50, 54)):
        np.testing.assert_array_equal(fused.fused_mlp("tanh", x[rows], *parameters), whole[rows])


@pytest.mark.parametrize("wanted", [(0,), (1, 4)])
def test_gradients_of_only_some_arguments(wanted):
    dy, *arguments = drawn(1, 100, [3, 20, 2])
    found = jax.grad(lambda *given: (fused.fused_mlp("relu", *given) * dy).sum(), wanted)(*arguments)
    assert_close(found, [reference("relu", dy, *arguments)[1 + place] for place in wanted])


def test_tanh_is_accurate_from_tiny_to_infinite():
    x = np.float32([0, *np.geomspace(1e-30, 30, 3000), 1e30, np.inf])
    x, one, zero = np.concatenate([x, -x])[:, None], np.ones((1, 1), np.float32), np.zeros(1, np.float32)
    found = fused.fused_mlp("tanh", x, one, zero, one, zero)
    np.testing.assert_allclose(found, np.tanh(x.astype(np.float64)), rtol=5e-7)
    assert np.abs(found).max() <= 1


@pytest.mark.parametrize("activation", FUNCTIONS)
def test_nan_reaches_its_own_row_and_no_other(activation):
    _, x, *parameters = drawn(2, 9, [3, 20, 20, 7])
    x[4, 1] = np.nan
    assert np.isnan(fused.fused_mlp(activation, x, *parameters)).sum(axis=1).tolist() == [0, 0, 0, 0, 7, 0, 0, 0, 0]


@pytest.mark.parametrize("axes", [(0, 0, 0, 0, 0, 0), (0, None, 0, 0, 0, 0), (0, 0, None, None, None, None)])
def test_under_vmap(axes):
    members = [drawn(seed, 99, [3, 9, 2]) for seed in range(3)]
    members = [[x if axis == 0 else first for x, first, axis in zip(m, members[0], axes, strict=True)] for m in members]
    given = [np.stack(x) if axis == 0 else x[0] for *x, axis in zip(*members, axes, strict=True)]
    found = jax.jit(jax.vmap(functools.partial(both_ways, "tanh"), axes))(*given)
    for place, member in enumerate(members):
        assert_close([x[place] for x in found], reference("tanh", *member))


def test_second_derivatives_match_differences_in_float64():
    dy, x, *parameters = drawn(3, 6, [3, 9, 2])
    found = jax.jit(jax.grad(lambda x: both_ways("tanh", dy, x, *parameters)[1].sum()))(x)
    for column, step in enumerate(1e-6 * np.eye(3)):
        above, below = (reference("tanh", dy, x + s, *parameters)[1].sum(axis=1) for s in (step, -step))
        np.testing.assert_allclose(found[:, column], (above - below) / 2e-6, atol=1e-5)


def test_only_a_program_for_one_core_has_kernels_and_only_where_they_fit():
    cpu, x = jax.devices("cpu")[0], jnp.ones((4, 3))

    def has_kernel(device, x=x, **options):
        shape = Architecture(**{"hidden_sizes": (8,), "activation": "relu"} | options)
        mlp = jax.eval_shape(lambda: MLP(jax.random.key(0), 3, 2, shape))
        return "canter_mlp" in jit_for(device, lambda mlp, x: mlp(x)).lower(mlp, np.asarray(x)).as_text()

    one_core = fastest_for(cpu, 0)
    assert has_kernel(one_core)
    assert not has_kernel(cpu)
    assert not any(
        has_kernel(one_core, **x) for x in ({"layer_norm": True}, {"activation": "elu"}, {"x": np.ones((4, 3), "f2")})
    )
    with on_one_core(True), pytest.raises(TypeError, match="contracting dimensions"):
        MLP(jax.random.key(0), 5, 2, Architecture((8,), "relu"))(x)


@pytest.mark.extended
def test_damaged_machine_code_in_the_cache_is_made_again(tmp_path):
    code = f"""
import jax, numpy as np
from canter.networks.fused import fused_mlp
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
print(fused_mlp("relu", *map(np.float32, ([[2, -1]], [[1, 1], [-1, 1]], [2, 0], [[5, 7]], [1]))).item())
"""
    assert run_python(code) == "16.0\n"
    (path,) = tmp_path.glob("canter-kernel-*")
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    assert run_python(code) == "16.0\n"
    assert path.read_bytes() == whole

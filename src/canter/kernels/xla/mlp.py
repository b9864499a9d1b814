"""A whole multilayer perceptron as one call forward and one backward, a block of rows at a time.

Every buffer is float32, and may have leading axes for a stack of networks. A weight is `[n_out, n_in]`.

- transposes: the weights, to all their transposes in one vector.
- forward: that vector or an empty one, `x`, and each layer's weight and bias, to scratch for the transposes if they
  were not given, and each layer's outputs. Those that are not wanted have `BLOCK` rows.
- backward: the gradient of the last outputs, and each layer's inputs and weight, to scratch `[2 * BLOCK + 1, widest]`,
  the gradient of `x`, which has no columns if it is not wanted, and optionally those of each weight and bias.
"""

import functools
from typing import Any

from canter.kernels.xla.ffi import Buffer, Buffers, define_handler
from canter.kernels.xla.ir import FLOAT, POINTER, Function, Module, Value, Variable
from canter.kernels.xla.matrices import Finish, Product, define_matrix_functions, narrow_layer, transpose

_NARROW = 6
BLOCK = 96
"""Rows that go through all layers together, and meanwhile stay in the nearest cache."""

# tanh(x) = x * P(x**2) / Q(x**2), within 4e-7 of its value, up to where it rounds to 1. The coefficients are Eigen's.
_TANH_P = (1.394553628e-8, 2.102733560e-5, 3.520756727e-3, 1.340216100e-1, 1)
_TANH_Q = (8.015776984e-7, 3.326951409e-4, 2.597254514e-2, 4.673548340e-1, 1)
_TANH_LIMIT = 8.017733574


def _tanh(x: Value) -> Value:
    x = x.at_most(_TANH_LIMIT).at_least(-_TANH_LIMIT)
    square = x * x
    p, q = (functools.reduce(lambda y, c: y.times_plus(square, c), rest, x.like(c)) for c, *rest in (_TANH_P, _TANH_Q))
    return x * p / q


ACTIVATIONS: dict[str, list[Finish]] = {
    "tanh": [lambda x, _: _tanh(x), lambda dy, y: dy * (dy.like(1) - y() * y())],
    "relu": [lambda x, _: x.at_least(0), lambda dy, y: (y() > 0).choose(dy, 0)],
}
"""Each function, and its input's gradient from its output's gradient and its output."""
_ACTIVATE, _GO_BACK = 1, 2


def define_mlp(module: Module, activation: str, lanes: int) -> None:
    define_matrix_functions(module, lanes, ACTIVATIONS[activation])
    define_handler(module, "transposes", _transposes)
    define_handler(module, "forward", _forward)
    define_handler(module, "backward", _backward)


def _matrix(buffer: Buffer, network: Value, row: Any = 0) -> Value:
    return buffer.data + (network * buffer.size(-2) + row) * buffer.size(-1)


def _vector(buffer: Buffer, network: Value) -> Value:
    return buffer.data + network * buffer.size(-1)


def _transposes(code: Function, weights: Buffers, results: Buffers) -> None:
    _transpose_all(code, results.at(0), weights, 0, 1)


def _transpose_all(code: Function, out: Buffer, weights: Buffers, first: int, step: int) -> None:
    place = Variable(out.data)
    for network in code.range(0, out.n_entries(without_last=1)):
        for index in code.range(first, weights.length, step):
            weight = weights.at(index)
            transpose(place.value, _matrix(weight, network), weight.size(-2), weight.size(-1))
            place.value += weight.size(-2) * weight.size(-1)


def _forward(code: Function, arguments: Buffers, results: Buffers) -> None:
    given, x, scratch, n_layers = arguments.at(0), arguments.at(1), results.at(0), results.length - 1
    with code.when(needs_transposes := scratch.size(-1) > 0):
        _transpose_all(code, scratch, arguments, 2, 2)
    transposes = Buffer(needs_transposes.choose(scratch.address, given.address))
    n_rows, last = x.size(-2), arguments.at(n_layers * 2)
    is_narrow = last.size(-2) < _NARROW
    for network in code.range(0, x.n_entries(without_last=2)):
        for row in code.range(0, n_rows, BLOCK):
            rows, inputs = (n_rows - row).at_most(BLOCK), Variable(_matrix(x, network, row))
            transposed = Variable(_vector(transposes, network))
            for layer in code.range(0, is_narrow.choose(n_layers - 1, n_layers)):
                weight, bias, kept = arguments.at(layer * 2 + 2), arguments.at(layer * 2 + 3), results.at(layer + 1)
                n_out, n_in = weight.size(-2), weight.size(-1)
                outputs = _matrix(kept, network, kept.size(-2).equals(n_rows).choose(row, 0))
                finish = (layer < n_layers - 1).choose(layer.like(_ACTIVATE), 0)
                operands = _vector(bias, network), 0, inputs.value, n_in, transposed.value
                Product(outputs, *operands, rows, n_in, n_out, finish).compute()
                inputs.value = outputs
                transposed.value += n_in * n_out
            with code.when(is_narrow):
                y, bias = _matrix(results.at(n_layers), network, row), arguments.at(n_layers * 2 + 1)
                sizes = rows, last.size(-1), last.size(-2)
                narrow_layer(y, _vector(bias, network), inputs.value, _matrix(last, network), *sizes)


def _backward(code: Function, arguments: Buffers, results: Buffers) -> None:
    dy, scratch, dx, n_layers = arguments.at(0), results.at(0).data, results.at(1), arguments.length / 2
    n_rows, widest = dy.size(-2), results.at(0).size(-1)
    one, zeros = code.emit(POINTER, "alloca float"), scratch + widest * (2 * BLOCK)
    one.store(code.constant(FLOAT, 1))
    for index in code.range(0, widest):
        (zeros + index).store(code.constant(FLOAT, 0))

    def accumulate(total: Value, is_first: Value, *rest: Any) -> None:
        start = is_first.choose(zeros, total), is_first.choose(widest.like(0), rest[-1])
        Product(total, *start, *rest).compute(is_transposed=True)

    for network in code.range(0, dy.n_entries(without_last=2)):
        for row in code.range(0, n_rows, BLOCK):
            rows, gradient = (n_rows - row).at_most(BLOCK), Variable(_matrix(dy, network, row))
            for done in code.range(0, n_layers):
                layer, dz = n_layers - 1 - done, gradient.value
                inputs, weight = _matrix(arguments.at(layer * 2 + 1), network, row), arguments.at(layer * 2 + 2)
                n_out, n_in, is_inner = weight.size(-2), weight.size(-1), layer > 0
                with code.when(results.length > 2):
                    dweight, dbias = results.at(layer * 2 + 2), results.at(layer * 2 + 3)
                    accumulate(_matrix(dweight, network), row < 1, dz, n_out, inputs, n_out, rows, n_in)
                    accumulate(_vector(dbias, network), row < 1, one, 0, dz, 1, rows, n_out)
                spare = scratch + dz.equals(scratch).choose(widest * BLOCK, 0)
                gradient.value = out = is_inner.choose(spare, _matrix(dx, network, row))
                columns = is_inner.choose(n_in, dx.size(-1))
                finish = is_inner.choose(layer.like(_GO_BACK), 0)
                Product(
                    out, zeros, 0, dz, n_out, _matrix(weight, network), rows, n_out, columns, finish, inputs
                ).compute()

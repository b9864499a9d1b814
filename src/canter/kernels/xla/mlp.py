"""A whole multilayer perceptron as one call forward and one backward, a block of rows at a time.

Every buffer is float32, and may have leading axes for a stack of networks. A weight is `[n_out, n_in]`.

- forward: `x`, and each layer's weight and bias, to scratch as large as all the weights, and each layer's outputs.
  Outputs that are not wanted have `BLOCK` rows.
- backward: the gradient of the last outputs, and each layer's inputs and weight, to scratch `[2 * BLOCK + 1, widest]`,
  the gradient of `x`, which has no columns if it is not wanted, and optionally those of each weight and bias.
"""

import functools
from collections.abc import Callable
from typing import Any

from canter.kernels.xla.ffi import Buffer, Buffers, define_handler
from canter.kernels.xla.ir import FLOAT, POINTER, Function, Module, Value, Variable, vector
from canter.kernels.xla.matrices import Matrix, define_matrix_functions, first_lanes, multiply_add, transpose

BLOCK = 48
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


ACTIVATIONS: dict[str, tuple[Callable[[Value], Value], Callable[[Value, Value], Value]]] = {
    "tanh": (_tanh, lambda dy, y: dy * (y.like(1) - y * y)),
    "relu": (lambda x: x.at_least(0), lambda dy, y: (y > 0).choose(dy, 0)),
}
"""Each function, and its input's gradient from its output's gradient and its output."""


def define_mlp(module: Module, activation: str, lanes: int) -> None:
    function, gradient = ACTIVATIONS[activation]
    define_matrix_functions(module, lanes)
    define_handler(module, "forward", functools.partial(_forward, functools.partial(_map, lanes, function)))
    define_handler(module, "backward", functools.partial(_backward, lanes, functools.partial(_map, lanes, gradient)))


def _map(lanes: int, function: Callable[..., Value], count: Value, *arrays: Value) -> None:
    """Replace the first array by `function` of all."""

    def apply(index: Value, mask: Value | None) -> None:
        (arrays[0] + index).store(function(*((x + index).load(vector(lanes), mask) for x in arrays)), mask)

    position = Variable(count.like(0))
    for index in count.code.advance(position, count - (lanes - 1), lanes):
        apply(index, None)
    for index in count.code.advance(position, count, lanes):
        apply(index, first_lanes(count - index, lanes))


def _matrix(buffer: Buffer, network: Value, row: Any = 0) -> Value:
    return buffer.data + (network * buffer.size(-2) + row) * buffer.size(-1)


def _vector(buffer: Buffer, network: Value) -> Value:
    return buffer.data + network * buffer.size(-1)


def _forward(activate: Callable[..., None], code: Function, arguments: Buffers, results: Buffers) -> None:
    x, scratch, n_layers = arguments.at(0), results.at(0).data, results.length - 1
    n_rows = x.size(-2)
    for network in code.range(0, x.count(without_last=2)):
        transposed = Variable(scratch)
        for layer in code.range(0, n_layers):
            weight = arguments.at(layer * 2 + 1)
            transpose(transposed.value, _matrix(weight, network), weight.size(-2), weight.size(-1))
            transposed.value += weight.size(-2) * weight.size(-1)
        for row in code.range(0, n_rows, BLOCK):
            rows, inputs = (n_rows - row).at_most(BLOCK), Variable(_matrix(x, network, row))
            transposed.value = scratch
            for layer in code.range(0, n_layers):
                weight, bias, kept = arguments.at(layer * 2 + 1), arguments.at(layer * 2 + 2), results.at(layer + 1)
                n_out, n_in = weight.size(-2), weight.size(-1)
                outputs = _matrix(kept, network, kept.size(-2).equals(n_rows).choose(row, 0))
                start = Matrix(_vector(bias, network), 0)
                multiply_add(outputs, start, Matrix(inputs.value, n_in), transposed.value, rows, n_in, n_out)
                with code.when(layer < n_layers - 1):
                    activate(rows * n_out, outputs)
                inputs.value = outputs
                transposed.value += n_in * n_out


def _backward(lanes: int, through: Callable[..., None], code: Function, arguments: Buffers, results: Buffers) -> None:
    dy, scratch, dx, n_layers = arguments.at(0), results.at(0).data, results.at(1), arguments.length / 2
    n_rows, widest = dy.size(-2), results.at(0).size(-1)
    one, zeros = code.emit(POINTER, "alloca float"), scratch + widest * (2 * BLOCK)
    one.store(code.constant(FLOAT, 1))
    _map(lanes, lambda x: x.like(0), widest, zeros)

    def accumulate(total: Value, is_first: Value, left: Matrix, right: Value, *sizes: Any) -> None:
        start = Matrix(is_first.choose(zeros, total), is_first.choose(widest.like(0), sizes[-1]))
        multiply_add(total, start, left, right, *sizes)

    for network in code.range(0, dy.count(without_last=2)):
        for row in code.range(0, n_rows, BLOCK):
            rows, gradient = (n_rows - row).at_most(BLOCK), Variable(_matrix(dy, network, row))
            for done in code.range(0, n_layers):
                layer, dz = n_layers - 1 - done, gradient.value
                inputs, weight = _matrix(arguments.at(layer * 2 + 1), network, row), arguments.at(layer * 2 + 2)
                n_out, n_in, is_inner = weight.size(-2), weight.size(-1), layer > 0
                with code.when(results.length > 2):
                    dweight, dbias = results.at(layer * 2 + 2), results.at(layer * 2 + 3)
                    accumulate(_matrix(dweight, network), row < 1, Matrix(dz, 1, n_out), inputs, n_out, rows, n_in)
                    accumulate(_vector(dbias, network), row < 1, Matrix(one, 0, 0), dz, 1, rows, n_out)
                spare = scratch + dz.equals(scratch).choose(widest * BLOCK, 0)
                gradient.value = out = is_inner.choose(spare, _matrix(dx, network, row))
                columns = is_inner.choose(n_in, dx.size(-1))
                multiply_add(out, Matrix(zeros, 0), Matrix(dz, n_out), _matrix(weight, network), rows, n_out, columns)
                with code.when(is_inner):
                    through(rows * n_in, out, inputs)

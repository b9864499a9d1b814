"""Products and transposes of small float32 matrices, in tiles that fit a CPU's vector registers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from canter.kernels.xla.ir import FLOAT, INT, POINTER, Function, Module, Value, Variable, vector

# For each height of tile, its widths in vectors. Eight sums or more at a time hide a multiplication's latency.
_TILES = {6: (2,), 4: (2,), 2: (4, 2), 1: (8, 2)}
_SQUARE = 8

Finish = Callable[[Value, Callable[[], Value]], Value]
"""From a vector of a product's entries, and a way to load those of `other` in the same place, to what is stored."""


class Matrix(NamedTuple):
    """Entry `[i, j]` is `i * down + j * across` floats from `data`."""

    data: Value
    down: Any
    across: Any = 1

    def at(self, row: Value, column: Value) -> Value:
        return self.data + (row * self.down + column * self.across)


class Product(NamedTuple):
    """`out = start + left @ right`, where `left` is `[rows, inner]`. `start` may be `out`.

    `out`, `right` and `other` are contiguous. The rows of `start` and `left` lie `start_stride` and `left_stride`
    floats apart, or the columns of `left` if it is transposed. `finish` numbers a `Finish` from 1, and is 0 for none.
    Every entry is summed in the order of `inner`, so its value depends on neither the tile nor the other rows.
    """

    out: Any
    start: Any
    start_stride: Any
    left: Any
    left_stride: Any
    right: Any
    rows: Any
    inner: Any
    columns: Any
    finish: Any = 0
    other: Any = 0

    def compute(self, is_transposed: bool = False) -> None:
        self.out.code.call("transposed_product" if is_transposed else "product", *self)


def transpose(out: Value, matrix: Value, rows: Value, columns: Value) -> None:
    out.code.call("transpose", out, matrix, rows, columns)


def narrow_layer(out: Value, bias: Value, x: Value, weight: Value, rows: Value, n_in: Value, n_out: Value) -> None:
    """`out = bias + x @ weight.T`, for too few outputs to fill a vector, which then runs along the inputs."""
    out.code.call("narrow_layer", out, bias, x, weight, rows, n_in, n_out)


def define_matrix_functions(module: Module, lanes: int, finishes: list[Finish]) -> None:
    kinds = [POINTER if name in ("out", "start", "left", "right", "other") else INT for name in Product._fields]
    module.define("product", kinds, functools.partial(_product, lanes, False, finishes))
    module.define("transposed_product", kinds, functools.partial(_product, lanes, True, []))
    module.define("narrow_layer", [POINTER] * 4 + [INT] * 3, functools.partial(_narrow_layer, lanes))
    module.define("transpose", [POINTER, POINTER, INT, INT], _transpose)


def _product(lanes: int, is_transposed: bool, finishes: list[Finish], code: Function, *arguments: Value) -> None:
    given, kind = Product(*arguments), vector(lanes)
    out, right, other = (Matrix(x, given.columns) for x in (given.out, given.right, given.other))
    left = Matrix(given.left, 1, given.left_stride) if is_transposed else Matrix(given.left, given.left_stride)

    def tile(row: Value, column: Value, height: int, width: int, mask: Value | None = None) -> None:
        places = [(row + i, column + j * lanes) for i in range(height) for j in range(width)]
        sums = [Variable(Matrix(given.start, given.start_stride).at(*place).load(kind, mask)) for place in places]
        for k in code.range(0, given.inner):
            terms = [right.at(k, column + j * lanes).load(kind, mask) for j in range(width)]
            for i in range(height):
                factor = left.at(row + i, k).load(FLOAT).repeated(lanes)
                for total, term in zip(sums[i * width :], terms, strict=False):
                    total.value = factor.times_plus(term, total.value)
        for number, finish in enumerate(finishes, start=1):
            with code.when(given.finish.equals(number)):
                for place, total in zip(places, sums, strict=True):
                    total.value = finish(total.value, functools.partial(other.at(*place).load, kind, mask))
        for place, total in zip(places, sums, strict=True):
            out.at(*place).store(total.value, mask)

    next_row = Variable(given.rows.like(0))
    for height, widths in _TILES.items():
        for row in code.advance(next_row, given.rows - (height - 1), height):
            next_column = Variable(given.columns.like(0))
            for width in widths:
                for column in code.advance(next_column, given.columns - (width * lanes - 1), width * lanes):
                    tile(row, column, height, width)
            for column in code.advance(next_column, given.columns, lanes):
                tile(row, column, height, 1, first_lanes(given.columns - column, lanes))


def first_lanes(count: Value, lanes: int) -> Value:
    return count.code.integers(range(lanes)) < count.at_most(lanes).cast("trunc", "i32").repeated(lanes)


def _narrow_layer(lanes: int, code: Function, *arguments: Value) -> None:
    out, bias, x, weight, rows, n_in, n_out = arguments
    kind, whole = vector(lanes), n_in / lanes * lanes
    rest = first_lanes(n_in - whole, lanes)

    def tile(row: Value, column: Value, height: int) -> None:
        sums = [Variable(code.constant(kind, 0)) for _ in range(height)]

        def add(k: Value, mask: Value | None) -> None:
            factor = Matrix(weight, n_in).at(column, k).load(kind, mask)
            for i, total in enumerate(sums):
                total.value = factor.times_plus(Matrix(x, n_in).at(row + i, k).load(kind, mask), total.value)

        for k in code.range(0, whole, lanes):
            add(k, None)
        with code.when(whole < n_in):
            add(whole, rest)
        for i, total in enumerate(sums):
            Matrix(out, n_out).at(row + i, column).store(total.value.sum() + (bias + column).load(FLOAT))

    next_row = Variable(rows.like(0))
    for height in (8, 1):
        for row in code.advance(next_row, rows - (height - 1), height):
            for column in code.range(0, n_out):
                tile(row, column, height)


def _transpose(code: Function, out: Value, matrix: Value, rows: Value, columns: Value) -> None:
    source, target = Matrix(matrix, columns), Matrix(out, rows)
    whole_rows, whole_columns = rows / _SQUARE * _SQUARE, columns / _SQUARE * _SQUARE
    for row in code.range(0, whole_rows, _SQUARE):
        for column in code.range(0, whole_columns, _SQUARE):
            square = [source.at(row + i, column).load(vector(_SQUARE)) for i in range(_SQUARE)]
            for size in (1, 2, 4):  # In each block of twice that size, the two corners off the diagonal swap.
                upper = [_SQUARE + j - size if j & size else j for j in range(_SQUARE)]
                for i in (i for i in range(_SQUARE) if not i & size):
                    a, b = square[i], square[i + size]
                    square[i], square[i + size] = a.shuffle(b, upper), a.shuffle(b, [j + size for j in upper])
            for i, line in enumerate(square):
                target.at(column + i, row).store(line)
    for column in code.range(whole_columns, columns):
        for row in code.range(0, whole_rows):
            target.at(column, row).store(source.at(row, column).load(FLOAT))
    for row in code.range(whole_rows, rows):
        for column in code.range(0, columns):
            target.at(column, row).store(source.at(row, column).load(FLOAT))

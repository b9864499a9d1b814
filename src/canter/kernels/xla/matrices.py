"""Products and transposes of small float32 matrices, in tiles that fit a CPU's vector registers."""

import functools
from typing import Any, NamedTuple

from canter.kernels.xla.ir import FLOAT, INT, POINTER, Function, Module, Value, Variable, vector

# For each height of tile, its widths in vectors. Eight sums or more at a time hide a multiplication's latency.
_TILES = {6: (2,), 4: (2,), 2: (4, 2), 1: (8, 2)}
_SQUARE = 8


class Matrix(NamedTuple):
    """Entry `[i, j]` is `i * down + j * across` floats from `data`."""

    data: Value
    down: Any
    across: Any = 1

    def at(self, row: Value, column: Value) -> Value:
        return self.data + (row * self.down + column * self.across)


def multiply_add(out: Value, start: Matrix, left: Matrix, right: Value, rows: Any, inner: Any, columns: Value) -> None:
    """`out = start + left @ right`. `out` and `right` are contiguous, as is each row of `start`, which may be `out`.

    Every entry is summed in the order of `inner`, so its value depends on neither the tile nor the other rows.
    """
    out.code.call("multiply_add", out, start.data, start.down, *left, right, rows, inner, columns)


def transpose(out: Value, matrix: Value, rows: Value, columns: Value) -> None:
    out.code.call("transpose", out, matrix, rows, columns)


def first_lanes(count: Value, lanes: int) -> Value:
    """A mask."""
    return count.code.integers(range(lanes)) < count.at_most(lanes).cast("trunc", "i32").repeated(lanes)


def define_matrix_functions(module: Module, lanes: int) -> None:
    kinds = [POINTER, POINTER, INT, POINTER, INT, INT, POINTER, INT, INT, INT]
    module.define("multiply_add", kinds, functools.partial(_multiply_add, lanes))
    module.define("transpose", [POINTER, POINTER, INT, INT], _transpose)


def _multiply_add(lanes: int, code: Function, *arguments: Value) -> None:
    out, start, start_down, left, left_down, left_across, right, rows, inner, columns = arguments
    kind = vector(lanes)

    def tile(row: Value, column: Value, height: int, width: int, mask: Value | None = None) -> None:
        places = [(i, j) for i in range(height) for j in range(width)]
        first = Matrix(start, start_down)
        sums = [Variable(first.at(row + i, column + j * lanes).load(kind, mask)) for i, j in places]
        for k in code.range(0, inner):
            vectors = [Matrix(right, columns).at(k, column + j * lanes).load(kind, mask) for j in range(width)]
            for i in range(height):
                factor = Matrix(left, left_down, left_across).at(row + i, k).load(FLOAT).repeated(lanes)
                for total, term in zip(sums[i * width :], vectors, strict=False):
                    total.value = factor.times_plus(term, total.value)
        for (i, j), total in zip(places, sums, strict=True):
            Matrix(out, columns).at(row + i, column + j * lanes).store(total.value, mask)

    next_row = Variable(rows.like(0))
    for height, widths in _TILES.items():
        for row in code.advance(next_row, rows - (height - 1), height):
            next_column = Variable(columns.like(0))
            for width in widths:
                for column in code.advance(next_column, columns - (width * lanes - 1), width * lanes):
                    tile(row, column, height, width)
            for column in code.advance(next_column, columns, lanes):
                tile(row, column, height, 1, first_lanes(columns - column, lanes))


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

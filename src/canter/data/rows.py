"""Arrays with a row for each step, alone or nested in dicts and tuples."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from canter.errors import DatasetError
from canter.steps import Tree

_LARGEST = np.finfo(np.float32).max
_BLOCK_BYTES = 1 << 20


def map_rows(fn: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    if isinstance(tree, Mapping):
        return {key: map_rows(fn, tree[key], *(other[key] for other in others)) for key in sorted(tree)}
    if isinstance(tree, tuple):
        return tuple(map_rows(fn, *parts) for parts in zip(tree, *others, strict=True))
    return fn(tree, *others)


def named_rows(name: str, tree: Tree) -> Iterator[tuple[str, Any]]:
    """Each array with its name, such as `observations['goal']`, in the order of `map_rows`."""
    if isinstance(tree, Mapping | tuple):
        for key in sorted(tree) if isinstance(tree, Mapping) else range(len(tree)):
            yield from named_rows(f"{name}[{key!r}]", tree[key])
    else:
        yield name, tree


def first_row(is_bad: Callable[..., np.ndarray], *arrays: np.ndarray) -> int | None:
    """The first row with an entry that `is_bad`. It works in blocks, to need no memory to speak of."""
    for block in blocks(arrays[0]):
        if (bad := is_bad(*(array[block] for array in arrays))).any():
            return block.start + int(np.nonzero(bad)[0][0])
    return None


def blocks(array: np.ndarray) -> Iterator[slice]:
    size = max(1, _BLOCK_BYTES // max(1, array[:1].nbytes))
    return (slice(start, start + size) for start in range(0, len(array), size))


def show(row: np.ndarray) -> str:
    return np.array2string(np.ravel(row).squeeze(), threshold=8, separator=", ", max_line_width=1000)


def check_numbers(name: str, tree: Tree, n_rows: int, counted: str = "actions") -> None:
    """Every array has `n_rows` rows of finite numbers."""
    parts = list(named_rows(name, tree))
    if not parts:
        raise DatasetError(f"{name} holds no arrays.")
    for label, array in parts:
        if array.dtype.kind not in "biuf":
            raise DatasetError(f"{label} must hold numbers, got {array.dtype}.")
        check_length(label, array, n_rows, counted)
        if not array.size:
            raise DatasetError(f"{label} has shape {array.shape}, so its rows are empty.")
        if array.dtype.kind == "f" and (row := first_row(_is_not_float32, array)) is not None:
            value = np.ravel(array[row])[entry := int(_is_not_float32(array[row]).argmax())]
            place = f"row {row}" if array[row].size == 1 else f"row {row}, entry {entry}"
            raise DatasetError(f"{label} is {value} in {place}, but must be finite as a float32.")


def _is_not_float32(x: np.ndarray) -> np.ndarray:
    return ~(np.abs(x) <= _LARGEST)


def check_length(name: str, array: np.ndarray, n_rows: int, counted: str = "actions") -> None:
    if not array.ndim:
        raise DatasetError(f"{name} is the one value {array}, but needs a row for each step.")
    if len(array) != n_rows:
        raise DatasetError(
            f"{name} has {len(array):,} rows, but {counted} has {n_rows:,}: row {min(len(array), n_rows)} is in only "
            "one of them."
        )


def as_column(name: str, array: Tree) -> np.ndarray:
    """`[n]`, from that or `[n, 1]`."""
    if not isinstance(array, np.ndarray) or array.shape[1:] not in ((), (1,)) or not array.ndim:
        found = f"shape {array.shape}" if isinstance(array, np.ndarray) else f"a {type(array).__name__}"
        raise DatasetError(f"{name} needs one value in each row, got {found}.")
    return array.reshape(-1)


def as_flags(name: str, array: Tree, rows_before: int = 0) -> np.ndarray:
    array = as_column(name, array)
    if array.dtype != bool and (row := first_row(lambda x: (x != 0) & (x != 1), array)) is not None:
        raise DatasetError(f"{name} is {show(array[row])} in row {rows_before + row}, but must be 0 or 1.")
    return array.astype(bool, copy=False)


def is_fraction(x: np.ndarray) -> np.ndarray:
    return x != np.trunc(x)


def whole_if_possible(array: np.ndarray) -> np.ndarray:
    """For formats that do not tell 1 from 1.0."""
    if array.dtype.kind != "f" or first_row(lambda x: is_fraction(x) | (np.abs(x) > 2.0**24), array) is not None:
        return array
    return array.astype(np.int32)


class Growing:
    """Arrays that are read in pieces. They grow in place, where joining the pieces would hold the data twice."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._layout: list[tuple[str, tuple[int, ...], str]] = []
        self._example: Tree = None
        self._buffers: Tree = None
        self._n_rows = 0

    def append(self, piece: Tree) -> None:
        parts = list(named_rows(self._name, piece))
        layout = [(label, array.shape[1:], array.dtype.name) for label, array in parts]
        if not self._layout:
            self._layout, self._example = layout, map_rows(lambda x: x[:0].copy(), piece)
            self._buffers = map_rows(lambda _: bytearray(), piece)
        if [part[:2] for part in layout] != [part[:2] for part in self._layout]:
            raise DatasetError(f"{self._name} changes shape in row {self._n_rows}: from {self._layout} to {layout}.")
        self._example = map_rows(self._extend, self._buffers, self._example, piece)
        self._n_rows += len(parts[0][1])

    @staticmethod
    def _extend(buffer: bytearray, example: np.ndarray, piece: np.ndarray) -> np.ndarray:
        dtype = np.result_type(example, piece)
        if dtype != example.dtype:  # An episode whose rewards are all whole may be stored as integers.
            buffer[:] = np.frombuffer(buffer, example.dtype).astype(dtype).tobytes()
        buffer.extend(piece.astype(dtype, copy=False).tobytes())
        return example.astype(dtype)

    def finish(self) -> Tree:
        if not self._n_rows:
            raise DatasetError(f"{self._name} has no rows.")
        return map_rows(
            lambda buffer, x: np.frombuffer(buffer, x.dtype).reshape(-1, *x.shape[1:]), self._buffers, self._example
        )

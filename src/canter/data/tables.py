"""Named columns, read one batch of rows after another, and the tables that are already in memory."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from canter.data.cells import Cells
from canter.data.extra import need
from canter.data.naming import listed
from canter.errors import DatasetError

BATCH_ROWS = 16_384
_TABLES = {"pandas": ("DataFrame",), "polars": ("DataFrame",), "pyarrow": ("Table", "RecordBatch")}


class Table(NamedTuple):
    """`read(names)` gives batches of those columns as Arrow arrays, from the start each time that it is called.

    Unless it `prefers_point`, 1.234 is as likely to be a thousand. `separator` is a CSV's.
    """

    names: list[str]
    read: Callable[[Sequence[str]], Iterator[Mapping[str, Any]]]
    prefers_point: bool = True
    separator: str = ","

    def batches(self, names: Sequence[str]) -> Iterator[dict[str, Cells]]:
        n_rows = 0
        for batch in self.read(list(dict.fromkeys(names))) if names else ():
            if length := len(batch[names[0]]):
                yield {name: Cells(name, column, n_rows) for name, column in batch.items()}
                n_rows += length


def is_table(given: Any) -> bool:
    """Whether it is a pandas, Polars or Arrow table. This imports none of those libraries."""
    return any(
        isinstance(given, getattr(sys.modules.get(module), name, ()))
        for module, classes in _TABLES.items()
        for name in classes
    )


def in_memory(given: Any) -> Table:
    """The named levels of a pandas index count as columns, and so do unnamed times, as "index"."""
    if hasattr(given, "column_names"):
        return of_columns(given.column_names, given.column)
    if not hasattr(given, "index"):
        return of_columns(given.columns, lambda place: _from_polars(given.to_series(place)))
    index = (
        given.index.rename("index") if given.index.names == [None] and given.index.dtype.kind == "M" else given.index
    )
    levels = [name for name in index.names if name is not None and name not in given.columns]
    width = len(given.columns)
    return of_columns(
        [*map(str, given.columns), *map(str, levels)],
        lambda place: given.iloc[:, place] if place < width else index.get_level_values(levels[place - width]),
    )


def of_columns(names: Sequence[str], values_at: Callable[[int], Any]) -> Table:
    """Only the columns that are asked for are converted, and each only once."""
    names, columns = list(names), dict[str, Any]()

    def read(wanted: Sequence[str]) -> Iterator[Mapping[str, Any]]:
        columns.update({name: _as_arrow(values_at(names.index(name))) for name in wanted if name not in columns})
        if len(lengths := {len(columns[name]) for name in wanted}) > 1:
            raise DatasetError(f"The columns {listed(wanted)} need one length, but have {sorted(lengths)}.")
        for start in range(0, lengths.pop(), BATCH_ROWS):
            yield {name: columns[name].slice(start, BATCH_ROWS) for name in wanted}

    return Table(names, read)


def _from_polars(series: Any) -> Any:
    """Arrow has no integers of 128 bits."""
    return (series.cast(str) if str(series.dtype).endswith("Int128") else series).to_arrow()


def _as_arrow(values: Any) -> Any:
    arrow = need("pyarrow")
    if isinstance(values, arrow.Array | arrow.ChunkedArray):
        return values
    with contextlib.suppress(arrow.ArrowException, OverflowError):
        converted = arrow.array(values, from_pandas=True)
        if "pandas.interval" not in str(converted.type):  # The bins of `pandas.cut` go by their names.
            return converted
    if all(isinstance(x, np.ndarray) for x in values):  # Arrow takes only those of one axis.
        with contextlib.suppress(arrow.ArrowException):
            return arrow.array([x.tolist() for x in values])
    # Objects of several types are read as a file would have them.
    gaps = values.isna() if hasattr(values, "isna") else [x is None for x in values]
    return arrow.array([None if gap else str(x) for x, gap in zip(values, gaps, strict=True)], arrow.string())

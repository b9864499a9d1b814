"""Logged transitions in named columns, gathered from one batch of rows after another."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from canter.data.fields import FLAGS, Fields, side_by_side
from canter.data.rows import Growing, as_flags
from canter.errors import DatasetError

Columns = Mapping[str, Any]
"""Arrow arrays of one length, by name."""


def gather(
    batches: Iterable[Columns], matched: Mapping[str, Sequence[str]], as_numbers: Callable[[str, Any, int], np.ndarray]
) -> Fields:
    """`as_numbers(name, column, rows_before)` converts one column of a batch."""
    growing, codes, n_rows = {field: Growing(field) for field in matched}, dict[Any, int](), 0

    def read(batch: Columns, field: str, name: str) -> np.ndarray:
        column = batch[name]
        if column.null_count:
            row = n_rows + column.is_null().index(True).as_py()
            raise DatasetError(f"The column {name!r} is empty in row {row}.")
        if field != "episode_ids":
            return as_numbers(name, column, n_rows)
        labels = column.dictionary_encode()  # An id may be any text.
        known = [codes.setdefault(label, len(codes)) for label in labels.dictionary.to_pylist()]
        return np.array(known, np.int32)[labels.indices.to_numpy()]

    for batch in batches:
        if not (length := len(next(iter(batch.values())))):
            continue
        for field, names in matched.items():
            rows = side_by_side(field, names, functools.partial(read, batch, field))
            if field in FLAGS:
                rows = as_flags(f"The column {names[0]!r}", rows, n_rows)
            growing[field].append(rows)
        n_rows += length
    if not n_rows:
        raise DatasetError("it has no rows under its header.")
    return Fields(**{field: rows.finish() for field, rows in growing.items()})

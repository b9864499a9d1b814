"""Parquet: a row for each step. A cell is a number, or a list of numbers."""

from pathlib import Path
from typing import Any

import numpy as np

from canter.data.extra import need
from canter.data.fields import Fields, Keys, match_names
from canter.data.tables import gather
from canter.errors import DatasetError

_BATCH_ROWS, _BUFFER_BYTES = 8192, 1 << 16


def read_parquet(path: Path, keys: Keys) -> Fields:
    arrow = need("pyarrow")
    try:
        with need("pyarrow.parquet").ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            matched = match_names(file.schema_arrow.names, keys)
            used = sorted({name for names in matched.values() for name in names})
            batches = file.iter_batches(_BATCH_ROWS, columns=used, use_threads=False)
            return gather(({name: batch[name] for name in used} for batch in batches), matched, _as_numbers)
    except (arrow.ArrowInvalid, arrow.ArrowNotImplementedError) as error:
        raise DatasetError(f"it cannot be read as Parquet ({error}).") from error


def _as_numbers(name: str, column: Any, rows_before: int) -> np.ndarray:
    types, shape = need("pyarrow").types, [len(column)]
    while types.is_list(column.type) or types.is_large_list(column.type) or types.is_fixed_size_list(column.type):
        sizes = column.value_lengths().fill_null(0).to_numpy()
        if (unlike := sizes != sizes[0]).any() or not sizes[0]:
            row = rows_before + unlike.argmax() * shape[0] // len(sizes)
            raise DatasetError(
                f"The column {name!r} has a list of {sizes[unlike.argmax()]} in row {row}, but its lists must all "
                "have one length, above 0."
            )
        column = column.flatten()
        shape.append(sizes[0])
    values = column.to_numpy(zero_copy_only=False)  # A null inside a list of numbers becomes NaN.
    if values.dtype.kind not in "biuf":
        raise DatasetError(f"The column {name!r} must hold numbers, got {column.type}.")
    return values.reshape(shape)

"""CSV: a header, and then a row for each step."""

import functools
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from canter.data.extra import need
from canter.data.fields import Fields, Keys, match_names
from canter.data.rows import whole_if_possible
from canter.data.tables import Columns, gather
from canter.errors import DatasetError, InvalidHyperparameter

MAX_LINE_BYTES = 256 * 1024
_WORDS = {"false": "0", "False": "0", "FALSE": "0", "true": "1", "True": "1", "TRUE": "1"}


def read_csv(path: Path, keys: Keys, delimiter: str, decimal: str) -> Fields:
    if not (isinstance(delimiter, str) and len(delimiter) == 1 and delimiter.isascii()):
        raise InvalidHyperparameter(f"delimiter must be one character, got {delimiter!r}.")
    if decimal not in (".", ","):
        raise InvalidHyperparameter(f"decimal must be '.' or ',', got {decimal!r}.")
    arrow, csv = need("pyarrow"), need("pyarrow.csv")
    form = (
        f"It must be UTF-8 text with the header on its first line, lines of at most {MAX_LINE_BYTES:,} bytes, and "
        f"{delimiter!r} between values; for another sign, give delimiter=."
    )
    try:
        # Every cell is read as text, so that one which is no number can be named.
        with csv.open_csv(
            path,
            csv.ReadOptions(autogenerate_column_names=True, use_threads=False, block_size=MAX_LINE_BYTES),
            csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=_skip_if_blank),
            csv.ConvertOptions(default_column_type=arrow.string()),
        ) as reader:
            first = reader.read_next_batch()
            header = [column[0].as_py() for column in first.columns]
            if sum(bool(name.strip()) for name in header) < 2:
                raise DatasetError(f"its first line, {delimiter.join(header)[:80]!r}, names no two columns. {form}")
            matched = match_names(header, keys)
            places = {name: header.index(name) for names in matched.values() for name in names}
            batches = (_filled_rows(batch, places) for batch in itertools.chain([first[1:]], reader))
            fields = gather(batches, matched, functools.partial(_as_numbers, decimal))
    except arrow.ArrowInvalid as error:
        raise DatasetError(f"{ascii(str(error)[:200])[1:-1]}. {form}") from error
    fields.actions = whole_if_possible(fields.actions)
    return fields


def _skip_if_blank(row: Any) -> str:
    return "error" if row.text.strip() else "skip"


def _filled_rows(batch: Any, places: Mapping[str, int]) -> Columns:
    """Empty cells become null. Rows of nothing else, which spreadsheets leave, are dropped."""
    compute = need("pyarrow.compute")
    columns = {name: compute.utf8_trim_whitespace(batch.column(place)) for name, place in places.items()}
    filled = {name: compute.not_equal(column, "") for name, column in columns.items()}
    if all(cells.false_count == 0 for cells in filled.values()):
        return columns
    kept = functools.reduce(compute.or_, filled.values())
    return {name: compute.if_else(filled[name], column, None).filter(kept) for name, column in columns.items()}


def _as_numbers(decimal: str, name: str, column: Any, rows_before: int) -> np.ndarray:
    arrow, compute, text = need("pyarrow"), need("pyarrow.compute"), column
    if decimal == ",":  # A point then separates thousands, and must not pass for a decimal one.
        text = compute.replace_substring(compute.replace_substring(text, ".", "'"), ",", ".")
    words = compute.index_in(text, arrow.array(list(_WORDS)))
    if words.null_count < len(words):
        text = compute.coalesce(arrow.array(list(_WORDS.values())).take(words), text)
    try:
        return text.cast("float64").to_numpy()
    except arrow.ArrowInvalid:
        row = next(row for row, cell in enumerate(text) if not _is_number(cell))
    cell = column[row].as_py()
    hint = " Remove any thousands separators; for a decimal comma, give decimal=','." if {*",."} & {*cell} else ""
    raise DatasetError(f"The column {name!r} is {cell[:60]!r} in row {rows_before + row}, which is not a number.{hint}")


def _is_number(cell: Any) -> bool:
    try:
        cell.cast("float64")
    except ValueError:
        return False
    return True

"""Detecting a table's decimal mark and date format. If either is ambiguous, the user has to give it."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.data.cells import Cells, spelled_numbers
from canter.data.extra import need
from canter.data.naming import listed
from canter.data.tables import Table
from canter.errors import DatasetError

ISO, PERIODS = "ISO 8601", "weeks, months or quarters"
_PERIOD = r"^(?P<year>\d{4})[- ]?[WMQ](?P<number>\d\d?)$"
_DAYS = ("%d/%m/%Y", "%m/%d/%Y", "%Y/%m/%d", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y")
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_FORMATS = [day + clock for day, clock in itertools.product(_DAYS, _CLOCKS)] + ["%Y-%m", "%b %Y"]
_NO_TIME = ", but each row needs its step or time. Fill it in, or drop the row."


def find_decimal(table: Table, names: Sequence[str], earlier: str | None) -> str | None:
    """The mark that the first cells which can be read only one way have, or None if it makes no difference."""
    compute, doubt = need("pyarrow.compute"), None
    prefers_point = table.prefers_point and earlier != ","
    for batch in table.batches(names):
        if not (texts := [cells for cells in batch.values() if cells.is_text]):
            break
        votes = {".": 0, ",": 0}
        for cells in texts:
            if not (is_marked := compute.match_substring_regex(cells.values, r"\d[.,]|[.,]\d")).true_count:
                continue
            point, comma = (spelled_numbers(cells.values, mark) for mark in ".,")
            is_marked = is_marked.fill_null(False).to_numpy(zero_copy_only=False)
            votes["."] += (is_marked & ~np.isnan(point) & np.isnan(comma)).sum()
            votes[","] += (is_marked & np.isnan(point) & ~np.isnan(comma)).sum()
            unsure = np.abs(point) > np.abs(comma) if prefers_point else np.abs(point - comma) > 0
            if unsure.any() and not doubt:
                doubt = cells.refusal(unsure, ", whose mark may be a decimal one or set thousands apart.")
        if any(votes.values()):
            return max(votes, key=votes.__getitem__)
    if doubt and not earlier:
        raise DatasetError(f"{doubt} Give decimal='.' or decimal=','.")
    return earlier if doubt else None


def find_time_format(table: Table, name: str, decimal: str, earlier: str | None) -> str | None:
    """The one format that reads its dates, or None if they are numbers or have a type."""
    formats, first = [*_FORMATS, earlier] if earlier and earlier not in (*_FORMATS, ISO, PERIODS) else _FORMATS, None
    for cells in (batch[name] for batch in table.batches([name])):
        if cells.values.null_count:
            raise cells.refusal(cells.values.is_null(), _NO_TIME)
        if first is None:
            first = Cells(name, cells.values[:1], 0)
            if not cells.is_text or not first.parsed(decimal)[1][0]:
                return None
            if _iso(first.values) is not None:
                return ISO
            if not _periods(first.values).null_count:
                return PERIODS
            formats = [form for form in formats if not _strptime(first.values, form).null_count]
        failures = [_strptime(cells.values, form).null_count for form in formats]
        formats = [form for form, count in zip(formats, failures, strict=True) if count == min(failures)]
        if not formats:
            raise first.refusal([True], ", which is no number or known date. Give its time_format=, as '%d/%m/%y'.")
        if len(formats) == 1:
            return formats[0]
    if first is None or earlier in formats:
        return earlier
    raise first.refusal([True], f", and its dates can be read in several ways. Give time_format=: {listed(formats)}.")


def as_times(cells: Cells, decimal: str, time_format: str | None) -> np.ndarray:
    """Numbers that are in the order of these steps or times."""
    values = cells.values
    if values.null_count:
        raise cells.refusal(values.is_null(), _NO_TIME)
    if cells.is_text and time_format == ISO:
        if (values := _iso(values)) is None:
            kinds = [getattr(_iso(cells.values[row : row + 1]), "type", None) for row in range(len(cells))]
            unlike = [kind is None or kind != kinds[0] for kind in kinds]
            raise cells.refusal(unlike, f", which is no {ISO} time, or differs from the others in having a zone.")
    elif cells.is_text and time_format:
        if (values := _periods(values) if time_format == PERIODS else _strptime(values, time_format)).null_count:
            raise cells.refusal(values.is_null(), f", which is not written as {time_format!r}. Give time_format=.")
    elif not need("pyarrow").types.is_temporal(values.type):
        if cells.is_text and need("pyarrow.compute").ascii_is_decimal(values).false_count == 0:
            with contextlib.suppress(need("pyarrow").ArrowInvalid):  # A float would lose nanoseconds.
                return values.cast("int64").to_numpy()
        numbers = cells.numbers(decimal, _NO_TIME)
        if numbers.ndim > 1:
            raise DatasetError(f"The column {cells.name!r} holds lists, but needs one step or time in each row.")
        return numbers
    elif values.type == "date32":  # As days since 1970, they would pass for a count of steps.
        values = values.cast("timestamp[s]")
    return values.view(f"int{values.type.bit_width}").to_numpy()


def _iso(text: Any) -> Any:
    arrow = need("pyarrow")
    if text[0].as_py().endswith(" UTC"):  # As BigQuery writes them.
        text = need("pyarrow.compute").replace_substring(text, " UTC", "Z")
    for zone in (None, "UTC"):
        with contextlib.suppress(arrow.ArrowInvalid):
            text[:1].cast(kind := arrow.timestamp("ns", zone))
            return text.cast(kind)
    return None


def _periods(text: Any) -> Any:
    """2025-W03 is 202503, and 2025Q1 is 202501."""
    compute = need("pyarrow.compute")
    found = compute.extract_regex(text, _PERIOD)
    year, number = (compute.struct_field(found, key).cast("int64") for key in ("year", "number"))
    return compute.add(compute.multiply(year, 100), number)


def _strptime(text: Any, time_format: str) -> Any:
    return need("pyarrow.compute").strptime(text, time_format, "s", error_is_null=True)

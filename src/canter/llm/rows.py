"""Rows of a dataset, each with the place that an error about it names."""

import json
import os
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from canter.config.paths import user_path
from canter.errors import DatasetError

Data: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
Messages: TypeAlias = list[dict[str, Any]]


class Row(NamedTuple):
    columns: Mapping[str, Any]
    place: str

    def error(self, problem: str) -> DatasetError:
        return DatasetError(f"{self.place}: {problem}")

    def text_or_messages(self, column: str) -> str | Messages:
        if column not in self.columns:
            raise self.error(f"there is no {column!r} among its columns, {list(self.columns)}.")
        value = self.columns[column]
        if isinstance(value, str) or (isinstance(value, list) and value and all(map(_is_message, value))):
            return value
        raise self.error(
            f"{column} must be text, or a list of messages that each have a role and text as content; "
            f"got {reprlib.repr(value)}."
        )


def read_rows(data: Data, name: str = "dataset") -> list[Row]:
    """`data` is a JSONL file, or anything that yields dicts, such as a list or a `datasets.Dataset`."""
    if isinstance(data, str | os.PathLike):
        name, rows = str(data), _read_jsonl(user_path(data))
    elif isinstance(data, Iterable) and not isinstance(data, Mapping):
        rows = [Row(columns, f"{name}[{index}]") for index, columns in enumerate(data)]
    else:
        raise DatasetError(
            f"{name} must be a JSONL file, a list of dicts or one split of a datasets.Dataset, "
            f"got {type(data).__name__}."
        )
    if not rows:
        raise DatasetError(f"{name} has no rows.")
    for row in rows:
        if not isinstance(row.columns, Mapping):
            raise row.error(f"a row must be one object of named columns, got {reprlib.repr(row.columns)}.")
    return rows


def _read_jsonl(path: Path) -> list[Row]:
    rows = []
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, start=1):
                if line.strip():
                    rows.append(_parse_line(line.rstrip("\n"), f"{path}, line {number}"))
    except UnicodeError as error:
        raise DatasetError(f"Cannot read {path}: save it as UTF-8 ({error}).") from error
    except OSError as error:
        raise DatasetError(f"Cannot read {path}: {error.strerror}.") from error
    return rows


def _parse_line(line: str, place: str) -> Row:
    try:
        return Row(json.loads(line, object_pairs_hook=_without_repeats), place)
    except json.JSONDecodeError as error:
        raise DatasetError(
            f"{place}, column {error.colno}: not JSON ({error.msg}). Each line must hold one whole object."
        ) from error
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"{place}: {error}.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(columns := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return columns


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str) or bool(message.get("tool_calls"))

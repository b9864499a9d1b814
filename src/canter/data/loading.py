"""From a table, a path or a Minari id to a `Dataset`."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from canter.config.kinds import LargeCount, parse
from canter.config.paths import user_path
from canter.data.csv_file import SUFFIXES, open_csv
from canter.data.dataset import Dataset
from canter.data.ends import Ends
from canter.data.episodes import assemble
from canter.data.fields import Fields, Keys, check_keys, match_names
from canter.data.hdf5_file import read_hdf5
from canter.data.minari_folder import find_minari, read_minari
from canter.data.missing_steps import MissingSteps
from canter.data.npz_file import is_npz_folder, read_npz
from canter.data.parquet_file import open_parquet
from canter.data.recoding import recoded, with_all_options
from canter.data.rows import map_rows, whole_if_possible
from canter.data.schema import Schema, check_fits_an_env
from canter.data.shifted import Layout
from canter.data.survey import Kind, check_kinds
from canter.data.table_fields import Reading, read_table
from canter.data.tables import Table, in_memory, is_table
from canter.errors import DatasetError, InvalidHyperparameter

_READERS = {".h5": read_hdf5, ".hdf5": read_hdf5, ".npz": read_npz}
_TABLE_SUFFIXES = (".parquet", *SUFFIXES)


def load_dataset(
    source: Any,
    *,
    keys: Keys | None = None,
    kinds: Mapping[str, Kind] | None = None,
    time_limit: int | None = None,
    ends: Ends | None = None,
    missing_steps: MissingSteps | None = None,
    layout: Layout | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    time_format: str | None = None,
) -> Dataset:
    """Load recorded episodes from a table, a file or a Minari dataset.

    Fields are found by their usual names, such as `obs`, `action`, `reward` and `terminated`. The whole dataset is read
    into memory, and nothing is downloaded or unpickled. Every format but `.npz` needs the `offline` extra.

    Args:
        source: A pandas, Polars or Arrow table; the path of a CSV, TSV, Parquet, HDF5 or `.npz` file, or of a folder of
            `.npz` episodes; or the id or folder of a Minari dataset that is already on disk.
        keys: The data's own name for each field that has an unusual one, as in `{"rewards": "profit"}`. Observations,
            actions and episode ids can take a list of names. None in place of a name omits the field.
        kinds: The kind of each table column that needs declaring: "real" (continuous), "discrete", "index" (an env's
            own action numbers), or a list of its options in order. The name "actions" stands for every action column,
            and is the only name allowed for `.npz` and HDF5 files.
        time_limit: The env's time limit in steps, for data that does not mark truncations.
        ends: "terminated" or "truncated": how to read episode ends that the data leaves ambiguous.
        missing_steps: What to do where the step or time skips inside an episode. "cut" truncates the episode there and
            starts a new one; "ignore" takes the rows as consecutive.
        layout: How actions and rewards line up with observations: "transitions", "rlds", "late_rewards" or "dreamer".
            By default it is detected.
        delimiter: The separator of a CSV file. By default it is detected.
        decimal: The decimal mark of numbers that are written as text, "." or ",". By default it is detected.
        time_format: The `strptime` format of the column of times, such as "%d/%m/%Y". By default it is detected.

    Returns:
        The `Dataset`. Ambiguous episode ends do not stop it from loading: printing it shows them, and anything that
        depends on them raises `DatasetError`.

    Raises:
        DatasetError: If the data cannot be read, lacks a field, is inconsistent, or can be read in more than one way.
            The message says what to pass, and counts rows from 0.
        InvalidHyperparameter: If an argument is invalid, or does not apply to this kind of source.
    """
    return _load(like=Schema(), **locals())


def as_dataset(given: Any, schema: Schema | None = None, **arguments: Any) -> Dataset:
    """Load or re-encode a dataset with the columns, category codes and fill values of a policy's `schema`.

    A file is read with the arguments that the policy's data was read with, which `arguments` override.
    """
    if not isinstance(given, Dataset):
        given = _load(given, schema or Schema(), **arguments)
    if schema and not schema.actions and given.schema:
        check_fits_an_env(given.schema)
    try:
        episodes = recoded(given._episodes, schema)
    except DatasetError as error:
        raise DatasetError(
            f"The dataset {given.name} is unlike the one that the policy learned from: {error}"
        ) from None
    return given if episodes is given._episodes else Dataset(episodes, given.name)


def open_table(
    source: Any, delimiter: str | None, decimal: str | None, check_header: Callable[[list[str]], object]
) -> Table:
    """A table in memory, or a Parquet or CSV file. `check_header` refuses a row that cannot be the header."""
    parse("decimal", decimal, Literal[".", ","] | None)
    if not (delimiter is None or (isinstance(delimiter, str) and len(delimiter) == 1 and delimiter.isascii())):
        raise InvalidHyperparameter(f"delimiter must be one character, got {delimiter!r}.")
    if is_table(source):
        return in_memory(source)
    if (path := user_path(source)).suffix.lower() not in _TABLE_SUFFIXES:
        raise DatasetError(f"a table's file must end in one of {', '.join(_TABLE_SUFFIXES)}.")
    if not path.is_file():
        raise DatasetError("there is no such file.")
    if path.suffix.lower() not in SUFFIXES:
        return open_parquet(path)
    with warnings.catch_warnings(action="ignore"):  # The header is matched again once it is found.
        return open_csv(path, delimiter, check_header)


def _load(source: Any, like: Schema, **given: Any) -> Dataset:
    if not (isinstance(source, str | os.PathLike) or is_table(source)):
        raise InvalidHyperparameter(
            f"A dataset is loaded from a table, a path or a Minari id, and not from a {type(source).__name__}."
        )
    path = None if is_table(source) else user_path(source)
    suffix = path.suffix.lower() if path and not path.is_dir() else None
    has_columns, given = path is None or suffix in _TABLE_SUFFIXES, {k: x for k, x in given.items() if x is not None}
    check_keys(given.get("keys", {}))
    check_kinds(given.get("kinds", {}))
    delimiter, decimal = given.pop("delimiter", None), given.pop("decimal", None)
    time_format = parse("time_format", given.pop("time_format", None), str | None)
    if (delimiter is not None and suffix not in SUFFIXES) or (not has_columns and (time_format or decimal == ",")):
        raise InvalidHyperparameter("delimiter is for CSV files, and decimal and time_format are for tables.")
    earlier = like.arguments if has_columns == bool(like.observations) else {}
    arguments: dict[str, Any] = earlier | given
    arguments |= {key: {**earlier.get(key, {}), **given.get(key, {})} for key in ("keys", "kinds")}
    keys, kinds = arguments["keys"], arguments.pop("kinds") if has_columns else arguments["kinds"]
    if "time_limit" in arguments:
        arguments["time_limit"] = parse("time_limit", arguments["time_limit"], LargeCount)
    is_sorted = False
    try:
        if has_columns:
            table = open_table(source, delimiter, decimal, lambda names: match_names(names, keys))
            fields, is_sorted = read_table(table, Reading(keys, kinds, decimal, time_format, like))
        else:
            fields = _with_kinds(_read(user_path(source), suffix, keys), kinds)
        episodes = assemble(fields, **{key: x for key, x in arguments.items() if key not in ("keys", "kinds")})
    except (DatasetError, OSError, MemoryError) as error:
        cause = "it does not fit in memory." if isinstance(error, MemoryError) else error
        counted = " (Rows are counted once they are sorted by episode and step.)" * is_sorted
        raise DatasetError(f"Cannot load {source if path else 'the table'}: {cause}{counted}") from error
    arguments = msgspec.json.decode(msgspec.json.encode({key: x for key, x in arguments.items() if x}))
    if has_columns or arguments:
        schema = msgspec.structs.replace(episodes.schema or Schema(), arguments=arguments)
        episodes = with_all_options(dataclasses.replace(episodes, schema=schema))
    return Dataset(episodes, path.resolve().name if path else "table")


def _read(path: Path, suffix: str | None, keys: Keys) -> Fields:
    if suffix in _READERS:
        if not path.exists():
            raise DatasetError("there is no such file.")
        return _READERS[suffix](path, keys)
    if path.is_file():
        raise DatasetError(f"a file must end in one of {', '.join([*_READERS, *_TABLE_SUFFIXES])}.")
    return read_npz(path, keys) if is_npz_folder(path) else read_minari(find_minari(path), keys)


def _with_kinds(fields: Fields, kinds: Mapping[str, Kind]) -> Fields:
    """Arrays have no names for their entries, so only all of the actions can be declared."""
    if not kinds:
        return fields
    if fields.spaces or kinds.keys() != {"actions"} or not isinstance(kinds["actions"], str):
        raise InvalidHyperparameter(
            "Outside a table, kinds can only be {'actions': 'real'} or {'actions': 'discrete'}, and only for data "
            "that declares no spaces."
        )

    def declared(rows: np.ndarray) -> np.ndarray:
        if kinds["actions"] == "real":
            return rows.astype(np.result_type(rows, np.float32), copy=False)
        if (rows := whole_if_possible(rows)).dtype.kind == "f":
            raise DatasetError("kinds says that the actions are discrete, but not all of them are whole numbers.")
        return rows

    return dataclasses.replace(fields, actions=map_rows(declared, fields.actions))

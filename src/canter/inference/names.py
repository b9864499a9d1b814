"""For a policy that learned from a table: observations by column, and actions by name."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from canter.data.encoding import CATEGORIES, NUMBERS, Encoding
from canter.data.naming import find_column, listed
from canter.data.rows import map_rows
from canter.data.schema import Column, Schema, is_plain
from canter.data.spelling import find_decimal
from canter.data.tables import Table, in_memory, is_table, of_columns
from canter.errors import DatasetError, DimensionMismatch
from canter.steps import Spec, Tree


class Observed(NamedTuple):
    """`obs` is as the observation space has it. `by_name` says that it came as columns."""

    obs: Tree
    by_name: bool


class Names:
    """Converts between a table's columns and values, and a policy's observations and actions.

    With an env, a policy that is given the env's observations answers with the env's actions.
    """

    def __init__(self, schema: Schema, spec: Spec, has_env: bool) -> None:
        self.schema, self._spec = schema, spec
        self.observations, self.actions = Encoding(schema.observations, False), Encoding(schema.actions, True)
        self._always_names = not (has_env or is_plain(schema.actions))

    def observed(self, obs: Any) -> Observed:
        """From a table, a dict of one row or of columns, or an array that has the columns in the schema's order."""
        encoding = self.observations
        if _is_encoded(encoding, obs) or ((named := _by_name(obs, encoding.columns)) is None and not encoding.is_dict):
            return Observed(obs, False)
        rows = self._encoded(encoding, _by_position(encoding.columns, obs) if named is None else named, "obs")
        return Observed(rows, named is not None)

    def chosen(self, action: Tree, observed: Observed) -> Any:
        """An action's name or value, or a dict of them if there are several columns."""
        if not (observed.by_name or self._always_names):
            return action
        space: Any = self._spec.action_space
        is_one = action[CATEGORIES].ndim == 1 if self.actions.is_dict else np.shape(action) == space.shape
        found = self.actions.decoded(map_rows(lambda x: np.asarray(x)[None], action) if is_one else action)
        if is_one:
            found = {name: x[0] if x.ndim > 1 else x.tolist()[0] for name, x in found.items()}
        return found if len(found) > 1 else found.popitem()[1]

    def coded(self, action: Any, observed: Observed) -> Tree:
        """The inverse of `chosen`. With observations that came as arrays, the action space's own values serve too."""
        columns = self.actions.columns
        named = _by_name(action, columns)
        are_numbers = named is None and not observed.by_name and np.asarray(action).dtype.kind not in "OU"
        may_be_options = self._always_names and any(type(x) in (int, float) for c in columns for x in c.options)
        if _is_encoded(self.actions, action) or (are_numbers and not may_be_options):
            return action
        if named is None:
            named = {columns[0].name: action} if len(columns) == 1 else _by_position(columns, action)
        return self._encoded(self.actions, named, "action")

    def by_option(self, values: np.ndarray, observed: Observed) -> Any:
        """`values` has an entry for each option on its last axis. They become a dict, or one for each column."""
        columns = [column for column in self.actions.columns if column.options]
        if not (observed.by_name and columns):
            return values
        places, values = itertools.count(), np.moveaxis(values, -1, 0)
        found = {column.name: {option: values[next(places)] for option in column.options} for column in columns}
        return found if len(self.actions.columns) > 1 else found[columns[0].name]

    def of_table(self, table: Table, encoding: Encoding, decimal: str | None = None) -> Tree:
        names = [find_column(column.name, table.names) for column in encoding.columns]
        numeric = [name for name, column in zip(names, encoding.columns, strict=True) if not column.options]
        decimal = decimal or find_decimal(table, numeric, self.schema.decimal) or "."
        if not (n_rows := sum(len(batch[names[0]]) for batch in table.read(names[:1]))):
            raise DatasetError("It has no rows.")
        rows = encoding.of_table(table, names, n_rows, decimal)
        space = self._spec.action_space if encoding is self.actions else self._spec.observation_space
        return rows if encoding.is_dict else rows.reshape(n_rows, *(space.shape or ()))

    def _encoded(self, encoding: Encoding, given: Any, what: str) -> Tree:
        try:
            if is_table(given):
                return self.of_table(in_memory(given), encoding)
            given = {str(key): x for key, x in given.items()}
            values = [_plain(given[find_column(column.name, [*given])]) for column in encoding.columns]
            are_one = {np.ndim(x) == len(column.shape) for x, column in zip(values, encoding.columns, strict=True)}
            if len(are_one) > 1:
                raise DatasetError("Give one value for each column, or a list of as many for each.")
            values = [[x] for x in values] if (is_one := are_one.pop()) else values
            rows = self.of_table(of_columns([x.name for x in encoding.columns], values.__getitem__), encoding)
            return map_rows(lambda x: x[0], rows) if is_one else rows
        except DatasetError as error:
            raise DimensionMismatch(f"{what} does not fit the policy's columns. {error}") from None


def _is_encoded(encoding: Encoding, given: Any) -> bool:
    """Whether it is a dict as a Dataset holds one."""
    if not (encoding.is_dict and isinstance(given, Mapping) and CATEGORIES in given):
        return False
    return given.keys() <= {NUMBERS, CATEGORIES} and not all(column.name in given for column in encoding.columns)


def _by_name(given: Any, columns: tuple[Column, ...]) -> Any:
    """A table or a dict, or None if nothing in it has a name. One row of a DataFrame is a Series."""
    if type(given) is np.ndarray:
        return {name: given[name] for name in given.dtype.names} if given.dtype.names else None
    if isinstance(given, list) and given and all(isinstance(row, Mapping) for row in given):
        shared = [key for key in given[0] if all(key in row for row in given)]
        return {key: [row[key] for row in given] for key in shared}
    if not hasattr(given, "iloc"):
        return given if isinstance(given, Mapping) or is_table(given) else None
    labels = given.keys()  # Those that pandas has numbered are names only if the policy's columns had them.
    if not any(isinstance(x, str) for x in labels) and not {x.name for x in columns} <= {*map(str, labels)}:
        return None
    return given if is_table(given) else given.to_dict()


def _by_position(columns: tuple[Column, ...], given: Any) -> dict[str, Any]:
    cells, names = np.asarray(given, object), [column.name for column in columns]
    if cells.ndim not in (1, 2) or cells.shape[-1] != len(columns):
        raise DimensionMismatch(f"Give a table or a dict with {listed(names)}; got an array of shape {cells.shape}.")
    return dict(zip(names, cells.T, strict=True))


def _plain(values: Any) -> Any:
    return values.to_pylist() if hasattr(values, "to_pylist") else np.asarray(values, object).tolist()

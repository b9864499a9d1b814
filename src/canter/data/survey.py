"""Inferring the kind of each observation and action column from its values."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from msgspec.structs import replace

from canter.data.cells import FLAG_WORDS, GAP_WORDS, Cells, as_label, spelled_numbers
from canter.data.extra import need
from canter.data.naming import listed
from canter.data.rows import is_fraction
from canter.data.schema import Column, Label
from canter.errors import DatasetError, InvalidHyperparameter

Kind: TypeAlias = Literal["real", "discrete", "index"] | Sequence[Label]
KINDS = ("real", "discrete", "index")

_MOST_OPTIONS, _MOST_NUMBERED, _FEW = 1000, 20, 5
_PADDED = re.compile(r"0\d+")
_DATE_OR_AMOUNT = re.compile(r"\d+[-/.]\d+[-/.]\d+([ T].*)?|[-+(]?[$€£¥] ?-?[\d.,]+\)?|[-+]?[\d.,]+ ?[%$€£¥]")


def check_kinds(kinds: Any) -> None:
    if not isinstance(kinds, Mapping):
        raise InvalidHyperparameter(f"kinds must map columns to kinds, as in {{'price': 'real'}}; got {kinds!r}.")
    for name, kind in kinds.items():
        labels = [as_label(x) for x in kind] if isinstance(kind, list | tuple | range) else []
        is_list = 0 < len(labels) == len(set(labels)) and len({type(x) is str for x in labels if x is not None}) == 1
        if not isinstance(name, str) or not (kind in KINDS if isinstance(kind, str) else is_list):
            raise InvalidHyperparameter(
                f"kinds[{name!r}] must be {listed(KINDS)} or a list of distinct options, all names or all numbers; "
                f"got {kind!r}."
            )


class Survey:
    """Gathers a column's statistics, a batch at a time. `kind` is what the user declared, if anything."""

    def __init__(self, name: str, kind: Kind | None, decimal: str) -> None:
        self.name, self.kind, self._decimal = name, kind, decimal
        self._n_rows = self._n_numbers = 0
        self._sum, self._low, self._high = 0.0, math.inf, -math.inf
        self._is_whole, self._is_text, self._has_gaps = True, False, False
        self._dtype, self._shape = np.dtype(bool), tuple[int, ...]()
        self._is_categorical = False
        self._stray: DatasetError | None = None
        self._labels: set[Label] = set()

    def add(self, cells: Cells) -> None:
        self._is_categorical = cells.is_categorical
        self._n_rows, self._is_text = self._n_rows + len(cells), self._is_text or cells.is_text
        if not self._is_discrete:
            self._add_numbers(cells)
        if self._is_discrete:
            self._labels.update(cells.labels()[0])
        elif not (self._shape or len(self._labels) > _MOST_OPTIONS):
            self._labels.update(cells.labels(_MOST_OPTIONS + 1)[0])

    def include(self, following: "Survey") -> None:
        """An option may be seen only in an episode's final observation."""
        self._labels |= following._labels - {None}

    def as_observation(self, may_be_index: bool) -> Column:
        if column := self._as_category():
            return column
        column = self._as_numbers()
        if self._has_gaps and not self._shape:
            # Rounded, so that it does not depend on the order of the rows.
            column = replace(column, fill=float(f"{self._sum / self._n_numbers:.6g}"))
        if self.kind == "index":
            raise InvalidHyperparameter(f"'index' is a kind of action, and {self.name!r} is an observation.")
        is_whole = self._dtype.kind in "iu" and not self._shape
        if is_whole and may_be_index and self.kind is None:
            return replace(column, kind="index")
        if is_whole:
            return replace(column, dtype=self.real_dtype, read_from=column.dtype)
        return replace(column, dtype=self.real_dtype) if self.kind == "real" else column

    def as_action(self, has_usual_name: bool) -> Column:
        if column := self._as_category():
            options = tuple(x for x in column.options if x is not None)
            gaps = [x for x in options if str(x).lower() in GAP_WORDS and str(x).lower() != "none"]
            if gaps and self.kind is None:
                raise self._unsure(f"has {gaps[0]!r}, which may be a missing action. Fill it in; or if it is a name")
            return replace(column, options=options)
        column = self._as_numbers()
        if self.kind is None and column.kind == "flag":
            return replace(column, dtype="bool")
        if self.kind == "index":
            return replace(column, kind="index", dtype="int64")
        if self.kind == "real" or self.is_real(has_usual_name):
            return replace(column, kind="real", dtype=self.real_dtype)
        if self._are_codes(has_usual_name):
            return replace(column, kind="index", dtype="int64")
        raise self.real_or_discrete("")

    def is_real(self, has_usual_name: bool) -> bool:
        if not self._is_whole or not self._is_text:
            return self._dtype.kind == "f"
        # Whatever wrote 14.0 held a real number, but 0.0, 1.0 and 2.0 are often codes that passed through floats.
        is_marked = all(self._decimal in x for x in self._labels if isinstance(x, str))
        return is_marked and not self._are_codes(has_usual_name)

    def real_or_discrete(self, beside: str) -> DatasetError:
        real, discrete, index = (f"kinds={ {self.name: kind} }" for kind in KINDS)
        return DatasetError(
            f"The actions in {self.name!r} are whole numbers from {self._low:g} to {self._high:g}{beside}, which may "
            f"be amounts or options. Give {real} for any amount in that range, {discrete} for just those seen, or "
            f"{index} for an env's numbered actions."
        )

    def numbered(self, column: Column) -> Column:
        """An index or a flag as a category, to stand beside columns of other kinds."""
        if column.shape:
            raise DatasetError(f"The column {self.name!r} holds lists of whole numbers, so it must be the only action.")
        options = (False, True) if column.kind == "flag" else range(min(int(self._low), 0), int(self._high) + 1)
        return Column(self.name, "category", options=tuple(options))

    @property
    def holds_numbers(self) -> bool:
        return self._n_numbers > 0 and self._as_category() is None

    @property
    def n_numbered(self) -> float:
        """The options that it would have as an index."""
        return self._high - min(self._low, 0) + 1

    @property
    def _is_discrete(self) -> bool:
        return self._is_categorical if self.kind is None else self.kind not in ("real", "index")

    @property
    def real_dtype(self) -> str:
        return np.result_type(self._dtype, np.float32).name

    def _are_codes(self, has_usual_name: bool) -> bool:
        count = self.n_numbered
        signs = has_usual_name + (count <= _MOST_NUMBERED) + (2 * len(self._labels) >= count)
        return bool(self._shape) or count < _FEW or (self._low <= 1 and signs >= 2)

    def _add_numbers(self, cells: Cells) -> None:
        numbers, is_word = cells.parsed(self._decimal)
        if is_word.any() and not self._stray:
            advice = f" Correct it, or if the column holds names, give kinds={{{self.name!r}: 'discrete'}}."
            self._stray = cells.not_a_number(is_word, self._decimal, advice if self.kind is None else "")
        self._dtype, self._shape = np.result_type(self._dtype, numbers), numbers.shape[1:]
        known = numbers[np.isfinite(numbers)]
        self._has_gaps |= known.size < numbers.size
        if known.size:
            self._n_numbers, self._sum = self._n_numbers + known.size, self._sum + known.sum(dtype=np.float64)
            self._low, self._high = min(self._low, float(known.min())), max(self._high, float(known.max()))
            self._is_whole = self._is_whole and not (known.dtype.kind == "f" and is_fraction(known).any())

    def _as_numbers(self) -> Column:
        if self._stray:
            raise self._stray
        if not self._n_numbers:
            raise DatasetError(f"The column {self.name!r} has no value in any row. Leave it out of keys.")
        words = {str(x).lower() for x in self._labels if x is not None} - {*GAP_WORDS}
        is_flag = self.kind is None and (self._dtype.kind == "b" or (bool(words) and words <= {*FLAG_WORDS}))
        return Column(self.name, "flag" if is_flag else "real", self._dtype.name, self._shape)

    def _as_category(self) -> Column | None:
        if self.kind in ("real", "index"):
            return None
        if not isinstance(self.kind, str | None):
            options = [as_label(x) for x in self.kind]
            options += [None] * (None in self._labels and None not in options)
            return Column(self.name, "category", options=tuple(options), is_listed=True)
        words = sorted(x for x in self._labels if isinstance(x, str))
        is_padded = any(_PADDED.fullmatch(x) for x in words)
        if self.kind is None:
            is_code = is_padded and self._is_whole and not self._stray
            if not (is_code or self._is_categorical) and (self._n_numbers or not self._stray):
                return None
            self._check_are_names(words)
        labels = self._labels if is_padded or not words else self._as_written_numbers(words)
        if labels == {None}:
            raise DatasetError(f"The column {self.name!r} has no value in any row. Leave it out of keys.")
        return Column(self.name, "category", options=in_order(labels))

    def _as_written_numbers(self, words: list[str]) -> set[Label]:
        """Codes in a CSV are the same options as in a table with types. Long ones would lose digits."""
        filled = [x for x in words if x.lower() not in GAP_WORDS]
        if not filled or max(map(len, filled)) > 15:
            return self._labels
        numbers = spelled_numbers(need("pyarrow").array(filled), self._decimal)
        if not np.isfinite(numbers).all():
            return self._labels
        are_flags = all(x.lower() in FLAG_WORDS for x in filled)
        labels = {bool(x) if are_flags else as_label(x) for x in numbers.tolist()}
        return labels | ({None} if len(filled) < len(self._labels) else set())

    def _check_are_names(self, words: list[str]) -> None:
        if len(words) > max(_FEW, self._n_rows // 2) or len(self._labels) > _MOST_OPTIONS:
            count = f"{len(words):,}{' or more' * (len(self._labels) > _MOST_OPTIONS)}"
            raise self._unsure(
                f"has {count} different values in {self._n_rows:,} rows, such as {listed(words, 3)}: too many to learn "
                "from. Leave it out, or make numbers of it; or if they are options"
            )
        if words and not self._is_categorical and all(_DATE_OR_AMOUNT.fullmatch(x) for x in words):
            raise self._unsure(f"has dates or amounts, such as {words[0]!r}. Make plain numbers of them; or as names")
        seen: dict[str, str] = {}
        for word in words:
            if (other := seen.setdefault(unicodedata.normalize("NFKC", word).casefold().rstrip("."), word)) != word:
                raise self._unsure(f"has both {other!r} and {word!r}. Spell them alike; or if they do differ")

    def _unsure(self, why: str) -> DatasetError:
        return DatasetError(f"The column {self.name!r} {why}, give kinds={{{self.name!r}: 'discrete'}}.")


def in_order(labels: set[Label]) -> tuple[Label, ...]:
    return tuple(sorted(labels, key=lambda x: (x is None, isinstance(x, str), x)))


def observation_columns(surveys: Sequence[Survey], have_usual_names: bool) -> tuple[Column, ...]:
    """One column of a type for whole numbers is the index of a state."""
    first = surveys[0]
    may_be_index = len(surveys) == 1 and (have_usual_names or first.n_numbered <= _MOST_NUMBERED)
    return tuple(survey.as_observation(may_be_index) for survey in surveys)


def action_columns(surveys: Sequence[Survey], have_usual_names: bool) -> tuple[Column, ...]:
    """`action_0`, `action_1` and so on are the entries of one vector, so that if one is real, all are."""
    undeclared = [survey for survey in surveys if survey.kind is None and survey.holds_numbers]
    if real := [survey.name for survey in undeclared if survey.is_real(have_usual_names)]:
        for survey in undeclared:
            if not (have_usual_names or survey.name in real or survey.as_action(False).kind == "flag"):
                raise survey.real_or_discrete(f", beside the real ones in {real[0]!r}")
            survey.kind = "real" if have_usual_names else None
    columns = [survey.as_action(have_usual_names) for survey in surveys]
    if not {"real", "category"} & {column.kind for column in columns}:
        return tuple(columns)
    pairs = zip(surveys, columns, strict=True)
    return tuple(survey.numbered(x) if x.kind in ("index", "flag") else x for survey, x in pairs)

"""The abstract `Table`, and conversions of its columns."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from datetime import date, timedelta
from numbers import Number, Real
from typing import Any, Self

import joblib
import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._typing import Floats, Indices, Mask

RowIndexer = slice | Indices

# From this magnitude on, float64 cannot represent every integer.
_MAX_EXACT_INTEGER = 2**53


class Table(ABC):
    """Rows and columns in the user's container, which `native` holds."""

    labels: Any = None  # the row labels, if the rows were converted from another container

    def __init__(self, native: Any) -> None:
        self.native = native
        self.shape: tuple[int, int] = native.shape

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def names(self) -> list[Any] | None:
        """The column labels of a frame."""
        return None

    @property
    def index(self) -> Any:
        """The row labels of a pandas frame, or else the row indices."""
        return np.arange(len(self)) if self.labels is None else self.labels

    @abstractmethod
    def take(self, rows: RowIndexer) -> Self:
        """Select rows by integer index."""

    @abstractmethod
    def get_column(self, column_index: int) -> NDArray[Any]:
        """Return numbers as floats, times as NumPy times, and labels as objects or None."""

    def factorize_column(self, column_index: int) -> tuple[Indices, NDArray[Any]] | None:
        """Return codes and labels such that `labels[codes]` is the column, if that is quick."""
        return None

    @abstractmethod
    def convert_table(self, other: "Table") -> Self:
        """Convert the rows of `other` to this table's container type."""

    @abstractmethod
    def stack_rows(self, other: Self) -> Self:
        """Append the rows of `other`. This table must be a result of `other.convert_table`."""

    @abstractmethod
    def build_masked_rows(
        self,
        present_rows: Indices,
        absent_rows: Indices,
        coalitions: Mask,
        column_to_feature: Indices,
    ) -> Any:
        """Return masked rows in the native container.

        Column j of row i comes from row `present_rows[i]` if
        `coalitions[i, column_to_feature[j]]`, and otherwise from row `absent_rows[i]`.
        """

    @abstractmethod
    def compose_rows(self, source_rows: Indices, numeric_columns: dict[int, NDArray[Any]]) -> Self:
        """Build rows entry by entry.

        Entry (i, j) is `numeric_columns[j][i]` if j is a key, and otherwise comes from row
        `source_rows[i, j]`.
        """

    @abstractmethod
    def build_row(self, entries: list[Any]) -> Self:
        """Return one row of `entries` (None if missing), in this table's dtypes where they fit."""

    def to_floats(self) -> Floats | None:
        """Return the whole table as floats, or None if any column is not numeric."""
        return None

    def has_plain_entries(self, reference: Self) -> bool:
        """Return whether the dtypes are those of `reference`, and any objects are strings.

        Entries for which `get_column` returns equal values are then identical.
        """
        return False

    def get_zoned_times(self, column_index: int) -> NDArray[np.object_] | None:
        """Return a column of times in its time zone, if it has one. `get_column` returns UTC."""
        return None

    def clear_columns(self, column_indices: Indices) -> Self:
        """Return a table whose `column_indices` are missing, or zero if the dtype forbids that."""
        return self._clear_columns(column_indices) if len(column_indices) else self

    def fill_placeholders(self, column_indices: Indices) -> Self:
        """Return a table whose `column_indices` are constant, for models that reject NaN."""
        return self._fill_constant(column_indices) if len(column_indices) else self

    @abstractmethod
    def _fill_constant(self, column_indices: Indices) -> Self:
        """Return a copy with 1, in each column's dtype, in `column_indices` (at least one)."""

    def get_category_order(self, column_index: int) -> list[Any] | None:
        """Return the categories of an ordered categorical column, in ascending order."""
        return None

    @abstractmethod
    def _clear_columns(self, column_indices: Indices) -> Self:
        """Return a copy with `column_indices` (at least one) cleared."""

    @abstractmethod
    def get_entries(self, column_index: int) -> NDArray[Any]:
        """Return a column's exact entries, as objects if a conversion would round or merge any."""

    def compute_entry_keys(self) -> NDArray[np.int64]:
        """Return integers that are equal only where no model could distinguish the entries."""
        return np.column_stack([compute_keys(self.get_entries(j)) for j in range(self.shape[1])])

    def get_display_values(self) -> NDArray[Any]:
        """Return the entries as one array: floats if that is lossless, and otherwise objects."""
        numbers = self.to_floats()
        if numbers is not None and not _may_be_rounded(numbers):
            return numbers
        columns = [self.get_column(j) for j in range(self.shape[1])]
        for j, values in enumerate(columns):
            if values.dtype == float and _may_be_rounded(values):
                entries = self.get_entries(j)
                if entries.dtype.kind != "f":
                    columns[j] = replace_missing_markers(entries)
            elif values.dtype.kind == "M" and (times := self.get_zoned_times(j)) is not None:
                columns[j] = times
        if any(values.dtype != float for values in columns):
            columns = [values.astype(object) for values in columns]
        return np.column_stack(columns)


def _may_be_rounded(numbers: Floats) -> bool:
    return bool(
        np.fmax.reduce(numbers, axis=None) >= _MAX_EXACT_INTEGER
        or np.fmin.reduce(numbers, axis=None) <= -_MAX_EXACT_INTEGER
    )


def compute_keys(values: NDArray[Any]) -> NDArray[np.int64]:
    """Return an integer key for each entry, from its bits, or from an object's type and `repr`.

    So None is not NaN, 1 is not "1" or True, -0.0 is not 0.0, and no digit is lost.
    """
    if values.dtype.kind in "biufmM" and values.itemsize <= 8:
        return values.view(f"i{values.itemsize}").astype(np.int64, copy=False)
    identifiers = [
        x if type(x) is str else (type(x), repr(x) if _has_exact_repr(x) else id(x))
        for x in values.ravel().tolist()
    ]
    return factorize_labels(identifiers)[0].astype(np.int64).reshape(values.shape)


def _has_exact_repr(value: Any) -> bool:
    return value is None or isinstance(value, Number | bytes | date | timedelta | np.generic)


def normalize_column(values: NDArray[Any]) -> NDArray[Any]:
    """Convert `values` to the dtype that `Table.get_column` returns."""
    if values.dtype.kind in "iuf":
        return values.astype(np.float64)
    if values.dtype.kind in "mM":
        return values.astype(f"{values.dtype.kind}8[us]")
    labels = replace_missing_markers(values)
    label_types = set(map(type, labels)) - {type(None)}
    if all(issubclass(label_type, Real) and label_type is not bool for label_type in label_types):
        return labels.astype(np.float64)
    return labels


def replace_missing_markers(values: NDArray[Any]) -> NDArray[np.object_]:
    """Copy `values` into an object array, with None for every kind of missing value."""
    labels = values.astype(object)
    if pandas := nw.dependencies.get_pandas():
        labels[pandas.isna(labels)] = None
    else:
        labels[[isinstance(label, Real) and label != label for label in labels]] = None
    return labels


def to_numeric_array(entries: list[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return numbers and None as an array of `dtype`, or of floats if its integers lose any."""
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if not all(x is not None and x % 1 == 0 and limits.min <= x <= limits.max for x in entries):
            dtype = np.dtype(np.float64)
    return np.array(entries, dtype)


def as_floats(values: NDArray[Any]) -> Floats:
    """Return a column of numbers or times as floats."""
    if values.dtype.kind in "mM":
        return np.where(np.isnat(values), np.nan, values.view(np.int64))
    return values


def hash_containers(labels: Iterable[Any]) -> list[Hashable]:
    """Replace each label that cannot be a key of a dict by a digest of its content."""
    return [x if isinstance(x, Hashable) else joblib.hash(x) for x in labels]


def factorize_labels(labels: Iterable[Any]) -> tuple[Floats, list[Hashable]]:
    """Return codes in order of appearance, with NaN for None, and the distinct labels."""
    try:
        levels = dict.fromkeys(labels)
    except TypeError:  # cells that hold lists or arrays
        return factorize_labels(hash_containers(labels))
    levels.pop(None, None)
    level_to_code: dict[Any, float] = {level: code for code, level in enumerate(levels)}
    level_to_code[None] = np.nan
    return np.fromiter(map(level_to_code.__getitem__, labels), np.float64), list(levels)

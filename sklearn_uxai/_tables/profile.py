"""Records the training columns' categories and ranges, and encodes tables as floats."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._compiled.kernel import as_contiguous, kernel
from sklearn_uxai._tables.arrays import SparseTable, to_dense_array
from sklearn_uxai._tables.base import Table, as_floats, factorize_labels, hash_containers
from sklearn_uxai._tables.containers import as_table
from sklearn_uxai._typing import Floats, Indices, Mask

# A column with no more levels than this is never free text, however few rows it has.
# tests/results/test_privacy.py checks that free text is detected.
_MAX_LEVELS = 50
# Fewer labels are looked up faster one by one.
_MIN_FACTORIZED_ROWS = 256


@dataclass(frozen=True, eq=False)
class ColumnProfile:
    """Each column's levels, range and missingness. Codes are in order of decreasing frequency."""

    levels: dict[int, NDArray[np.object_]]
    low: Floats
    high: Floats
    has_missing: Mask

    @classmethod
    def from_table(cls, table: Table, categorical_columns: Collection[int] = ()) -> Self:
        """Profile `table`. The `categorical_columns` get levels even if they hold only numbers."""
        n_columns = table.shape[1]
        has_missing = np.zeros(n_columns, bool)
        if isinstance(table, SparseTable):
            matrix = table.native.astype(np.float64)
            has_missing[matrix.indices[np.isnan(matrix.data)]] = True
            low = matrix.nanmin(axis=0).toarray().ravel()
            high = matrix.nanmax(axis=0).toarray().ravel()
            return cls({}, low, high, has_missing)
        if not categorical_columns and (numbers := table.to_floats()) is not None:
            has_missing = np.asarray(np.isnan(numbers).any(axis=0))
            return cls({}, np.fmin.reduce(numbers), np.fmax.reduce(numbers), has_missing)
        levels = {}
        low = np.empty(n_columns)
        high = np.empty(n_columns)
        for j in range(n_columns):
            values = table.get_column(j)
            if values.dtype == object or j in categorical_columns:
                values, labels = factorize_labels(_as_labels(values))
                counts = np.bincount(values[~np.isnan(values)].astype(np.intp))
                levels[j] = np.fromiter(labels, object)[np.argsort(-counts, kind="stable")]
            values = as_floats(values)
            low[j] = np.fmin.reduce(values)
            high[j] = np.fmax.reduce(values)
            has_missing[j] = np.isnan(values).any()
        return cls(levels, low, high, has_missing)

    def clear_column_statistics(self, columns: Collection[int]) -> Self:
        """Return a profile without statistics of `columns`, so that no value in them is novel."""
        levels = {
            j: labels[:0].copy() if j in columns else labels for j, labels in self.levels.items()
        }
        is_cleared = np.isin(np.arange(len(self.low)), list(columns))
        low = np.where(is_cleared, -np.inf, self.low)
        high = np.where(is_cleared, np.inf, self.high)
        return type(self)(levels, low, high, self.has_missing | is_cleared)

    def encode_table(self, table: Table) -> Floats:
        """Return the table as floats: NaN if missing, and -1 for an unseen category."""
        numbers = None if self.levels else table.to_floats()
        if numbers is not None:
            return numbers
        return np.column_stack([self.encode_column(table, j) for j in range(table.shape[1])])

    def encode_column(self, table: Table, column_index: int) -> Floats:
        """Return one column of `encode_table`."""
        if column_index in self.levels:
            return encode_label_column(table, column_index, self.levels[column_index])
        values = table.get_column(column_index)
        if values.dtype != object:
            return as_floats(values)
        if not self.low[column_index] > -np.inf:
            # The column was all missing in training, or was cleared, so every label is unseen.
            return encode_labels(values, np.empty(0, object))
        try:
            return values.astype(np.float64)
        except (TypeError, ValueError) as error:
            name = table.names[column_index] if table.names else column_index
            raise ValueError(
                f"Column {name!r} held numbers in fit, but is now non-numeric: {error}."
            ) from None

    def is_novel(self, table: Table) -> Mask:
        """Mark rows with an unseen category, a new missing value or a number out of range."""
        return self.find_novel_codes(self.encode_table(table))

    def find_novel_codes(self, codes: Floats) -> Mask:
        """Mark the novel rows, given the result of `encode_table`."""
        is_novel = np.empty(len(codes), bool)
        _mark_novel_rows(
            *map(as_contiguous, (codes, self.low, self.high, self.has_missing)), is_novel
        )
        return is_novel

    def mark_known_codes(self, codes: Floats) -> Mask:
        """Mark the entries of `encode_table` that are like some in the profiled rows."""
        is_in_range = (codes >= self.low) & (codes <= self.high)
        return is_in_range | (np.isnan(codes) & self.has_missing)


@kernel
def _mark_novel_rows(
    codes: Floats, low: Floats, high: Floats, has_missing: Mask, is_novel: Mask
) -> None:
    """Apply `ColumnProfile.mark_known_codes` to whole rows, in one pass over them."""
    for i in range(len(codes)):
        row = codes[i]
        unknown_count = 0
        for j in range(len(row)):
            is_in_range = (row[j] >= low[j]) & (row[j] <= high[j])
            unknown_count += not (is_in_range | (np.isnan(row[j]) & has_missing[j]))
        is_novel[i] = unknown_count > 0


def is_free_text(n_levels: int, n_rows: int) -> bool:
    """Return whether a new row is likely to have a new label, as in a column of names."""
    return n_levels > max(_MAX_LEVELS, n_rows / 2)


def _as_labels(values: NDArray[Any]) -> NDArray[np.object_]:
    if values.dtype == object:
        return values
    return np.where(np.isnan(as_floats(values)), None, values.astype(object))  # type: ignore[call-overload]


def encode_labels(values: NDArray[Any], levels: Iterable[Any]) -> Floats:
    """Return the index of each label in `levels`: -1 if absent, NaN if missing."""
    level_to_index: dict[Any, float] = {level: index for index, level in enumerate(levels)}
    level_to_index[None] = np.nan
    labels = _as_labels(values).tolist()
    try:
        return np.fromiter(map(level_to_index.get, labels, repeat(-1)), np.float64)
    except TypeError:  # cells that hold lists or arrays
        return encode_labels(np.fromiter(hash_containers(labels), object), level_to_index)


def encode_label_column(table: Table, column_index: int, levels: Iterable[Any]) -> Floats:
    """Apply `encode_labels` to a column, through its distinct labels if it is long."""
    is_long = len(table) >= _MIN_FACTORIZED_ROWS
    if is_long and (factorization := table.factorize_column(column_index)):
        codes, labels = factorization
        return encode_labels(labels, levels)[codes]
    return encode_labels(table.get_column(column_index), levels)


def get_all_columns(X: Any) -> Floats:
    """Return every column as floats, as (n_columns, n_rows)."""
    return as_table(X).get_display_values().astype(np.float64, copy=False).T


def get_numeric_columns(
    X: Any,
    columns: Indices,
    *,
    absent_value: float = 0.0,
    categories: Mapping[int, Sequence[Any]] | None = None,
) -> Floats:
    """Return the ascending `columns` of X as floats. The result may share memory with X.

    A column in `categories` gives each label's index there, or -1. Entries that a sparse matrix
    does not store become `absent_value`.
    """
    table = as_table(X)
    if isinstance(table, SparseTable):
        return to_dense_array(table.native[:, columns], absent_value)
    numbers = None if categories else table.to_floats()
    if numbers is not None:
        return numbers if len(columns) == numbers.shape[1] else numbers.take(columns, axis=1)
    return np.column_stack(
        [
            encode_label_column(table, j, categories[j])
            if categories and j in categories
            else table.get_column(j).astype(np.float64)
            for j in columns
        ]
    )

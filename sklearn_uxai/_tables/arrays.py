"""The `Table` of a dense array, and that of a sparse matrix."""

from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from sklearn_uxai._compiled.kernel import as_contiguous, kernel
from sklearn_uxai._tables.base import (
    RowIndexer,
    Table,
    compute_keys,
    normalize_column,
    to_numeric_array,
)
from sklearn_uxai._typing import Floats, Indices, Mask

# Marks an entry that a sparse matrix does not store, since a stored zero means something else.
_ABSENT = float(np.finfo(np.float64).smallest_subnormal)
# The key of such an entry: the bits of `-_ABSENT`, which no real data contains.
_ABSENT_KEY = np.iinfo(np.int64).min + 1


class DenseTable(Table):
    """A two-dimensional array of any dtype."""

    def take(self, rows: RowIndexer) -> Self:
        return type(self)(self.native[rows])

    def get_column(self, column_index: int) -> NDArray[Any]:
        return normalize_column(self.native[:, column_index])

    def to_floats(self) -> Floats | None:
        return np.asarray(self.native, np.float64) if self.native.dtype.kind in "iuf" else None

    def get_entries(self, column_index: int) -> NDArray[Any]:
        return self.native[:, column_index]

    def has_plain_entries(self, reference: Self) -> bool:
        return bool(self.native.dtype == reference.native.dtype != object)

    def compute_entry_keys(self) -> NDArray[np.int64]:
        return compute_keys(self.native)

    def _clear_columns(self, column_indices: Indices) -> Self:
        rows = self.native.copy()
        dtype = self.native.dtype
        missing_values = {"f": np.nan, "O": None}
        rows[:, column_indices] = missing_values.get(dtype.kind, np.zeros((), dtype))
        return type(self)(rows)

    def _fill_constant(self, column_indices: Indices) -> Self:
        rows = self.native.copy()
        rows[:, column_indices] = 1
        return type(self)(rows)

    def convert_table(self, other: Table) -> Self:
        if isinstance(other, type(self)):
            return other
        if self.native.dtype.kind not in "iuO" or isinstance(other, SparseTable):
            return type(self)(other.get_display_values())
        columns = [other.get_entries(j) for j in range(other.shape[1])]
        is_integer = all(np.can_cast(values.dtype, np.int64) for values in columns)
        if self.native.dtype == object or is_integer:
            dtype = object if self.native.dtype == object else np.int64
            return type(self)(np.column_stack([values.astype(dtype) for values in columns]))
        return type(self)(other.get_display_values())

    def stack_rows(self, other: Self) -> Self:
        return type(self)(as_contiguous(np.concatenate([self.native, other.native])))

    def build_masked_rows(
        self,
        present_rows: Indices,
        absent_rows: Indices,
        coalitions: Mask,
        column_to_feature: Indices,
    ) -> Any:
        if self.native.dtype not in (np.float32, np.float64):
            is_present = coalitions[:, column_to_feature]
            return np.where(is_present, self.native[present_rows], self.native[absent_rows])
        masked_rows = np.empty((len(present_rows), self.shape[1]), self.native.dtype)
        is_one_to_one = np.array_equal(column_to_feature, np.arange(coalitions.shape[1]))
        is_present = coalitions if is_one_to_one else coalitions.take(column_to_feature, axis=1)
        _fill_masked_rows(
            as_contiguous(self.native),
            present_rows,
            absent_rows,
            as_contiguous(is_present),
            masked_rows,
        )
        return masked_rows

    def compose_rows(self, source_rows: Indices, numeric_columns: dict[int, NDArray[Any]]) -> Self:
        rows = self.native[source_rows, np.arange(self.shape[1])]
        if numeric_columns and rows.dtype.kind in "iu":
            rows = rows.astype(np.float64)
        for column_index, values in numeric_columns.items():
            rows[:, column_index] = values
        return type(self)(rows)

    def build_row(self, entries: list[Any]) -> Self:
        if self.native.dtype.kind in "iuf":
            return type(self)(to_numeric_array(entries, self.native.dtype)[None])
        row = np.fromiter(entries, object)[None]
        return type(self)(row if self.native.dtype == object else np.array(row.tolist()))


class SparseTable(Table):
    """A CSR matrix. Stored zeros are kept: to XGBoost only an absent entry is missing."""

    def __init__(self, native: Any) -> None:
        if not native.has_canonical_format:
            native = native.copy()
            native.sum_duplicates()
        super().__init__(native)

    @cached_property
    def _csc_matrix(self) -> Any:
        return self.native.tocsc()

    def take(self, rows: RowIndexer) -> Self:
        return type(self)(self.native[rows])

    def get_column(self, column_index: int) -> NDArray[Any]:
        return self.get_entries(column_index).astype(np.float64)

    def to_floats(self) -> Floats:
        return np.asarray(self.native.toarray(), np.float64)

    def get_entries(self, column_index: int) -> NDArray[Any]:
        return self._csc_matrix[:, [column_index]].toarray().ravel()

    def compute_entry_keys(self) -> NDArray[np.int64]:
        entries = self.native.tocoo()
        keys = np.full(self.shape, _ABSENT_KEY)
        keys[entries.row, entries.col] = compute_keys(entries.data)
        return keys

    def _clear_columns(self, column_indices: Indices) -> Self:
        rows = self.native.copy()
        rows.data[np.isin(rows.indices, column_indices)] = 0
        return type(self)(rows)

    _fill_constant = _clear_columns  # zero is not a missing value

    def convert_table(self, other: Table) -> Self:
        if isinstance(other, type(self)):
            return other
        return type(self)(type(self.native)(other.get_display_values().astype(np.float64)))

    def stack_rows(self, other: Self) -> Self:
        return type(self)(sparse.vstack([self.native, other.native], format="csr"))

    def build_masked_rows(
        self,
        present_rows: Indices,
        absent_rows: Indices,
        coalitions: Mask,
        column_to_feature: Indices,
    ) -> Any:
        indptr = as_contiguous(self.native.indptr, np.intp)
        columns = as_contiguous(self.native.indices, np.intp)
        row_lengths = np.diff(indptr)
        max_entry_count = row_lengths[present_rows].sum() + row_lengths[absent_rows].sum()
        entries = np.empty(max_entry_count, np.intp)
        masked_indptr = np.zeros(len(present_rows) + 1, np.int32)
        _select_masked_entries(
            indptr,
            columns,
            present_rows,
            absent_rows,
            coalitions,
            column_to_feature,
            entries,
            masked_indptr,
        )
        entries = entries[: masked_indptr[-1]]
        return type(self.native)(
            (self.native.data[entries], columns[entries].astype(np.int32), masked_indptr),
            shape=(len(present_rows), self.shape[1]),
        )

    def compose_rows(self, source_rows: Indices, numeric_columns: dict[int, NDArray[Any]]) -> Self:
        distinct_rows, inverse = np.unique(source_rows, return_inverse=True)
        dense_table = DenseTable(to_dense_array(self.take(distinct_rows).native, _ABSENT))
        rows = dense_table.compose_rows(inverse.reshape(source_rows.shape), numeric_columns).native
        for j in numeric_columns:
            rows[rows[:, j] == 0, j] = _ABSENT
        stored_indices = np.nonzero(rows != _ABSENT)
        coordinates = tuple(indices.astype(np.int32) for indices in stored_indices)
        return type(self)(type(self.native)((rows[stored_indices], coordinates), shape=rows.shape))

    def build_row(self, entries: list[Any]) -> Self:
        return type(self)(type(self.native)(to_numeric_array(entries, self.native.dtype)[None]))


def to_dense_array(matrix: Any, fill_value: float) -> Floats:
    """Return a sparse `matrix` as a float array, with `fill_value` where no entry is stored."""
    entries = matrix.tocoo()
    dense = np.full(matrix.shape, fill_value)
    dense[entries.row, entries.col] = entries.data
    return dense


@kernel
def _fill_masked_rows(
    rows: NDArray[np.floating],
    present_rows: Indices,
    absent_rows: Indices,
    is_present: Mask,
    masked_rows: NDArray[np.floating],
) -> None:
    """Copy each entry of `masked_rows` from one of two `rows`, without a branch."""
    for i in range(len(present_rows)):
        present_row = rows[present_rows[i]]
        absent_row = rows[absent_rows[i]]
        is_column_present = is_present[i]
        masked_row = masked_rows[i]
        for j in range(len(masked_row)):
            present_value = present_row[j]
            absent_value = absent_row[j]
            masked_row[j] = present_value if is_column_present[j] else absent_value


@kernel
def _select_masked_entries(
    indptr: Indices,
    columns: Indices,
    present_rows: Indices,
    absent_rows: Indices,
    coalitions: Mask,
    column_to_feature: Indices,
    entries: Indices,
    masked_indptr: NDArray[np.int32],
) -> None:
    """Write to `entries` the indices of the stored entries of each masked row, in column order."""
    # To avoid a branch, each candidate is written, and `entry_count` advances only if it is used.
    entry_count = 0
    for i in range(len(present_rows)):
        present_index = indptr[present_rows[i]]
        present_end = indptr[present_rows[i] + 1]
        absent_index = indptr[absent_rows[i]]
        absent_end = indptr[absent_rows[i] + 1]
        while present_index < present_end or absent_index < absent_end:
            if absent_index == absent_end or (
                present_index < present_end and columns[present_index] < columns[absent_index]
            ):
                entries[entry_count] = present_index
                entry_count += coalitions[i, column_to_feature[columns[present_index]]]
                present_index += 1
            else:
                entries[entry_count] = absent_index
                entry_count += not coalitions[i, column_to_feature[columns[absent_index]]]
                absent_index += 1
        masked_indptr[i + 1] = entry_count

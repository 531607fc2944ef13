"""The `Table` of a data frame: any that narwhals supports. pandas' has a subclass."""

from functools import cached_property
from typing import Any, ClassVar, Self

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._tables.base import (
    RowIndexer,
    Table,
    normalize_column,
    replace_missing_markers,
)
from sklearn_uxai._typing import Floats, Indices, Mask

# The narwhals dtypes of string labels, between which a cast changes no value.
_LABEL_DTYPES = (nw.String, nw.Categorical, nw.Enum)


def _is_lossless_cast(series: Any, dtype: Any) -> bool:
    """Return whether `series` has a different dtype, and a cast to `dtype` preserves it."""
    if series.dtype == dtype or dtype.is_numeric():
        return series.dtype != dtype and series.is_null().all()
    if dtype == nw.Enum and series.dtype in _LABEL_DTYPES:
        return set(series.drop_nulls().unique()) <= set(dtype.categories)
    is_label_cast = dtype in _LABEL_DTYPES and series.dtype in _LABEL_DTYPES
    is_time_cast = dtype.is_temporal() and series.dtype == type(dtype)
    return is_label_cast or is_time_cast or series.is_null().all()


def _find_common_dtype(left: Any, right: Any) -> Any:
    if left.dtype in _LABEL_DTYPES or right.dtype in _LABEL_DTYPES:
        return nw.String
    if left.dtype.is_integer() and right.dtype.is_integer():  # a model may treat them as labels
        max_value = max(left.max() or 0, right.max() or 0)
        return nw.UInt64 if max_value > np.iinfo(np.int64).max else nw.Int64
    return nw.Float64


class FrameTable(Table):
    """Any eager frame that narwhals supports, such as polars'."""

    # The arguments with which the native `drop` ignores a missing column.
    _LENIENT_DROP_OPTIONS: ClassVar[dict[str, str | bool]] = {"strict": False}

    @cached_property
    def _frame(self) -> Any:
        return nw.from_native(self.native, eager_only=True)

    @property
    def names(self) -> list[Any]:
        return list(self._frame.columns)

    def take(self, rows: RowIndexer) -> Self:
        if isinstance(rows, slice):  # narwhals treats a slice of NumPy integers as a column slice
            rows = slice(*rows.indices(len(self)))
        return type(self)(self._frame[rows, :].to_native())

    def get_column(self, column_index: int) -> NDArray[Any]:
        series = self._frame[:, int(column_index)]
        if series.dtype.is_numeric():
            return np.asarray(series.cast(nw.Float64).to_numpy(), np.float64)
        if series.dtype in (nw.Categorical, nw.Enum):
            return replace_missing_markers(np.fromiter(series.to_list(), object))
        if series.dtype.is_nested():
            return np.fromiter(series.to_list(), object)
        return normalize_column(series.to_numpy())

    def to_floats(self) -> Floats | None:
        if all(dtype.is_integer() or dtype.is_float() for dtype in self._frame.schema.dtypes()):
            return np.asarray(self._frame.to_numpy(), np.float64)
        return None

    def get_entries(self, column_index: int) -> NDArray[Any]:
        series = self._frame[:, int(column_index)]
        is_number = series.dtype.is_integer() or series.dtype.is_float()
        if series.dtype.is_temporal() or (is_number and not series.null_count()):
            return series.to_numpy()
        return np.fromiter(series.to_list(), object)

    def get_zoned_times(self, column_index: int) -> NDArray[np.object_] | None:
        series = self._frame[:, int(column_index)]
        if not getattr(series.dtype, "time_zone", None):
            return None
        return replace_missing_markers(np.fromiter(series.to_list(), object))

    def _clear_columns(self, column_indices: Indices) -> Self:
        schema = self._frame.schema
        names = [self.names[j] for j in column_indices]
        dtypes = {
            name: nw.Categorical if schema[name] == nw.Enum else schema[name] for name in names
        }
        null_columns = {name: nw.lit(None, dtype) for name, dtype in dtypes.items()}
        return type(self)(self._frame.with_columns(**null_columns).to_native())

    def _fill_constant(self, column_indices: Indices) -> Self:
        constants = {}
        for name in (self.names[j] for j in column_indices):
            dtype = self._frame.schema[name]
            constant = nw.lit("1" if dtype in _LABEL_DTYPES else 1)
            constants[name] = constant.cast(nw.Categorical if dtype == nw.Enum else dtype)
        return type(self)(self._frame.with_columns(**constants).to_native())

    def get_category_order(self, column_index: int) -> list[Any] | None:
        series = self._frame[:, int(column_index)]
        return series.cat.get_categories().to_list() if nw.is_ordered_categorical(series) else None

    def drop_column(self, column_index: int) -> Any:
        """Return a native frame without a column, whose `drop` ignores missing columns."""
        name = self.names[column_index]
        frame_type = type(self.native)

        def drop(frame: Any, *labels: Any, **options: Any) -> Any:
            return frame_type.drop(frame, *labels, **options | self._LENIENT_DROP_OPTIONS)

        namespace = {"drop": drop, "_constructor": property(type)}
        lenient_type = type(frame_type.__name__, (frame_type,), namespace)
        return lenient_type(self._frame.drop([name]).to_native())

    def convert_table(self, other: Table) -> Self:
        if type(other) is type(self) and type(other.native) is type(self.native):
            return self._with_matching_dtypes(other.native)
        columns = {name: self._convert_column(other, j) for j, name in enumerate(self.names)}
        return self._with_matching_dtypes(self._build_frame(columns).to_native())

    def _convert_column(self, other: Table, column_index: int) -> Any:
        """Return another container's column, in a form from which a frame infers its dtype."""
        values = other.get_entries(column_index)
        if values.dtype.kind in "iumM":
            return values
        if values.dtype == object and all(type(x) is int for x in values):
            return list(values)
        values = other.get_column(column_index)
        return list(values) if values.dtype == object else values

    def _build_frame(self, columns: dict[Any, Any]) -> Any:
        return nw.from_dict(columns, backend=self._frame.implementation)

    def _with_matching_dtypes(self, native: Any) -> Self:
        frame = nw.from_native(native, eager_only=True)
        cast_columns = [
            series.cast(dtype)
            for dtype, series in zip(self._frame.schema.dtypes(), frame.iter_columns(), strict=True)
            if _is_lossless_cast(series, dtype)
        ]
        return type(self)(frame.with_columns(cast_columns).to_native() if cast_columns else native)

    def stack_rows(self, other: Self) -> Self:
        column_pairs = zip(self._frame.iter_columns(), other._frame.iter_columns(), strict=True)
        upcasts = [
            nw.col(left.name).cast(_find_common_dtype(left, right))
            for left, right in column_pairs
            if left.dtype != right.dtype
        ]
        frames = [table._frame.with_columns(upcasts) for table in (self, other)]
        return type(self)(nw.concat(frames).to_native())

    def build_masked_rows(
        self,
        present_rows: Indices,
        absent_rows: Indices,
        coalitions: Mask,
        column_to_feature: Indices,
    ) -> Any:
        offsets = present_rows - absent_rows
        return self._gather_entries(
            [absent_rows + offsets * coalitions[:, feature] for feature in column_to_feature]
        )

    def _gather_entries(self, source_rows: list[Indices]) -> Any:
        """Build a native frame whose column j holds the entries at `source_rows[j]`."""
        columns = zip(self._frame.iter_columns(), source_rows, strict=True)
        return self._build_frame(
            {series.name: series[rows].to_native() for series, rows in columns}
        ).to_native()

    def compose_rows(self, source_rows: Indices, numeric_columns: dict[int, NDArray[Any]]) -> Self:
        rows = nw.from_native(self._gather_entries(list(source_rows.T)), eager_only=True)
        names = self.names
        backend = rows.implementation
        columns = [
            nw.new_series(names[j], values, backend=backend)
            for j, values in numeric_columns.items()
        ]
        return type(self)(rows.with_columns(columns).to_native())

    def build_row(self, entries: list[Any]) -> Self:
        columns = {}
        for (name, dtype), entry in zip(self._frame.schema.items(), entries, strict=True):
            series = nw.new_series(name, [entry], backend=self._frame.implementation)
            is_whole = series.dtype.is_numeric() and entry % 1 == 0
            if series.dtype.is_numeric() and (dtype.is_float() or is_whole and dtype == nw.Int64):
                series = series.cast(dtype)
            columns[name] = series.to_native()
        return self._with_matching_dtypes(self._build_frame(columns).to_native())

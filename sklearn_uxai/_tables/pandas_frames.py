"""The `Table` of a pandas frame."""

from datetime import date
from functools import cached_property
from numbers import Real
from operator import is_
from typing import Any, ClassVar, Self

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._tables.base import (
    RowIndexer,
    Table,
    compute_keys,
    normalize_column,
    to_numeric_array,
)
from sklearn_uxai._tables.frames import FrameTable
from sklearn_uxai._typing import Floats, Indices


def _align_dtype(series: Any, dtype: Any) -> Any:
    """Convert a column that concatenation with one of `dtype` would upcast to float or object."""
    if dtype.kind in "mM":
        series = series.infer_objects()  # a transposed row holds objects
        has_time_zones = hasattr(dtype, "tz") and hasattr(series.dtype, "tz")
        return series.dt.tz_convert(dtype.tz) if has_time_zones else series
    if dtype.kind in "iuf" and series.dtype == object and series.isna().all():
        return series.where(series.notna(), np.nan).astype(np.float64)
    if {dtype.kind, series.dtype.kind} == {"i", "u"} and series.notna().all():
        limits = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
        if limits.min <= int(series.min()) and int(series.max()) <= limits.max:
            return series.astype(dtype)
    return series


def _has_same_categories(dtype: Any, other_dtype: Any) -> bool:
    """Return whether equal codes mean the same. Equal dtypes may list labels in another order."""
    return (
        other_dtype.name == "category"
        and other_dtype.ordered == dtype.ordered
        and other_dtype.categories.identical(dtype.categories)
    )


class PandasTable(FrameTable):
    """A pandas frame, whose index and per-column categories need special handling."""

    _LENIENT_DROP_OPTIONS: ClassVar[dict[str, str | bool]] = {"errors": "ignore"}

    def __init__(self, native: Any) -> None:
        if native.columns.has_duplicates:
            duplicate_names = list(native.columns[native.columns.duplicated()].unique())
            raise ValueError(f"Column names must be unique, got duplicates {duplicate_names}.")
        super().__init__(native)

    @property
    def names(self) -> list[Any]:
        return self.native.columns.tolist()

    @property
    def index(self) -> Any:
        return self.native.index

    def take(self, rows: RowIndexer) -> Self:
        if isinstance(rows, slice) and rows.indices(len(self)) == (0, len(self), 1):
            return self  # with its cached columns
        return type(self)(self.native.iloc[rows])

    def get_column(self, column_index: int) -> NDArray[Any]:
        values = self._arrays[column_index]
        if isinstance(values, np.ndarray) and values.dtype.kind in "iuf":
            return values.astype(np.float64)
        if column_index in self._labels:
            return self._labels[column_index][values.codes]
        series = self._series[column_index]
        if series.dtype.kind in "iuf":
            return series.to_numpy(np.float64, na_value=np.nan)
        if series.dtype.kind in "mM":
            time_dtype = np.dtype(f"{series.dtype.kind}8[us]")
            if series.dtype.type is date:  # Arrow dates do not accept NaT as `na_value`
                return series.to_numpy(object, na_value=None).astype(time_dtype)
            return series.to_numpy(time_dtype, na_value=time_dtype.type("NaT", "us"))
        return normalize_column(series.to_numpy(object))

    def factorize_column(self, column_index: int) -> tuple[Indices, NDArray[Any]] | None:
        values = self._arrays[column_index]
        if column_index in self._labels:
            return values.codes, self._labels[column_index]
        if values.dtype.type is not str:
            return None
        codes, strings = values.factorize()  # -1 for a missing value
        return codes, np.fromiter([*strings, None], object)

    @property
    def categorical_columns(self) -> list[int]:
        """The indices of the columns whose dtype is categorical."""
        return list(self._labels)

    def to_floats(self) -> Floats | None:
        if all(dtype.kind in "iuf" for dtype in self._dtypes):
            return self.native.to_numpy(np.float64, na_value=np.nan)
        return None

    def get_entries(self, column_index: int) -> NDArray[Any]:
        values = self._arrays[column_index]
        return values if isinstance(values, np.ndarray) else np.asarray(values.astype(object))

    def has_plain_entries(self, reference: Self) -> bool:
        return self._dtypes == reference._dtypes and all(
            set(map(type, values)) == {str} for values in self._arrays if values.dtype == object
        )

    def compute_entry_keys(self) -> NDArray[np.int64]:
        # An extension array's `factorize` is faster than `compute_keys` for labels of one type.
        return np.column_stack(
            [
                compute_keys(self.get_entries(j))
                if isinstance(values, np.ndarray) or values.dtype.kind == "f"
                else self._compute_label_keys(j)
                for j, values in enumerate(self._arrays)
            ]
        )

    def _compute_label_keys(self, column_index: int) -> NDArray[np.int64]:
        try:
            return self._arrays[column_index].factorize()[0]
        except (NotImplementedError, TypeError):  # cells that hold lists
            return compute_keys(self.get_entries(column_index))

    def _clear_columns(self, column_indices: Indices) -> Self:
        pandas = nw.dependencies.get_pandas()
        missing_rows = np.full(len(self), -1)
        columns = list(self._arrays)
        for j in column_indices:
            empty_array = columns[j][:0]
            if empty_array.dtype == "category":
                empty_array = empty_array.remove_unused_categories()
            columns[j] = pandas.api.extensions.take(empty_array, missing_rows, allow_fill=True)
        return type(self)(self._build_frame_from_arrays(columns).set_axis(self.index))

    def _fill_constant(self, column_indices: Indices) -> Self:
        pandas = nw.dependencies.get_pandas()
        columns = list(self._arrays)
        for j in column_indices:
            dtype = columns[j].dtype
            if isinstance(dtype, np.dtype):
                columns[j] = np.full(len(self), "1" if dtype.kind == "O" else 1, dtype)
            else:
                dtype = "category" if dtype == "category" else dtype
                columns[j] = pandas.Series(np.ones(len(self), int)).astype(dtype).array
        return type(self)(self._build_frame_from_arrays(columns).set_axis(self.index))

    def _convert_column(self, other: Table, column_index: int) -> Any:
        values = other.get_entries(column_index)
        dtype = self.native.dtypes.iloc[column_index]
        if values.dtype == object and dtype == np.dtype(object):  # None and NaN remain distinct
            return nw.dependencies.get_pandas().Series(values, dtype=object)
        return super()._convert_column(other, column_index)

    def _with_matching_dtypes(self, native: Any) -> Self:
        pandas = nw.dependencies.get_pandas()
        frame = native.copy(deep=False)
        for name, dtype, other_dtype in zip(self.names, self._dtypes, native.dtypes, strict=True):
            if dtype.name == "category":
                if other_dtype is dtype or _has_same_categories(dtype, other_dtype):
                    continue
                labels = frame[name]
                levels = dtype.categories
                unseen_labels = [x for x in labels.dropna().unique() if x not in levels]
                if unseen_labels:
                    levels = levels.append(pandas.Index(unseen_labels))
                codes = levels.get_indexer(labels)
                frame[name] = pandas.Categorical.from_codes(codes, levels, dtype.ordered)
            elif other_dtype == "category":
                frame[name] = np.asarray(frame[name])
            elif dtype != other_dtype:
                frame[name] = _align_dtype(frame[name], dtype)
        return type(self)(frame)

    def stack_rows(self, other: Self) -> Self:
        pandas = nw.dependencies.get_pandas()
        # Concatenation preserves only equal categories. `convert_table` made these a superset.
        categorical_dtypes = {
            name: dtype for name, dtype in self.native.dtypes.items() if dtype == "category"
        }
        return type(self)(
            pandas.concat([self.native, other.native.astype(categorical_dtypes)], ignore_index=True)
        )

    @cached_property
    def _dtypes(self) -> list[Any]:
        return self.native.dtypes.tolist()

    @cached_property
    def _labels(self) -> dict[int, NDArray[np.object_]]:
        """Each categorical column's categories, followed by None for the code -1."""
        return {
            j: np.fromiter([*values.categories.tolist(), None], object)
            for j, values in enumerate(self._arrays)
            if values.dtype.name == "category"
        }

    @cached_property
    def _series(self) -> list[Any]:
        return [series for _, series in self.native.items()]

    @cached_property
    def _arrays(self) -> list[Any]:
        return [
            series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array
            for series in self._series
        ]

    def build_row(self, entries: list[Any]) -> Self:
        columns = list(map(self._build_column, self._dtypes, entries))
        row = type(self)(self._build_frame_from_arrays(columns))
        # Reading these back from the frame is slow.
        row._arrays = columns
        row._dtypes = [column.dtype for column in columns]
        if all(map(is_, row._dtypes, self._dtypes)):
            row._labels = self._labels
        return row

    def _build_column(self, dtype: Any, entry: Any) -> Any:
        pandas = nw.dependencies.get_pandas()
        if isinstance(dtype, np.dtype) and dtype.kind in "iuf":
            is_number = entry is None or isinstance(entry, Real)
            return to_numeric_array([entry], dtype) if is_number else np.fromiter([entry], object)
        if dtype.name == "category":
            if entry is not None and entry not in dtype.categories:
                levels = dtype.categories.append(pandas.Index([entry]))
                dtype = pandas.CategoricalDtype(levels, dtype.ordered)
            code = -1 if entry is None else dtype.categories.get_loc(entry)
            return pandas.Categorical.from_codes(np.array([code]), dtype=dtype, validate=False)
        if dtype == np.dtype(bool) and entry is None:
            return np.full(1, np.nan)
        if dtype == np.dtype(object):
            return np.fromiter([np.nan if entry is None else entry], object)
        try:
            series = pandas.Series([entry], dtype=dtype)
        except (TypeError, ValueError):  # a fraction among nullable integers, for example
            series = pandas.Series([entry])
        return series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array

    def _gather_entries(self, source_rows: list[Indices]) -> Any:
        pairs = zip(self._arrays, source_rows, strict=True)
        return self._build_frame_from_arrays([array.take(rows) for array, rows in pairs])

    def _build_frame_from_arrays(self, columns: list[Any]) -> Any:
        pandas = nw.dependencies.get_pandas()
        # pandas would infer a new dtype for a bare array of objects.
        columns = [pandas.Series(x, dtype=object) if x.dtype == object else x for x in columns]
        frame = pandas.DataFrame(dict(enumerate(columns)), copy=False)
        frame.columns = self.native.columns
        return frame

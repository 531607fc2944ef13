"""Wraps an array, a sparse matrix or a data frame in its `Table`."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from sklearn_uxai._tables.arrays import DenseTable, SparseTable
from sklearn_uxai._tables.base import Table
from sklearn_uxai._tables.frames import FrameTable
from sklearn_uxai._tables.pandas_frames import PandasTable


def as_table(data: Any, name: str = "X") -> Table:
    """Wrap a two-dimensional container without changing its dtypes. A `Table` stays as it is."""
    if isinstance(data, Table):
        return data
    table: Table
    needs_detection = not isinstance(data, np.ndarray)  # these checks are slow on arrays
    if needs_detection and nw.dependencies.is_pandas_dataframe(data):
        table = PandasTable(data)
    elif needs_detection and nw.dependencies.is_into_dataframe(data):
        table = FrameTable(data)
    elif needs_detection and isinstance(nw.from_native(data, pass_through=True), nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame ({type(data).__name__}). Collect it first.")
    else:
        is_sparse = needs_detection and sparse.issparse(data)
        array: Any = data if is_sparse else _to_array(data)
        if array.ndim != 2:
            message = (
                f"{name} must be a table of rows and columns, but has shape {array.shape}. "
                f"Reshape your data: one row is {name}[[i]] or {name}.iloc[[i]]."
            )
            if array.ndim == 1 and len(array) and isinstance(array[0], str):
                message += " Texts need a Pipeline that starts with a TfidfVectorizer."
            raise ValueError(message)
        if array.dtype.kind == "c":
            raise ValueError(f"Complex data not supported, but {name} has dtype {array.dtype}.")
        table = SparseTable(array.tocsr()) if is_sparse else DenseTable(array)
    if 0 in table.shape:
        axis_name = "feature" if len(table) else "sample"
        raise ValueError(
            f"{name} has 0 {axis_name}(s) (shape={table.shape}) while a minimum of 1 is required."
        )
    return table


def copy_if_mutable(data: Any) -> Any:
    """Return a copy for code that may work in place, as `StandardScaler(copy=False)` does."""
    is_mutable = (
        isinstance(data, np.ndarray)
        or sparse.issparse(data)
        or nw.dependencies.is_pandas_dataframe(data)
    )
    return data.copy() if is_mutable else data


def _to_array(data: Any) -> NDArray[Any]:
    array = np.asarray(data)
    # NumPy would turn the numbers in a mixed list into strings.
    if isinstance(data, list | tuple) and array.dtype.kind in "US":
        return np.asarray(data, dtype=object)
    return array

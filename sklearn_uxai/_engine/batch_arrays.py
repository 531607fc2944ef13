"""Joins the results of batches: dataclasses whose fields declare how they are combined."""

from collections.abc import Callable, Iterable
from dataclasses import field, fields
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._typing import Indices

ArraysT = TypeVar("ArraysT")


def accumulated(combine: Callable[[Any, Any], Any]) -> Any:
    """Declare a field whose values are reduced over the batches with `combine`."""
    return field(metadata={"combine": combine})


def format_methods(methods: set[str]) -> str:
    """Return the names of the methods that ran, as a result's `method`."""
    return "+".join(sorted(methods))


def join_batches(batches: Iterable[tuple[Indices, ArraysT]], row_count: int) -> ArraysT:
    """Write each batch's arrays to its row indices as it arrives, without holding all batches.

    A batch's indices are ascending. A field is declared with `per_row` or `accumulated`, or else
    is such a dataclass itself, or a list of them.
    """
    joined: Any = None
    for row_indices, arrays in batches:
        if len(row_indices) == row_count == 1:
            joined = arrays
            continue
        is_contiguous = row_indices[-1] - row_indices[0] + 1 == len(row_indices)
        rows = slice(row_indices[0], row_indices[-1] + 1) if is_contiguous else row_indices
        joined = _add_batch(joined, arrays, rows, row_count)
    return joined


def _add_batch(joined: Any, arrays: Any, rows: Indices | slice, row_count: int) -> Any:
    """Return `joined`, which is None before the first batch, with one more batch in it."""
    if isinstance(arrays, list):
        pairs = zip(joined or [None] * len(arrays), arrays, strict=True)
        return [_add_batch(*pair, rows, row_count) for pair in pairs]
    values = {}
    for declaration in fields(arrays):
        name = declaration.name
        previous = getattr(joined, name, None)
        value = getattr(arrays, name)
        if (axis := declaration.metadata.get("row_axis")) is not None:
            values[name] = _write_rows(previous, value, axis, rows, row_count)
        elif combine := declaration.metadata.get("combine"):
            values[name] = value if joined is None else combine(previous, value)
        else:
            values[name] = _add_batch(previous, value, rows, row_count)
    return type(arrays)(**values)


def _write_rows(
    joined: NDArray[Any] | None,
    array: NDArray[Any],
    axis: int,
    rows: Indices | slice,
    row_count: int,
) -> NDArray[Any]:
    if joined is None:
        joined = np.empty((*array.shape[:axis], row_count, *array.shape[axis + 1 :]), array.dtype)
    elif array.dtype == object:  # earlier batches may have had a numeric dtype
        joined = joined.astype(object, copy=False)
    leading_slices = (slice(None),) * axis
    joined[(*leading_slices, rows)] = array
    return joined

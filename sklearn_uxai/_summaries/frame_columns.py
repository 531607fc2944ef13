"""Converts frame columns to a single type each, as Parquet, Arrow and polars require."""

from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._summaries.subgroups import is_missing


def format_mixed_values(values: NDArray[Any]) -> NDArray[Any]:
    """Return an object array of feature values as text, and any other array unchanged."""
    if values.dtype != object:
        return values
    texts = (None if is_missing(value) else str(value) for value in values.flat)
    return np.fromiter(texts, object, values.size).reshape(values.shape)


def unify_label_types(labels: Any) -> list[Any]:
    """Return `labels` unchanged if they have a single type, and otherwise as text."""
    types = {Real if isinstance(x, Real) and not isinstance(x, bool) else type(x) for x in labels}
    return list(labels if len(types) <= 1 else map(str, labels))

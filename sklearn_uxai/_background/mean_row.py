"""The background of one row that holds each column's mean or mode."""

import numpy as np

from sklearn_uxai._background.base import Background
from sklearn_uxai._tables import Table
from sklearn_uxai._tables.profile import ColumnProfile


def compute_mean_row(
    training: Background, profile: ColumnProfile, categorical_columns: set[int]
) -> Table:
    """Return one row with each numeric column's mean, and each other column's mode."""
    table = training.rows
    source_rows = np.zeros(table.shape[1], np.intp)
    numeric_columns = {}
    for j in range(table.shape[1]):
        is_categorical = j in profile.levels or j in categorical_columns
        is_numeric = not is_categorical and table.get_column(j).dtype == float
        values = profile.encode_column(table, j)
        is_finite = np.isfinite(values)
        weights = training.weights[is_finite]
        if is_numeric:
            mean = np.average(values[is_finite], weights=weights) if is_finite.any() else np.nan
            numeric_columns[j] = np.array([mean])
        elif is_finite.any():
            levels, codes = np.unique(values[is_finite], return_inverse=True)
            mode = levels[np.bincount(codes, weights).argmax()]
            source_rows[j] = np.argmax(values == mode)
    return table.compose_rows(source_rows[None], numeric_columns)

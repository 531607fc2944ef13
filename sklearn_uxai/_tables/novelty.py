"""Widens the training ranges until few in-distribution rows fall outside them.

A new row leaves the range of one of d columns with a probability of up to 2d / (n + 1), which for
text and other wide data is most rows. Each training row is therefore compared with the ranges of
the others, and the ranges are widened by a high quantile of those leave-one-out distances.

tests/estimators/test_flags.py checks the constants here by the rate at which rows are flagged.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from sklearn_uxai._tables.base import Table
from sklearn_uxai._tables.profile import ColumnProfile
from sklearn_uxai._typing import Floats, Indices

# The fraction of in-distribution rows that may be flagged for a number out of range.
_MAX_NOVEL_FRACTION = 0.03
# The most by which a range is widened on each side, as a multiple of its length. Otherwise a few
# outliers in some columns would hide a value of any size in the others.
_MAX_WIDENING = 1.0
# A rare term's few nonzero values understate its range, so sparse columns may be widened more.
_MAX_SPARSE_WIDENING = 4.0
# A column whose range shrinks below this fraction without one row is otherwise constant.
_MIN_RELATIVE_RANGE = 1e-9


def calibrate_ranges(profile: ColumnProfile, table: Table) -> ColumnProfile:
    """Return the profile of `table`, with numeric ranges that flag few in-distribution rows."""
    is_numeric = np.isfinite(profile.low) & np.isfinite(profile.high)
    is_numeric[list(profile.levels)] = False
    columns = np.flatnonzero(is_numeric)
    low = profile.low[columns]
    high = profile.high[columns]
    if 2 * len(columns) <= _MAX_NOVEL_FRACTION * len(table) or (low == high).all():
        return profile
    values = _impute_columns(profile, table, columns)
    max_rows, second_largest = _find_second_largest(values, low, high)
    min_rows, negated_second_smallest = _find_second_largest(-values, -high, -low)
    # A column that is constant without one row, such as a rare term, has no usable scale.
    default_scale = np.median((high - low)[high > low])
    relative_distances = np.zeros(len(table))
    for rows, distances in (
        (max_rows, high - second_largest),
        (min_rows, -negated_second_smallest - low),
    ):
        scales = high - low - distances
        has_scale = scales > _MIN_RELATIVE_RANGE * (high - low)
        np.maximum.at(
            relative_distances, rows, distances / np.where(has_scale, scales, default_scale)
        )
    margins = np.zeros(len(is_numeric))
    margins[columns] = np.where(high > low, high - low, default_scale)
    max_widening = _MAX_SPARSE_WIDENING if sparse.issparse(values) else _MAX_WIDENING
    widening = np.quantile(relative_distances, 1 - _MAX_NOVEL_FRACTION, method="higher")
    margins *= min(widening, max_widening)
    return replace(profile, low=profile.low - margins, high=profile.high + margins)


def _impute_columns(
    profile: ColumnProfile, table: Table, columns: Indices
) -> Floats | sparse.csc_array:
    """Return `columns` as floats, with missing values replaced by ones that are not extreme."""
    if sparse.issparse(table.native):
        values = sparse.csc_array(table.native, dtype=np.float64)[:, columns]
        values.data = np.nan_to_num(values.data)
        return values
    values = profile.encode_table(table)[:, columns]
    return np.where(np.isnan(values), np.nanmean(values, axis=0), values)


def _find_second_largest(
    values: Floats | sparse.csc_array, low: Floats, high: Floats
) -> tuple[Indices, Floats]:
    """Return the row of each column's maximum, and the maximum of the other rows."""
    rows = np.ravel(values.argmax(axis=0))
    # Lowers each maximum to the minimum of its column.
    offsets = sparse.csc_array((low - high, (rows, np.arange(len(rows)))), values.shape)
    second_largest = (values + offsets).max(axis=0)
    if sparse.issparse(second_largest):
        second_largest = second_largest.toarray()
    return rows, np.ravel(second_largest)

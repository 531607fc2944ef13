"""Partitions training rows into independent *sampling units*, which are resampled whole."""

import math
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import column_or_1d

from sklearn_uxai._runtime.validation import check_block_size
from sklearn_uxai._statistics.duplicate_rows import find_duplicate_rows
from sklearn_uxai._statistics.row_dependence import (
    MIN_BLOCKS,
    find_block_size,
    find_cluster_boundaries,
)
from sklearn_uxai._statistics.synthetic_rows import find_original_rows, find_synthetic_rows
from sklearn_uxai._tables import Table, as_table
from sklearn_uxai._tables.arrays import SparseTable
from sklearn_uxai._tables.base import as_floats, factorize_labels, replace_missing_markers
from sklearn_uxai._tables.duplicates import compute_row_hashes, hash_entries, label_duplicate_sets
from sklearn_uxai._typing import Floats, Indices

# NumPy's limit for the total in a multivariate hypergeometric draw.
_MAX_TOTAL_FREQUENCY = 10**9
# A smaller mean suggests ordinary weights that happen to be integers, and not aggregated rows.
# tests/game/test_background.py checks frequency weights against the repeated rows.
_MIN_MEAN_FREQUENCY = 2
# Weights are frequencies only if under a tenth of their total is on rows that repeat more often
# than chance explains. The same test checks it.
_MIN_TOTAL_TO_DUPLICATE_RATIO = 10
# Bounds the column segments that are hashed separately, and so the time to detect duplicate rows.
# benchmarks/coverage.py checks the detection.
_MAX_COLUMN_SEGMENTS = 16
# Bounds the columns in the test for serial dependence, and so its time.
# benchmarks/coverage.py checks that test, on tables below this limit and the next.
_MAX_TESTED_COLUMNS = 32
# Bounds the rows in that test, for the same reason.
_MAX_TESTED_ROWS = 20_000
# That test's additive fit has several terms for each column, and would overfit with fewer rows.
_MIN_ROWS_PER_TESTED_COLUMN = 25
# A synthetic row also depends on a second original, in another unit. Variances across units are
# too low by this multiple of the synthetic fraction. benchmarks/few_events.py checks the coverage.
_SYNTHETIC_ROW_VARIANCE = 1.25
# Keeps an error message short.
_MAX_LISTED_COLUMNS = 20


class SamplingUnits(NamedTuple):
    """The sampling units of a training set.

    Attributes
    ----------
    unit_indices : ndarray of shape (n_rows,)
        Each row's unit.
    unit_type : {"rows", "groups", "blocks"}
        What the units are.
    block_size : int
        The length of a block, the mean length of a cluster, or 1.
    variance_correction : float
        The factor by which variances across these units are too low.
    frequencies : ndarray of shape (n_rows,) or None
        For frequency weights, the number of independent rows that each row represents.
    """

    unit_indices: Indices
    unit_type: str = "rows"
    block_size: int = 1
    variance_correction: float = 1.0
    frequencies: Indices | None = None


def get_groups(X: Any, groups: Any, group_by: Any) -> Any:
    """Return `groups`, or the column or index level of `X` that `group_by` names."""
    if group_by is None:
        return groups
    if groups is not None:
        raise ValueError(f"groups was passed to fit, and group_by={group_by!r} too. Use only one.")
    table = as_table(X)
    columns = table.names or list(range(table.shape[1]))
    levels = [name for name in getattr(table.index, "names", []) if name is not None]
    if np.ndim(group_by) == 0 and group_by in columns:
        return table.get_entries(columns.index(group_by))
    if np.ndim(group_by) == 0 and group_by in levels:
        return table.index.get_level_values(group_by).to_numpy()
    level_option = f"the index levels {levels} or " if levels else ""
    ellipsis = "..." if len(columns) > _MAX_LISTED_COLUMNS else ""
    raise ValueError(
        f"group_by={group_by!r} names nothing in X. It must be one of {level_option}the columns "
        f"{columns[:_MAX_LISTED_COLUMNS]}{ellipsis}."
    )


def find_sampling_units(
    X: Any,
    y: NDArray[Any],
    groups: Any,
    block_size: Any,
    weights: Floats | None = None,
    ignored_columns: Collection[int] = (),
) -> SamplingUnits:
    """Merge rows by `groups`, or else copied rows. Then merge consecutive units into blocks.

    `y` holds floats or class codes. `groups` are assumed to be independent. Rows that differ
    only in `ignored_columns` are duplicates.
    """
    check_block_size(block_size)
    if groups is not None:
        unit_indices, first_rows = label_duplicate_sets(encode_groups(groups))
        if block_size in ("auto", 1):
            return SamplingUnits(unit_indices, "groups")
        group_blocks, _ = label_duplicate_sets(first_rows // block_size)
        return SamplingUnits(group_blocks[unit_indices], "blocks", int(block_size))

    row_indices = np.arange(len(y))
    if block_size == 1:
        return SamplingUnits(row_indices)
    table = flatten_to_table(X, len(y))
    is_auto = block_size == "auto"
    if table and weights is not None and is_auto and _is_frequency_weighted(table, y, weights):
        return SamplingUnits(row_indices, frequencies=weights.astype(np.intp))
    unit_indices = row_indices
    first_rows = row_indices
    variance_correction = 1.0
    if table:
        table = table.clear_columns(np.array(ignored_columns, np.intp))
        unit_indices, first_rows = _merge_duplicate_rows(table, y)
        if y.dtype.kind != "f":
            distinct_count = len(first_rows)
            unit_indices, first_rows = _merge_synthetic_rows(table, y, unit_indices, first_rows)
            variance_correction += _SYNTHETIC_ROW_VARIANCE * (1 - len(first_rows) / distinct_count)
    if is_auto:
        units = _merge_adjacent_units(table, y, unit_indices, first_rows)
    else:
        units = SamplingUnits(unit_indices // block_size, "blocks", int(block_size))
    return units._replace(variance_correction=variance_correction * units.variance_correction)


def _is_frequency_weighted(table: Table, y: NDArray[Any], weights: Floats) -> bool:
    """Return whether the rows are distinct, and `weights` count their independent occurrences."""
    total_weight = weights.sum()
    has_fractions = (weights % 1).any()
    if has_fractions or not _MIN_MEAN_FREQUENCY * len(y) <= total_weight < _MAX_TOTAL_FREQUENCY:
        return False
    segment_hashes = compute_row_hashes(table, min(table.shape[1], _MAX_COLUMN_SEGMENTS))
    target_hashes = hash_entries(y, np.uint64(table.shape[1]))
    if len(np.unique(segment_hashes.sum(axis=0) + target_hashes)) != len(y):
        return False
    duplicate_weight = weights @ find_duplicate_rows(segment_hashes, target_hashes, weights)
    return bool(duplicate_weight < total_weight / _MIN_TOTAL_TO_DUPLICATE_RATIO)


def encode_groups(groups: Any) -> Floats:
    """Return the code of each row's group, or raise if one is missing."""
    codes, _ = factorize_labels(replace_missing_markers(column_or_1d(np.asarray(groups))))
    if missing_count := np.count_nonzero(np.isnan(codes)):
        raise ValueError(
            f"groups has missing values: {missing_count:,} of {len(codes):,}. Assign every row a "
            "group."
        )
    return codes


def flatten_to_table(X: Any, n_rows: int) -> Table | None:
    """Return `X` as a table, with texts as one column and images flattened, or else None."""
    with suppress(TypeError, ValueError):
        if isinstance(X, list) or getattr(X, "ndim", 2) != 2:
            X = np.asarray(X, object if isinstance(X, list) else None).reshape(n_rows, -1)
        return as_table(X)
    return None


def _merge_duplicate_rows(table: Table, y: NDArray[Any]) -> tuple[Indices, Indices]:
    """Return each row's unit and each unit's first row. Rows equal by chance stay separate."""
    target_hashes = hash_entries(y, np.uint64(table.shape[1]))
    set_indices, first_rows = label_duplicate_sets(compute_row_hashes(table)[0] + target_hashes)
    if len(first_rows) == len(y):
        return set_indices, first_rows
    segment_count = min(table.shape[1], _MAX_COLUMN_SEGMENTS)
    segment_hashes = compute_row_hashes(table.take(first_rows), segment_count)
    # If the whole table was repeated, then so were the rows that are equal by chance.
    set_sizes = np.bincount(set_indices)
    rows_by_set = np.argsort(set_indices, kind="stable")
    repeat_count = np.gcd.reduce(set_sizes) if len(set_sizes) >= MIN_BLOCKS else 1
    original_rows = rows_by_set[::repeat_count].repeat(repeat_count)[np.argsort(rows_by_set)]
    is_duplicated = find_duplicate_rows(
        segment_hashes, target_hashes[first_rows], set_sizes // repeat_count
    )
    return label_duplicate_sets(
        np.where(is_duplicated[set_indices], first_rows[set_indices], original_rows)
    )


def _merge_synthetic_rows(
    table: Table, class_codes: Indices, unit_indices: Indices, first_rows: Indices
) -> tuple[Indices, Indices]:
    """Merge each unit that was interpolated into the nearest original, and return the new units."""
    original_units = find_original_rows(_to_points(table, first_rows), class_codes[first_rows])
    kept_units, merged_indices = np.unique(original_units, return_inverse=True)
    return merged_indices[unit_indices], first_rows[kept_units]


def find_real_rows(table: Table, labels: NDArray[Any]) -> Indices:
    """Return the indices of the rows that an oversampler did not interpolate."""
    class_codes = np.nan_to_num(factorize_labels(labels.tolist())[0]).astype(np.intp)
    unit_indices, first_rows = _merge_duplicate_rows(table, class_codes)
    is_synthetic = find_synthetic_rows(_to_points(table, first_rows), class_codes[first_rows])
    return np.flatnonzero(~is_synthetic[unit_indices])


def _to_points(table: Table, rows: Indices) -> Any:
    """Return the numeric columns of `rows` as an array or CSR matrix, with 0 where not finite."""
    if isinstance(table, SparseTable):
        matrix = table.native[rows].astype(np.float64)
        matrix.data[~np.isfinite(matrix.data)] = 0
        return matrix
    points = table.to_floats()
    if points is None:
        columns = map(table.get_column, range(table.shape[1]))
        points = np.column_stack([np.zeros(len(table)), *(x for x in columns if x.dtype == float)])
    return np.nan_to_num(points[rows], copy=False, posinf=0, neginf=0)


def _merge_adjacent_units(
    table: Table | None, y: NDArray[Any], unit_indices: Indices, first_rows: Indices
) -> SamplingUnits:
    """Merge consecutive units into clusters or blocks, if a test finds them dependent."""
    unit_count = len(first_rows)
    start = max(unit_count - _MAX_TESTED_ROWS, 0) // 2
    tested_columns = _encode_tested_columns(table, y, first_rows[start : start + _MAX_TESTED_ROWS])
    block_size, variance_correction = find_block_size(*tested_columns, unit_count)
    step = math.ceil(unit_count / _MAX_TESTED_ROWS)
    if step > 1:  # clusters span the whole table
        tested_columns = _encode_tested_columns(table, y, first_rows[::step])
    boundaries = step * find_cluster_boundaries(*tested_columns, is_dependent=block_size > 1)
    if len(boundaries):
        cluster_indices = np.searchsorted(boundaries, unit_indices, side="right")
        return SamplingUnits(cluster_indices, "blocks", unit_count // (len(boundaries) + 1))
    unit_type = "blocks" if block_size > 1 else "rows"
    return SamplingUnits(unit_indices // block_size, unit_type, block_size, variance_correction)


def _encode_tested_columns(
    table: Table | None, y: NDArray[Any], tested_rows: Indices
) -> tuple[list[Floats], list[bool]]:
    """Return some columns of `tested_rows` and then `y` as floats, and which are categorical."""
    columns = []
    if table:
        table = table.take(tested_rows)
        supported_column_count = 1 + len(tested_rows) // _MIN_ROWS_PER_TESTED_COLUMN
        column_count = min(table.shape[1], _MAX_TESTED_COLUMNS, supported_column_count)
        column_indices = np.linspace(0, table.shape[1] - 1, column_count).astype(int)
        columns = [table.get_column(j) for j in column_indices]
    is_categorical = [*(values.dtype == object for values in columns), y.dtype.kind != "f"]
    encoded_columns = [
        factorize_labels(x)[0] if x.dtype == object else as_floats(x) for x in columns
    ]
    encoded_columns.append(y[tested_rows].astype(np.float64))
    return encoded_columns, is_categorical

"""Detects rows that an oversampler such as SMOTE interpolated between rows of one class.

Such a row adds no evidence, so it is resampled together with the nearest original row.

benchmarks/few_events.py checks the constants here by the coverage after oversampling, and
tests/estimators/test_synthetic_rows.py checks that ordinary tables have no synthetic rows.
"""

from typing import Any

import numpy as np
from sklearn.neighbors import NearestNeighbors
from sklearn.utils import gen_batches

from sklearn_uxai._typing import Floats, Indices, Mask

# A class or an appended run with fewer rows is too small to test.
_MIN_CLASS_ROWS = 20
# SMOTE needs a row and its five neighbors.
_MIN_ORIGINAL_ROWS = 6
# The rows of each class that are tested before all of them are.
_N_SCREENED_ROWS = 32
# The neighbors among which two more rows on a row's line segment are sought.
_N_NEIGHBORS = 64
# In a plane, some two of those neighbors are too often opposite by chance.
_MIN_COLLINEAR_COLUMNS = 3
# Bounds the columns in the test for collinear rows. Collinear rows remain so in a subset.
_MAX_COLLINEAR_COLUMNS = 12
# Three rows are collinear up to this angle, which allows for float32 rounding.
_MAX_ANGLE = 1e-4
# A class is oversampled if this fraction of its screened rows lie between two others.
_MIN_COLLINEAR_FRACTION = 0.1
# Appended rows are synthetic if they are closer to the earlier rows, by this factor, than those are
# to each other. Interpolation gives about 0.3, and independent rows give 1.
_MAX_DISTANCE_RATIO = 0.6
# A run that follows shuffled rows and balances the classes needs less evidence.
_MAX_BALANCED_RATIO = 0.9
# Classes are balanced up to this relative difference. Synthetic rows that are duplicates are lost.
_MAX_IMBALANCE = 0.15
# The same in a sorted table, where only a close balance points to an oversampler.
_MAX_SORTED_IMBALANCE = 0.05
# Rows are shuffled if the class changes at least once for this many rows of the run's class.
_MAX_MEAN_RUN_ROWS = 4
# Enough rows to estimate the median distances in that ratio.
_N_DISTANCE_ROWS = 200
# Bounds the memory of the (row, neighbor, neighbor) cosines, at about 16 MB.
_ROWS_PER_CHUNK = 512


def find_synthetic_rows(points: Any, class_codes: Indices) -> Mask:
    """Mark the interpolated rows of `points`, a finite array or CSR matrix of distinct rows."""
    is_synthetic = _find_appended_rows(points, class_codes)
    if not is_synthetic.any() and isinstance(points, np.ndarray):
        return _find_collinear_rows(points, class_codes)
    return is_synthetic


def find_original_rows(points: Any, class_codes: Indices) -> Indices:
    """Return each row's index or, if it is synthetic, that of its class's nearest original."""
    is_synthetic = find_synthetic_rows(points, class_codes)
    original_rows = np.arange(len(class_codes))
    for class_code in np.unique(class_codes[is_synthetic]):
        is_in_class = class_codes == class_code
        candidates = np.flatnonzero(is_in_class & ~is_synthetic)
        synthetic_rows = np.flatnonzero(is_in_class & is_synthetic)
        search = NearestNeighbors(n_neighbors=1).fit(points[candidates])
        nearest = search.kneighbors(points[synthetic_rows], return_distance=False)
        original_rows[synthetic_rows] = candidates[nearest[:, 0]]
    return original_rows


def _find_appended_rows(points: Any, class_codes: Indices) -> Mask:
    """Mark the final runs of one class each, if their rows are unusually near earlier ones.

    Oversamplers append their rows. This finds them even if they were then rounded to integers.
    """
    is_appended = np.zeros(len(class_codes), bool)
    run_starts = np.flatnonzero(np.diff(class_codes)) + 1
    class_counts = np.bincount(class_codes)
    end = len(class_codes)
    for start in run_starts[::-1]:
        if end - start < _MIN_CLASS_ROWS:
            break
        earlier_rows = np.flatnonzero(class_codes[:start] == class_codes[start])
        if len(earlier_rows) < _MIN_ORIGINAL_ROWS:
            break
        is_shuffled = np.count_nonzero(run_starts < start) * _MAX_MEAN_RUN_ROWS > len(earlier_rows)
        max_ratio = _select_max_ratio(class_counts, class_codes[start], bool(is_shuffled))
        if not max_ratio:  # no distance could be below it
            break
        search = NearestNeighbors(n_neighbors=2, algorithm="brute").fit(points[earlier_rows])
        run_distances, _ = search.kneighbors(
            points[_take_evenly(np.arange(start, end), _N_DISTANCE_ROWS)]
        )
        earlier_distances, _ = search.kneighbors(
            points[_take_evenly(earlier_rows, _N_DISTANCE_ROWS)]
        )
        # An earlier row's first neighbor is itself.
        max_distance = max_ratio * np.median(earlier_distances[:, 1])
        if not np.median(run_distances[:, 0]) < max_distance:
            break
        is_appended[start:end] = True
        end = start
    return is_appended


def _select_max_ratio(class_counts: Indices, class_code: int, is_shuffled: bool) -> float:
    """Return the distance ratio below which a final run of `class_code` is synthetic.

    Oversamplers balance the classes by default, whereas runs are ordinary in a sorted table.
    """
    imbalance = abs(class_counts[class_code] / np.delete(class_counts, class_code).max() - 1)
    if is_shuffled:
        return _MAX_BALANCED_RATIO if imbalance <= _MAX_IMBALANCE else _MAX_DISTANCE_RATIO
    return _MAX_DISTANCE_RATIO if imbalance <= _MAX_SORTED_IMBALANCE else 0.0


def _find_collinear_rows(points: Floats, class_codes: Indices) -> Mask:
    """Mark the rows that lie between two others of their class, wherever they are in the table."""
    is_collinear = np.zeros(len(class_codes), bool)
    class_rows = np.split(np.argsort(class_codes, kind="stable"), np.bincount(class_codes).cumsum())
    tested_classes = [
        (rows, _select_continuous_columns(points, rows))
        for rows in class_rows
        if len(rows) >= _MIN_CLASS_ROWS
    ]
    oversampled_classes = [
        (rows, class_points)
        for rows, class_points in tested_classes
        if class_points.shape[1] >= _MIN_COLLINEAR_COLUMNS
        if _mark_interior_rows(class_points, _N_SCREENED_ROWS).mean() >= _MIN_COLLINEAR_FRACTION
    ]
    # Some class is never oversampled, so if all pass, it is the columns that are related.
    if len(oversampled_classes) < len(tested_classes):
        for rows, class_points in oversampled_classes:
            is_collinear[rows] = _mark_interior_rows(class_points, len(rows))
    return is_collinear


def _select_continuous_columns(points: Floats, rows: Indices) -> Floats:
    """Return `rows` in columns with mostly distinct values, as rows on a grid align by chance."""
    sample = np.sort(points[_take_evenly(rows, _N_DISTANCE_ROWS)], axis=0)
    is_continuous = (np.diff(sample, axis=0) > 0).mean(axis=0) > 0.5
    columns = np.flatnonzero(is_continuous)[:_MAX_COLLINEAR_COLUMNS]
    return points[np.ix_(rows, columns)] / sample[:, columns].std(axis=0)


def _mark_interior_rows(points: Floats, row_count: int) -> Mask:
    """Mark which of `row_count` rows have two neighbors in exactly opposite directions."""
    rows = _take_evenly(np.arange(len(points)), row_count)
    algorithm = "brute" if row_count <= _N_SCREENED_ROWS else "auto"
    search = NearestNeighbors(n_neighbors=min(_N_NEIGHBORS, len(points)), algorithm=algorithm)
    search.fit(points)
    is_interior = np.zeros(len(rows), bool)
    for chunk in gen_batches(len(rows), _ROWS_PER_CHUNK):
        centers = points[rows[chunk]]
        neighbors = search.kneighbors(centers, return_distance=False)[:, 1:]
        differences = points[neighbors] - centers[:, None]
        with np.errstate(invalid="ignore"):  # rows may be equal in these columns
            directions = differences / np.linalg.norm(differences, axis=2, keepdims=True)
        cosines = directions @ directions.transpose(0, 2, 1)
        is_interior[chunk] = (cosines < -np.cos(_MAX_ANGLE)).any(axis=(1, 2))
    return is_interior


def _take_evenly(rows: Indices, row_count: int) -> Indices:
    return rows[np.linspace(0, len(rows) - 1, min(row_count, len(rows))).round().astype(np.intp)]

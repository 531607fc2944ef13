"""Detects dependence between adjacent rows from the data alone: serial correlation and clusters.

benchmarks/coverage.py and benchmarks/few_events.py check the constants here by the coverage on
dependent rows, and benchmarks/interval_cases.py by the width of intervals on sorted rows.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft
from scipy.special import chdtri, ndtri
from sklearn.tree import DecisionTreeRegressor

from sklearn_uxai._typing import Floats, Indices

# No block or set of duplicates exceeds 1 / MIN_BLOCKS of the rows, so that enough units remain.
MIN_BLOCKS = 20
# The block size, as a multiple of the dependence length, so that blocks are nearly independent.
WINDOWS_PER_BLOCK = 8
# The test for serial correlation is a normal approximation, which needs this many windows.
MIN_WINDOWS = 60
# The family-wise error rate of that test, over all series and window lengths.
_FALSE_POSITIVE_RATE = 0.01
# A weaker correlation can be significant in a long table, but barely affects a variance.
_MIN_CORRELATION = 0.03
# Standardized series are clipped here, so that a few outliers do not decide the test.
MAX_Z_SCORE = 3
# Detrending removes at most this many cosine components, so that serial correlation remains.
_MAX_TREND_COMPONENTS = 10
# For the same reason, a short segment loses only one component for this many rows.
_ROWS_PER_TREND_COMPONENT = 25
# A categorical column gets as many terms in the additive fit as a numeric one.
_MAX_INDICATORS = 4
# A sorted column restarts or changes level fewer times than this. More may be serial correlation.
_MAX_SORTED_SEGMENTS = 20
# A sorted column has more changes of value than this per restart. A shuffled one has about two.
_MIN_CHANGES_PER_RESTART = 10
# The lugsail estimate compares blocks with ones that are shorter by this factor.
_LUGSAIL_RATIO = 3
# A series with a smaller standard deviation is constant, up to rounding error.
_MIN_STD = 1e-9
# With more adjacent clusters than this, blocks are longer than clusters, and so suffice.
_MAX_CLUSTERS = 30
# Fewer shifts in the mean suggest a table that is nearly sorted, for which blocks are kept.
_MIN_CLUSTERS = 5
# The total variation of a trend, relative to its range. It is 1 if the trend is monotonic.
_MAX_TREND_VARIATION = 1.25
# Shorter segments are serial correlation, or chance.
_MIN_CLUSTER_ROWS = 5
# Real clusters vary in size, so this fraction of them may be shorter than that.
_MAX_SHORT_CLUSTER_FRACTION = 0.3
# A column of levels is sorted, perhaps within another column, if it changes direction this rarely.
_MIN_LEVELS_PER_RESTART = 7
# Fewer integers, each in one segment, are more likely to be the codes of a sorted category.
_MIN_INTEGER_LEVELS = 8
# A standardized series that changes less from row to row is constant within clusters.
_MIN_NOISE_STD = 0.3
_NO_ROWS = np.empty(0, np.intp)
# Makes the additive fit solvable where terms are collinear or constant.
_RIDGE_PENALTY = 1e-6


class _TestedSeries(NamedTuple):
    """The (row, series) values that are tested for dependence, and where sorted columns restart."""

    values: Floats
    sort_boundaries: Indices


def find_block_size(
    columns: list[Floats], is_categorical: list[bool], n_rows: int
) -> tuple[int, float]:
    """Return the block size for a table of `n_rows`, and the blocks' variance correction.

    `columns` hold consecutive rows of the table, with the target last.
    """
    if len(columns[-1]) < MIN_WINDOWS:
        return 1, 1.0
    series, boundaries = _create_tested_series(columns, is_categorical)
    dependence_length = find_dependence_length(_remove_trends(series, boundaries))
    block_size = max(1, min(WINDOWS_PER_BLOCK * dependence_length, n_rows // MIN_BLOCKS))
    return block_size, _estimate_variance_correction(series, block_size)


def find_cluster_boundaries(
    columns: list[Floats], is_categorical: list[bool], is_dependent: bool
) -> Indices:
    """Return the rows that start a new cluster, if the table is a few adjacent ones.

    Blocks would be shorter than such clusters. A column that is constant within each cluster shows
    them. Otherwise they are sought as shifts in the mean. `is_dependent` is the result of the test
    for serial correlation, whose detrending can hide a few long clusters.
    """
    features = list(zip(columns[:-1], is_categorical[:-1], strict=True))
    boundaries = [_find_level_changes(x) for x, has_labels in features if not has_labels]
    cluster_boundaries = max(boundaries, key=len, default=_NO_ROWS)
    # Sorting by a category that the model sees also makes that category's attributes constant.
    if len(cluster_boundaries) and not any(
        np.array_equal(_find_sort_boundaries(x), cluster_boundaries)  # type: ignore[arg-type]
        for x, has_labels in features
        if has_labels
    ):
        return cluster_boundaries
    if any(_find_sort_boundaries(values) is not None for values in columns):
        return _NO_ROWS  # sorting shifts the means too
    series = _create_tested_series(columns, is_categorical).values
    # Only the residuals are tested again, since a drift in the features alone misleads no model.
    if not (is_dependent or find_dependence_length(series[:, :1])):
        return _NO_ROWS
    cluster_boundaries = _find_mean_shifts(series)
    if len(cluster_boundaries) and _is_trend(series, cluster_boundaries):
        return _NO_ROWS
    return cluster_boundaries


def _is_trend(series: Floats, boundaries: Indices) -> bool:
    """Return whether the segments' means move one way, as in a table that is nearly sorted."""
    means = np.array([segment.mean(axis=0) for segment in np.split(series, boundaries)])
    leading_means = means[:, np.ptp(means, axis=0).argmax()]
    total_variation = np.abs(np.diff(leading_means)).sum()
    return bool(total_variation <= _MAX_TREND_VARIATION * np.ptp(leading_means))


def _find_level_changes(values: Floats) -> Indices:
    """Return where a column changes, if it has one value for each of a few segments, unsorted."""
    if not np.isfinite(values).all():
        return _NO_ROWS
    boundaries = np.flatnonzero(np.diff(values)) + 1
    if len(boundaries) >= min(_MAX_CLUSTERS, len(values) / _MIN_CLUSTER_ROWS):
        return _NO_ROWS
    # In a column that is mostly zero, every other segment is a single row.
    segment_lengths = np.diff([0, *boundaries, len(values)])
    if np.mean(segment_lengths < _MIN_CLUSTER_ROWS) > _MAX_SHORT_CLUSTER_FRACTION:
        return _NO_ROWS
    levels = values[np.append(0, boundaries)]
    increase_count = np.count_nonzero(np.diff(levels) > 0)
    restart_count = min(increase_count, len(boundaries) - increase_count)
    is_sorted = restart_count * _MIN_LEVELS_PER_RESTART <= len(boundaries)
    may_be_codes = len(levels) < _MIN_INTEGER_LEVELS and not (levels % 1).any()
    has_distinct_levels = len(np.unique(levels)) > max(len(levels) / 2, 2)
    return boundaries if has_distinct_levels and not (is_sorted or may_be_codes) else _NO_ROWS


def _find_mean_shifts(series: Floats) -> Indices:
    """Return where the means of `series` shift, if a few shifts explain all of their dependence."""
    n_rows, n_series = series.shape
    if not n_series:
        return _NO_ROWS
    noise_stds = np.diff(series, axis=0).std(axis=0) / np.sqrt(2)
    # A series that is constant within clusters has almost no noise, and would hide the others.
    scaled_series = series / np.maximum(noise_stds, _MIN_NOISE_STD)
    # A split at a random row gains a chi-square variable, of which this is a tail bound.
    min_gain = chdtri(n_series, _FALSE_POSITIVE_RATE / n_rows)
    row_indices = np.arange(n_rows)[:, None]
    tree = DecisionTreeRegressor(
        min_samples_leaf=_MIN_CLUSTER_ROWS,
        max_leaf_nodes=_MAX_CLUSTERS + 1,
        min_impurity_decrease=min_gain / series.size,
        random_state=0,
    ).fit(row_indices, scaled_series)
    boundaries = np.flatnonzero(np.diff(tree.apply(row_indices))) + 1
    residuals = scaled_series - tree.predict(row_indices).reshape(series.shape)
    is_explained = not find_dependence_length(residuals[:, noise_stds > _MIN_NOISE_STD])
    has_few_clusters = _MIN_CLUSTERS <= len(boundaries) + 1 <= _MAX_CLUSTERS
    return boundaries if is_explained and has_few_clusters else _NO_ROWS


def _create_tested_series(columns: list[Floats], is_categorical: list[bool]) -> _TestedSeries:
    """Return the series on whose independence a model's estimation error depends.

    They are the residuals of an additive fit, and their products with the features. The features
    are included too, unless sorting explains their pattern.
    """
    *feature_terms, target_terms = map(_create_column_terms, columns, is_categorical)
    *feature_boundaries, target_boundaries = map(_find_sort_boundaries, columns)
    sorted_boundaries = [rows for rows in feature_boundaries if rows is not None]
    has_sorted_feature = bool(sorted_boundaries)
    is_target_sorted = target_boundaries is not None or any(
        _is_sorted_within_segments(columns[-1], x)
        for x, rows in zip(columns[:-1], feature_boundaries, strict=True)
        if rows is not None
    )
    if feature_terms:
        linear_terms = np.column_stack([terms[:, 0] for terms in feature_terms])
    else:
        linear_terms = np.zeros((len(target_terms), 1))

    if is_target_sorted:
        n_series = 0 if has_sorted_feature else len(feature_terms)
        series = _compute_residuals(linear_terms, target_terms)[:, :n_series]
    else:
        targets = target_terms if is_categorical[-1] else target_terms[:, :1]
        residuals = _compute_residuals(targets, np.column_stack(feature_terms or [linear_terms]))
        series = np.column_stack([residuals, residuals[:, :1] * linear_terms])
        if not has_sorted_feature:
            series = np.column_stack([series, linear_terms])
    series = standardize_columns(series).clip(-MAX_Z_SCORE, MAX_Z_SCORE)

    if target_boundaries is not None:
        sorted_boundaries.append(target_boundaries)
    boundaries = np.unique([row for rows in sorted_boundaries for row in rows])
    return _TestedSeries(series, boundaries.astype(np.intp))


def _estimate_variance_correction(series: Floats, block_size: int) -> float:
    """Return the factor by which the variance of block means is too low.

    Rows on either side of a block boundary are still dependent. That bias decreases as blocks grow,
    so shorter blocks show its size. This is Vats and Flegal's lugsail estimate.
    """
    if block_size < _LUGSAIL_RATIO:
        return 1.0
    cumulative_sums = np.cumsum(series - series.mean(axis=0), axis=0)

    def estimate_variance(length: int) -> np.float64:
        block_sums = cumulative_sums[length:] - cumulative_sums[:-length]
        return np.square(block_sums).mean() / (length * (1 - length / len(series)))

    variance_ratio = estimate_variance(block_size // _LUGSAIL_RATIO) / estimate_variance(block_size)
    return max(float(2 - variance_ratio), 1.0)


def _find_sort_boundaries(values: Floats) -> Indices | None:
    """Return the rows that start a new segment of a sorted column, or None if it is not sorted.

    A column is sorted if it has a few constant segments, or is monotonic but for a few restarts.
    """
    finite_rows = np.flatnonzero(np.isfinite(values))
    differences = np.diff(values[finite_rows])
    next_rows = finite_rows[1:]
    increase_rows = next_rows[differences > 0]
    decrease_rows = next_rows[differences < 0]
    n_changes = len(increase_rows) + len(decrease_rows)
    if 0 < n_changes < min(_MAX_SORTED_SEGMENTS, len(np.unique(values))):
        return next_rows[differences != 0]
    restart_rows = min(increase_rows, decrease_rows, key=len)
    max_restarts = min(_MAX_SORTED_SEGMENTS, n_changes / _MIN_CHANGES_PER_RESTART)
    return restart_rows if len(restart_rows) < max_restarts else None


def _is_sorted_within_segments(values: Floats, sort_keys: Floats) -> bool:
    """Return whether `values` change, and in one direction only, where `sort_keys` are constant."""
    differences = np.diff(values)[np.diff(sort_keys) == 0]
    return bool((differences > 0).any() != (differences < 0).any())


def _remove_trends(series: Floats, boundaries: Indices) -> Floats:
    """Remove the lowest frequencies, which sorting causes, from each segment of `series`."""
    if not series.size:
        return series
    segments = []
    for segment in np.split(series, boundaries):
        coefficients = fft.dct(segment, axis=0)
        coefficients[: min(_MAX_TREND_COMPONENTS, len(segment) // _ROWS_PER_TREND_COMPONENT)] = 0
        segments.append(fft.idct(coefficients, axis=0))
    return np.concatenate(segments)


def _create_column_terms(values: Floats, is_categorical: bool) -> Floats:
    """Return standardized indicators of the most frequent levels, or a linear term and hinges."""
    is_finite = np.isfinite(values)
    if is_categorical or not is_finite.any():
        levels, counts = np.unique(values, return_counts=True)
        terms = [values == level for level in levels[np.argsort(-counts)[:_MAX_INDICATORS]]]
    else:
        values = np.where(is_finite, values / (np.abs(values[is_finite]).max() or 1), 0)
        knots = np.quantile(values[is_finite], [0.25, 0.5, 0.75], method="lower")
        terms = [values, *(np.maximum(values, knot) for knot in knots)]
    return standardize_columns(np.column_stack([*terms, ~is_finite]).astype(np.float64))


def standardize_columns(columns: Floats) -> Floats:
    """Scale to zero mean and unit variance. A constant column becomes zero."""
    centered = columns - columns.mean(axis=0)
    stds = centered.std(axis=0)
    return centered / np.where(stds > _MIN_STD, stds, np.inf)


def _compute_residuals(targets: Floats, design_matrix: Floats) -> Floats:
    """Return the residuals of a ridge regression of `targets` on `design_matrix`."""
    n_rows, n_terms = design_matrix.shape
    gram = design_matrix.T @ design_matrix + _RIDGE_PENALTY * n_rows * np.eye(n_terms)
    return targets - design_matrix @ np.linalg.solve(gram, design_matrix.T @ targets)


def find_dependence_length(series: Floats) -> int:
    """Return the longest window whose sum correlates with the next one's in any series, or 0."""
    if not series.size:
        return 0
    window_sums = series
    window_length = 1
    dependence_length = 0
    threshold = -ndtri(_FALSE_POSITIVE_RATE / (series.shape[1] * np.log2(len(series))))
    while len(window_sums) >= MIN_WINDOWS:
        products = window_sums[1:] * window_sums[:-1]
        product_sums = products.sum(axis=0)
        is_significant = product_sums > threshold * np.sqrt(np.square(products).sum(axis=0))
        is_large = product_sums > _MIN_CORRELATION * np.square(window_sums).sum(axis=0)
        if (is_significant & is_large).any():
            dependence_length = window_length
        window_sums = window_sums[:-1:2] + window_sums[1::2]
        window_length *= 2
    return dependence_length


def compute_relative_mean_variance(values: Floats, units: Indices, weights: Floats) -> float:
    """Return the variance of a column's weighted mean rank, relative to that of one row's rank.

    The sampling `units` are assumed to be independent.
    """
    ranks = np.unique(values, return_inverse=True)[1].astype(np.float64)
    ranks -= weights @ ranks
    row_variance = weights @ np.square(ranks)
    return float(np.square(np.bincount(units, weights * ranks)).sum() / (row_variance or 1))

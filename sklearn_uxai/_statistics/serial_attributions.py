"""Detects dependence between the attributions of adjacent rows, and chooses a block size.

benchmarks/drift.py checks the constants here by the false alarms on rows in time order.
"""

import numpy as np
from scipy import sparse
from scipy.special import chdtri

from sklearn_uxai._statistics.row_dependence import (
    MAX_Z_SCORE,
    MIN_BLOCKS,
    MIN_WINDOWS,
    WINDOWS_PER_BLOCK,
    find_dependence_length,
    standardize_columns,
)
from sklearn_uxai._typing import Floats, Indices

# Bounds the time of the tests.
_MAX_TESTED_WINDOWS = 20_000
# Bounds their memory on wide data.
_MAX_TESTED_ENTRIES = 2**20
# The false positive rate of the test for slow variation. Needless blocks only cost some power.
_SLOW_VARIATION_RATE = 0.05


def find_max_block_size(values: Floats, subgroups: Indices, ignores_change: bool) -> int:
    """Return a block size that spans the dependence of (row, feature) `values`, or 0 for none.

    Differences between `subgroups` are not dependence. With `ignores_change`, neither is one step
    or one linear trend in each subgroup. Too few rows for a test are assumed to be dependent.
    """
    n_rows, n_features = values.shape
    if n_rows < MIN_WINDOWS:
        return 1
    row_counts = np.bincount(subgroups)
    means = _create_summing_matrix(subgroups, np.arange(n_rows), len(row_counts), n_rows) @ values
    means /= row_counts[:, None]
    max_windows = max(min(_MAX_TESTED_WINDOWS, _MAX_TESTED_ENTRIES // n_features), 2 * MIN_WINDOWS)
    dependence_length = 0
    # A long table is tested twice: its first rows, and then sums of windows that span all rows.
    for window_length in {1, -(-n_rows // max_windows)}:
        n_windows = min(n_rows // window_length, max_windows)
        rows = np.arange(n_windows * window_length)
        windows = rows // window_length
        sums = _create_summing_matrix(windows, rows, n_windows, n_rows) @ values
        sums -= _create_summing_matrix(windows, subgroups[rows], n_windows, len(means)) @ means
        # Relative to this scale, a column that is constant in each subgroup is rounding error.
        scales = np.abs(sums).max(axis=0) + window_length * np.abs(means).max(axis=0)
        series = _create_series(
            sums / np.where(scales > 0, scales, 1), subgroups[rows[::window_length]], ignores_change
        )
        if _has_slow_variation(series):
            return n_rows
        dependence_length = max(dependence_length, window_length * find_dependence_length(series))
    return WINDOWS_PER_BLOCK * dependence_length


def _create_summing_matrix(
    output_rows: Indices, input_rows: Indices, output_count: int, input_count: int
) -> sparse.csr_array:
    """Return the matrix that adds each of `input_rows` to its entry of `output_rows`."""
    entries = (np.ones(len(input_rows)), (output_rows, input_rows))
    return sparse.csr_array(entries, shape=(output_count, input_count))


def _create_series(values: Floats, subgroups: Indices, ignores_change: bool) -> Floats:
    """Return standardized series of the values and, as variances can persist, of their sizes."""
    series = standardize_columns(values).clip(-MAX_Z_SCORE, MAX_Z_SCORE)
    series = np.column_stack([series, np.abs(series)])
    for subgroup in np.unique(subgroups):
        is_selected = subgroups == subgroup
        centered = series[is_selected] - series[is_selected].mean(axis=0)
        series[is_selected] = _remove_change(centered) if ignores_change else centered
    return standardize_columns(series)


def _remove_change(series: Floats) -> Floats:
    """Remove from each centered series its best step or its linear trend, whichever fits better."""
    n_rows = len(series)
    if n_rows < 2:
        return series
    row_indices = np.arange(n_rows)[:, None]
    left_counts = row_indices[1:]
    gains = np.square(np.cumsum(series, axis=0)[:-1]) / (left_counts * (n_rows - left_counts))
    fits = []
    for regressors in (row_indices > gains.argmax(axis=0), row_indices):
        centered = regressors - regressors.mean(axis=0)
        fits.append(centered * (centered * series).sum(axis=0) / np.square(centered).sum(axis=0))
    is_step = np.square(fits[0]).sum(axis=0) > np.square(fits[1]).sum(axis=0)
    return series - np.where(is_step, *fits)


def _has_slow_variation(series: Floats) -> bool:
    """Return whether the means of a few long blocks vary more than independent rows allow.

    A weak but persistent component can multiply the variance of a mean, and yet barely correlate
    the shorter windows that `find_dependence_length` compares.
    """
    starts = np.arange(MIN_BLOCKS) * len(series) // MIN_BLOCKS
    block_sizes = np.diff(starts, append=len(series))
    chi_squares = (1 / block_sizes) @ np.square(np.add.reduceat(series, starts))
    return bool(chi_squares.max() > chdtri(MIN_BLOCKS - 1, _SLOW_VARIATION_RATE / len(chi_squares)))

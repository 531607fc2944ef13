"""How common each value of a column is among the training rows."""

from functools import partial
from typing import NamedTuple, Self

import numpy as np
from sklearn.utils import gen_batches

from sklearn_uxai._tables.arrays import SparseTable
from sklearn_uxai._tables.base import Table
from sklearn_uxai._tables.profile import ColumnProfile
from sklearn_uxai._typing import Floats, Indices

# Enough rows for a value that most rows share to be the median of a sample.
_MEDIAN_ROW_COUNT = 255
# Weights sum to 1 up to this rounding error.
_WEIGHT_TOLERANCE = 1e-10
# Bounds the memory of the encoded rows, at 8 MB of floats.
_ENTRIES_PER_CHUNK = 2**20


class ValueFrequencies(NamedTuple):
    """The fraction of the training rows that has each value.

    A numeric column has up to three values: missing, the number that most rows share (such as the
    zero of a flag or an amount), and any other number. A categorical column has its levels.

    Attributes
    ----------
    profile : ColumnProfile
        Encodes the categorical columns.
    modes : ndarray of shape (n_columns,)
        The number that most rows share, or NaN if there is none.
    mode_frequencies, missing_frequencies : ndarray of shape (n_columns,)
        The fractions of rows with that number, and with a missing value.
    level_frequencies : dict
        For each categorical column, the fraction of rows with each level, followed by a zero.
    ignored_columns : ndarray
        The columns that no model reads, of which nothing is kept.
    tail_bounds : dict
        For a few small fractions, the (2, n_columns) numbers below and above which at most that
        fraction of the rows lies. Such a number then has that frequency.
    """

    profile: ColumnProfile
    modes: Floats
    mode_frequencies: Floats
    missing_frequencies: Floats
    level_frequencies: dict[int, Floats]
    ignored_columns: Indices
    tail_bounds: dict[float, Floats]

    @classmethod
    def from_table(
        cls, table: Table, weights: Floats, profile: ColumnProfile, ignored_columns: Indices
    ) -> Self:
        """Count the rows of `table`, whose `weights` sum to 1."""
        if isinstance(table, SparseTable):
            nonzero_frequencies = (table.native != 0).T @ weights
            zeros = np.zeros(table.shape[1])
            return cls(profile, zeros, 1 - nonzero_frequencies, zeros, {}, ignored_columns, {})
        sample = table.take(np.random.default_rng(0).integers(len(table), size=_MEDIAN_ROW_COUNT))
        modes = np.sort(profile.encode_table(sample), axis=0)[_MEDIAN_ROW_COUNT // 2]
        mode_frequencies = np.zeros(table.shape[1])
        missing_frequencies = np.zeros(table.shape[1])
        level_frequencies = {j: np.zeros(len(x) + 1) for j, x in profile.levels.items()}
        for row_slice in gen_batches(len(table), _ENTRIES_PER_CHUNK // table.shape[1] + 1):
            codes = profile.encode_table(table.take(row_slice))
            chunk_weights = weights[row_slice]
            mode_frequencies += chunk_weights @ (codes == modes)
            missing_frequencies += chunk_weights @ np.isnan(codes)
            for j, totals in level_frequencies.items():
                is_level = codes[:, j] >= 0
                levels = codes[is_level, j].astype(np.intp)
                totals[:] += np.bincount(levels, chunk_weights[is_level], len(totals))
        has_mode = mode_frequencies >= 0.5
        has_mode[ignored_columns] = False
        return cls(
            profile,
            np.where(has_mode, modes, np.nan),
            mode_frequencies * has_mode,
            missing_frequencies,
            level_frequencies,
            ignored_columns,
            tail_bounds={},
        )

    def with_tails(self, table: Table, weights: Floats, fractions: Floats) -> Self:
        """Count the most extreme `fractions` of each numeric column of `table` as rare values."""
        matrix = table.native.tocsc() if isinstance(table, SparseTable) else None
        bounds = np.full((2, len(fractions), table.shape[1]), np.nan)
        unbounded_columns = [*self.profile.levels, *self.ignored_columns]
        for j in np.setdiff1d(np.arange(table.shape[1]), unbounded_columns).tolist():
            if matrix is None:
                values = self.profile.encode_column(table, j)
                value_weights = weights
            else:  # one zero stands for all entries that are not stored
                entries = slice(*matrix.indptr[j : j + 2])
                values = np.append(matrix.data[entries], 0.0)
                stored_weights = weights[matrix.indices[entries]]
                value_weights = np.append(stored_weights, 1 - stored_weights.sum())
            is_counted = ~np.isnan(values) & (value_weights > _WEIGHT_TOLERANCE)
            if is_counted.any():
                values = values[is_counted]
                quantile = partial(
                    np.quantile,
                    q=1 - fractions - _WEIGHT_TOLERANCE,
                    method="inverted_cdf",
                    weights=value_weights[is_counted],
                )
                bounds[:, :, j] = -quantile(-values), quantile(values)
        tail_bounds = dict(zip(fractions.tolist(), bounds.swapaxes(0, 1), strict=True))
        return self._replace(tail_bounds=tail_bounds)

    def look_up_rows(self, rows: Table) -> Floats:
        """Return the frequency of each entry of `rows`, or NaN in an ignored or constant column."""
        frequencies = self._look_up_codes(
            self.profile.encode_table(rows), np.arange(len(self.modes))
        )
        frequencies[:, self.ignored_columns] = np.nan
        is_constant = np.abs(self.mode_frequencies - 1) <= _WEIGHT_TOLERANCE
        frequencies[is_constant & (frequencies > 0.5)] = np.nan
        return frequencies

    def look_up_column(self, rows: Table, column_index: int) -> Floats:
        """Return the frequency of each entry in one column of `rows`."""
        codes = self.profile.encode_column(rows, column_index)[:, None]
        return self._look_up_codes(codes, np.array([column_index]))[:, 0]

    def _look_up_codes(self, codes: Floats, columns: Indices) -> Floats:
        mode_frequencies = self.mode_frequencies[columns]
        missing_frequencies = self.missing_frequencies[columns]
        other_frequencies = 1 - mode_frequencies - missing_frequencies
        frequencies = np.where(codes == self.modes[columns], mode_frequencies, other_frequencies)
        is_missing = np.isnan(codes)
        for i, j in enumerate(columns.tolist() if self.level_frequencies else []):
            if j in self.level_frequencies:
                levels = np.where(is_missing[:, i], 0, codes[:, i]).astype(np.intp)
                frequencies[:, i] = self.level_frequencies[j][levels]
        for fraction, bounds in self.tail_bounds.items():
            low, high = bounds[:, columns]
            frequencies[((codes < low) | (codes > high)) & (frequencies > fraction)] = fraction
        return np.where(is_missing, missing_frequencies, frequencies).clip(0, 1)

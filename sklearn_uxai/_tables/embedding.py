"""Embeds rows of mixed dtypes in a real vector space."""

from collections.abc import Collection

import numpy as np

from sklearn_uxai._tables.base import Table
from sklearn_uxai._tables.profile import ColumnProfile
from sklearn_uxai._typing import Floats, Indices

# A numeric column with no more distinct values than this may hold category codes.
# tests/explainers/test_control.py checks the explainers that use the embedding.
_MAX_DISCRETE_LEVELS = 10


class Embedding:
    """One dimension for each numeric column, and one for each level of the others.

    Attributes
    ----------
    columns : ndarray of shape (n_dimensions,)
        The column index of each dimension.
    is_numeric : ndarray of bool, shape (n_dimensions,)
        Whether the dimension is a column's value, and not a level's indicator.
    level_rows : ndarray of shape (n_dimensions,)
        For a level, the index of a row of the reference table that has it.
    """

    def __init__(
        self, reference: Table, categorical_columns: Collection[int], max_levels: int | None = None
    ) -> None:
        self._profile = ColumnProfile.from_table(reference)
        codes = self._profile.encode_table(reference)
        dimensions = []
        for j, values in enumerate(codes.T):
            levels, first_rows, counts = np.unique(values, return_index=True, return_counts=True)
            is_discrete = (
                j in categorical_columns or np.isfinite(levels).sum() <= _MAX_DISCRETE_LEVELS
            )
            if is_discrete or reference.get_column(j).dtype != float:
                most_frequent = np.argsort(-counts, kind="stable")[:max_levels]
                dimensions += [(j, False, first_rows[i], levels[i]) for i in most_frequent]
            else:
                dimensions.append((j, True, 0, values[np.isfinite(values)].mean()))
        # `_reference_values` holds a level's code, or the mean that imputes a missing number.
        self.columns, self.is_numeric, self.level_rows, self._reference_values = map(
            np.array, zip(*dimensions, strict=True)
        )

    def __len__(self) -> int:
        return len(self.columns)

    def get_entries(self, table: Table) -> Floats:
        """Return each dimension's column, as codes that may be NaN."""
        return self._profile.encode_table(table)[:, self.columns]

    def embed_rows(self, table: Table) -> Floats:
        """Return the table's points, which are always finite."""
        entries = self.get_entries(table)
        is_missing_level = np.isnan(entries) & np.isnan(self._reference_values)
        indicators = (entries == self._reference_values) | is_missing_level
        imputed_entries = np.where(np.isfinite(entries), entries, self._reference_values)
        return np.where(self.is_numeric, imputed_entries, indicators)

    def find_nearest_rows(self, points: Floats) -> tuple[Indices, dict[int, Floats]]:
        """Return the reference table's `compose_rows` arguments that round `points` to rows."""
        source_rows = np.zeros((len(points), self.columns[-1] + 1), np.intp)
        numeric_columns = {}
        for j in range(source_rows.shape[1]):
            dimensions = np.flatnonzero(self.columns == j)
            if self.is_numeric[dimensions[0]]:
                numeric_columns[j] = points[:, dimensions[0]]
            else:
                source_rows[:, j] = self.level_rows[dimensions][
                    points[:, dimensions].argmax(axis=1)
                ]
        return source_rows, numeric_columns

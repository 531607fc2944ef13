"""The rows that new values are copied from, and distances between rows.

An *edit* gives one feature of a row the values of a *donor* row. So a changed row contains only
values from the data, in their original dtypes, and a group's columns keep an observed combination.
A *candidate* is a set of edits: a donor index for each feature, or `NO_DONOR`.
"""

from collections.abc import Collection, Mapping
from datetime import datetime
from numbers import Real
from operator import ge, le
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._compiled.kernel import as_contiguous, kernel
from sklearn_uxai._tables import Table
from sklearn_uxai._tables.base import as_floats
from sklearn_uxai._tables.profile import ColumnProfile, encode_labels
from sklearn_uxai._typing import Floats, Indices, Mask

# The donor index of a feature that is not edited. Code tests for it by its sign.
NO_DONOR = -1
# The values of each feature that a search starts from. Few, since all features are tried.
# benchmarks/counterfactuals.py checks the size of the results and the time.
_COARSE_GRID_SIZE = 10
# The values that the refinement tries. More, since only the edited features are tried.
# benchmarks/counterfactuals.py checks the distance moved.
_FINE_GRID_SIZE = 40
# The values of each feature that are added from the nearest donors, to stay near the data.
# benchmarks/counterfactuals.py checks that distance.
_MAX_NEIGHBOR_VALUES = 4
# Bounds the single edits, over all features, that the search without a margin tries for a row.
# tests/estimators/test_counterfactuals.py checks that search.
_MAX_DENSE_EDITS = 2048
# Stands for a missing value in a point: finite, and at distance 1 from any other value.
_MISSING_COORDINATE = -1e9
# The same for an infinite value, with its sign.
_INFINITE_COORDINATE = 1e8
# Keeps an error message short.
_MAX_LISTED_CATEGORIES = 20


class Donors:
    """The donor rows, and the values that each may supply.

    Attributes
    ----------
    points : ndarray of shape (n_donors, n_columns)
        The rows, as returned by `to_points`.
    coarse_grid, fine_grid, dense_grid : dict
        For each feature that may change, the indices of donors that span its values, in three
        densities. `dense_grid` includes the lowest and the highest value.
    """

    def __init__(
        self,
        rows: Table,
        column_to_feature: Indices,
        fixed_columns: Collection[int],
        ranges: Mapping[int, Any],
    ) -> None:
        self.rows = rows
        self.column_to_feature = column_to_feature
        self.n_features = int(column_to_feature.max()) + 1
        self._profile = ColumnProfile.from_table(rows)
        encoded = self._profile.encode_table(rows)
        finite_values = np.where(np.isfinite(encoded), encoded, np.nan)
        self._column_minima = np.nan_to_num(np.fmin.reduce(finite_values))
        spans = np.fmax.reduce(finite_values) - self._column_minima
        is_categorical = np.isin(np.arange(len(column_to_feature)), list(self._profile.levels))
        self._column_scales = np.where((spans > 0) & ~is_categorical, spans, 1)
        self.points = self.to_points(rows)
        self._transposed_points = as_contiguous(self.points.T)

        self.coarse_grid: dict[int, Indices] = {}
        self.fine_grid: dict[int, Indices] = {}
        self.dense_grid: dict[int, Indices] = {}
        # For each feature and donor, the first donor with an equal value, if that is allowed.
        self._canonical_donors: dict[int, Indices] = {}
        fixed_features = column_to_feature[list(fixed_columns)]
        for feature in np.setdiff1d(column_to_feature, fixed_features).tolist():
            columns = np.flatnonzero(column_to_feature == feature)
            is_allowed = np.asarray(np.isfinite(encoded[:, columns]).any(axis=1))
            for j in ranges.keys() & columns.tolist():
                is_allowed &= self._find_donors_in_range(j, encoded[:, j], ranges[j])
            if is_allowed.any():
                self._add_feature_grids(
                    feature,
                    self.points[:, columns],
                    np.flatnonzero(is_allowed),
                    is_categorical=bool(is_categorical[columns].all()),
                )

    def _find_donors_in_range(self, column_index: int, encoded: Floats, allowed_range: Any) -> Mask:
        """Mark the donors whose value at `column_index` satisfies its entry in `ranges`."""
        values = self.rows.get_column(column_index)
        name = self.rows.names[column_index] if self.rows.names else column_index
        parameter = f"ranges[{name!r}]"
        if isinstance(allowed_range, str) or not isinstance(allowed_range, Collection):
            raise TypeError(f"{parameter} must be a pair or a list, got {allowed_range!r}.")
        if values.dtype == object:
            allowed_labels = self._get_allowed_labels(column_index, allowed_range, parameter)
            is_in_range = encode_labels(values, allowed_labels) >= 0
        else:
            try:
                is_in_range = self._find_donors_between(column_index, encoded, *allowed_range)
            except (TypeError, ValueError):
                raise ValueError(
                    f"{parameter} must be (low, high), got {allowed_range!r}."
                ) from None
        if not is_in_range.any():
            raise ValueError(
                f"The data has no value of {name!r} in {parameter}={allowed_range!r}. Widen the "
                "range, or pass other rows as data."
            )
        return is_in_range

    def _get_allowed_labels(self, column_index: int, allowed_range: Any, parameter: str) -> Any:
        """Return a collection of labels, expanding (low, high) for ordered categories."""
        if not (isinstance(allowed_range, tuple) and len(allowed_range) == 2):
            return allowed_range
        low, high = allowed_range
        bounds = [bound for bound in allowed_range if bound is not None]
        categories = self.rows.get_category_order(column_index)
        if categories is not None and all(bound in categories for bound in bounds):
            start = 0 if low is None else categories.index(low)
            stop = None if high is None else categories.index(high) + 1
            return categories[start:stop]
        labels = self._profile.levels[column_index]
        if all(isinstance(x, Real) and not isinstance(x, bool) for x in (*labels, *bounds)):
            return [x for x in labels if (low is None or low <= x) and (high is None or x <= high)]
        if categories is not None:
            raise ValueError(
                f"The bounds of {parameter} must be among the categories "
                f"{categories[:_MAX_LISTED_CATEGORIES]}, got {allowed_range!r}."
            )
        if len(bounds) < 2:
            raise ValueError(
                f"{parameter}={allowed_range!r} has an open end, but the column's labels have no "
                "order."
            )
        return allowed_range

    def _find_donors_between(self, column_index: int, encoded: Floats, low: Any, high: Any) -> Mask:
        dtype = self.rows.get_column(column_index).dtype
        times = self.rows.get_zoned_times(column_index)
        is_in_range = ~np.isnan(encoded)
        for bound, compare in ((low, ge), (high, le)):
            if bound is not None and times is not None:
                is_in_range[is_in_range] = compare(*_align_time_zones(times[is_in_range], bound))
            elif not np.isnan(encoded_bound := as_floats(np.array([bound], dtype))):
                is_in_range &= compare(encoded, encoded_bound)
        return is_in_range

    def _add_feature_grids(
        self,
        feature_index: int,
        feature_points: Floats,
        allowed_donors: Indices,
        *,
        is_categorical: bool,
    ) -> None:
        """Record the canonical donor of each allowed value of a feature, and its three grids."""
        allowed_points = feature_points[allowed_donors]
        _, first_indices, value_indices, counts = np.unique(
            allowed_points if allowed_points.shape[1] > 1 else allowed_points[:, 0],
            return_index=True,
            return_inverse=True,
            return_counts=True,
            axis=0,
        )
        value_donors = allowed_donors[first_indices]  # in the order of their values
        self._canonical_donors[feature_index] = np.full(len(feature_points), NO_DONOR)
        self._canonical_donors[feature_index][allowed_donors] = value_donors[value_indices.ravel()]

        def select_grid(grid_size: int) -> Indices:
            if is_categorical or len(counts) <= grid_size:
                return value_donors[np.argsort(-counts)[:grid_size]]
            # Half of the weight goes to distinct values, since the rows' quantiles could all
            # equal a frequent value, such as zero.
            cumulative_weights = np.cumsum(counts / counts.sum() + 1 / len(counts)) / 2
            quantiles = (np.arange(grid_size) + 0.5) / grid_size
            return value_donors[np.unique(np.searchsorted(cumulative_weights[:-1], quantiles))]

        dense_grid_size = max(_COARSE_GRID_SIZE, _MAX_DENSE_EDITS // self.n_features)
        self.coarse_grid[feature_index] = select_grid(_COARSE_GRID_SIZE)
        self.fine_grid[feature_index] = select_grid(_FINE_GRID_SIZE)
        self.dense_grid[feature_index] = np.union1d(
            select_grid(dense_grid_size), value_donors[[0, -1]]
        )

    def to_points(self, rows: Table) -> Floats:
        """Return `rows` scaled so that a numeric range is 1, and labels differ by at least 1."""
        points = (self._profile.encode_table(rows) - self._column_minima) / self._column_scales
        finite_points = np.nan_to_num(
            points,
            nan=_MISSING_COORDINATE,
            posinf=_INFINITE_COORDINATE,
            neginf=-_INFINITE_COORDINATE,
        )
        return as_contiguous(finite_points)

    def compute_distances(self, points: Floats) -> Floats:
        """Return Gower's distance from each point to each donor, as a sum over the columns."""
        distances = np.zeros((len(points), len(self.points)))
        _add_column_distances(as_contiguous(points), self._transposed_points, distances)
        return distances

    def apply_candidates(self, point: Floats, candidates: Indices) -> Floats:
        """Return `point` after the edits of each candidate."""
        column_donors = candidates[:, self.column_to_feature]
        return np.where(column_donors < 0, point, self.points[column_donors, np.arange(len(point))])

    def create_copy_candidates(self, point: Floats, donor_indices: Indices) -> Indices:
        """Return, for each donor, the candidate with all of its allowed edits of `point`."""
        candidates = np.full((len(donor_indices), self.n_features), NO_DONOR)
        is_different = self.points[donor_indices] != point
        for feature, canonical_donors in self._canonical_donors.items():
            is_edit = is_different[:, self.column_to_feature == feature].any(axis=1)
            candidates[is_edit, feature] = canonical_donors[donor_indices[is_edit]]
        return candidates

    def list_edits(self, point: Floats, neighbors: Indices, grid: dict[int, Indices]) -> Indices:
        """Return the (feature, donor) pairs from `grid` and `neighbors` that change `point`."""
        edits = [np.empty((0, 2), np.intp)]
        for feature, grid_donors in grid.items():
            distinct_donors = dict.fromkeys(self._canonical_donors[feature][neighbors].tolist())
            neighbor_donors = [i for i in distinct_donors if i >= 0][:_MAX_NEIGHBOR_VALUES]
            donors = np.array(sorted({*grid_donors, *neighbor_donors}), np.intp)
            columns = np.flatnonzero(self.column_to_feature == feature)
            donors = donors[(self.points[donors[:, None], columns] != point[columns]).any(axis=1)]
            edits.append(np.column_stack([np.full(len(donors), feature), donors]))
        return np.concatenate(edits)


def _align_time_zones(times: NDArray[Any], bound: Any) -> tuple[NDArray[Any], datetime]:
    """Make zone-aware `times` comparable with `bound`, which is local time unless it has a zone."""
    if not isinstance(bound, datetime):
        bound = datetime.fromisoformat(str(bound))
    if bound.tzinfo:
        return times, bound
    return np.array([time.replace(tzinfo=None) for time in times], object), bound


@kernel
def _add_column_distances(points: Floats, transposed_donors: Floats, distances: Floats) -> None:
    """Add each column's absolute difference, capped at 1. Donors are innermost, to vectorize."""
    for i in range(len(points)):
        point_distances = distances[i]
        for j in range(len(transposed_donors)):
            coordinate = points[i, j]
            donor_coordinates = transposed_donors[j]
            for k in range(len(point_distances)):
                difference = abs(coordinate - donor_coordinates[k])
                point_distances[k] += difference if difference < 1.0 else 1.0

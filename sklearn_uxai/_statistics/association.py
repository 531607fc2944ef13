"""Clusters strongly associated columns.

Each column is represented by an orthonormal basis of its ranks, or of its category indicators.
The overlap of two bases is then Spearman's correlation, the correlation ratio or Cramér's V.
"""

import numpy as np
from scipy import linalg
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform
from scipy.stats import rankdata

from sklearn_uxai._typing import Floats, Indices

# At this association, two columns have about half of their variance in common.
# tests/summaries/test_selector.py checks the feature groups that result from these constants.
_DEFAULT_MIN_ASSOCIATION = 0.7
# An association that chance explains is capped at this fraction of the threshold. It then cannot
# join columns by itself, and barely lowers the mean of a cluster.
_CHANCE_CAP_FRACTION = 0.99
# Bounds the size of a categorical column's basis, and so the cost of the overlaps.
_MAX_CATEGORIES = 50
# The indicators of rarer categories would overlap by chance.
_MIN_CATEGORY_COUNT = 5
# Differs from every category's code, and from -1, which marks an unseen category.
_MISSING_CODE = -2
# Directions with a smaller relative singular value are rounding error.
_RANK_TOLERANCE = 1e-7


def create_indicators(codes: Floats, max_categories: int) -> Floats:
    """One-hot encode the most frequent categories. A missing value counts as a category."""
    codes = np.nan_to_num(codes, nan=_MISSING_CODE)
    levels, counts = np.unique(codes, return_counts=True)
    most_frequent = np.argsort(-counts, kind="stable")[:max_categories]
    selected_indices = most_frequent[counts[most_frequent] >= _MIN_CATEGORY_COUNT]
    return (codes[:, None] == levels[selected_indices]).astype(np.float64)


def compute_orthonormal_basis(columns: Floats, weights: Floats | None = None) -> Floats:
    """Return a basis of the centered `columns`, whose rows are scaled by `sqrt(weights)`."""
    centered = columns - np.average(columns, axis=0, weights=weights) if columns.size else columns
    centered = centered[:, np.ptp(columns, axis=0) > 0]
    if weights is not None:
        centered = centered * np.sqrt(weights)[:, None]
    if not centered.size:
        return centered
    return linalg.orth(centered / np.abs(centered).max(axis=0), _RANK_TOLERANCE)


def compute_column_basis(values: Floats, is_categorical: bool) -> Floats:
    """Return the basis of a column's indicators or ranks. A missing number gets the mean rank."""
    if is_categorical:
        return compute_orthonormal_basis(create_indicators(values, _MAX_CATEGORIES))
    ranks = rankdata(values, nan_policy="omit")
    mean_rank = (np.isfinite(ranks).sum() + 1) / 2
    return compute_orthonormal_basis(np.nan_to_num(ranks, nan=mean_rank)[:, None])


def find_associated_sets(
    bases: list[Floats], min_association: float | None = None
) -> list[Indices]:
    """Return the clusters of columns whose mean association is at least `min_association`.

    By default it must be strong even after the largest that chance gives is subtracted.
    """
    dimensions = np.array([basis.shape[1] for basis in bases])
    n_rows = len(bases[0])
    n_columns = len(bases)
    if n_columns < 2:
        return []
    vectors = np.hstack(bases)
    column_indicators = np.eye(n_columns)[:, np.repeat(np.arange(n_columns), dimensions)]
    overlaps = column_indicators @ np.square(vectors.T @ vectors) @ column_indicators.T

    # Independent columns have a chi-squared overlap. This approximates its maximum over all pairs.
    degrees_of_freedom = np.outer(dimensions, dimensions)
    log_pair_count = np.log(n_columns**2)
    null_overlaps = (
        degrees_of_freedom + 2 * np.sqrt(degrees_of_freedom * log_pair_count) + 2 * log_pair_count
    ) / n_rows
    max_overlaps = np.minimum.outer(dimensions, dimensions).clip(min=1)

    def compute_associations(chance_overlaps: Floats) -> Floats:
        return np.sqrt((overlaps - chance_overlaps).clip(min=0) / max_overlaps).clip(max=1)

    if min_association is None:
        min_association = _DEFAULT_MIN_ASSOCIATION
        associations = compute_associations(null_overlaps)
    else:
        caps = np.where(overlaps > null_overlaps, 1, _CHANCE_CAP_FRACTION * min_association)
        associations = np.minimum(compute_associations(degrees_of_freedom / n_rows), caps)

    linkage = hierarchy.linkage(squareform(1 - associations, checks=False), "average")
    labels = hierarchy.fcluster(linkage, 1 - min_association, "distance")
    clusters = (np.flatnonzero(labels == label) for label in dict.fromkeys(labels.tolist()))
    return [columns for columns in clusters if len(columns) > 1]

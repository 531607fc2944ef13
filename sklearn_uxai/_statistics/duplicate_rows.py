"""Tells duplicated rows from rows that are equal by chance.

benchmarks/coverage.py checks the constant here by the coverage on duplicated rows.
"""

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._statistics.row_dependence import MIN_BLOCKS
from sklearn_uxai._typing import Floats, Indices, Mask

# Repeats of a row are duplicates if they exceed the number expected by chance by this factor.
_MIN_REPEAT_RATIO = 3


def find_duplicate_rows(
    segment_hashes: NDArray[np.uint64], target_hashes: NDArray[np.uint64], counts: Indices | Floats
) -> Mask:
    """Mark the distinct rows whose `counts` are higher than chance explains.

    `segment_hashes` are hashes of consecutive columns, as (segment, row). Split a row's columns in
    two. If the row repeats by chance, each side also occurs in other rows, often enough to predict
    the row's count.
    """
    n_rows = counts.sum()

    def count_matching_rows(hashes: NDArray[np.uint64]) -> Floats:
        _, set_indices = np.unique(hashes, return_inverse=True)
        return np.bincount(set_indices, counts)[set_indices].astype(np.float64)

    def estimate_duplicate_counts(
        left_counts: Floats, right_counts: Floats, joint_counts: Indices | Floats
    ) -> Floats:
        """Predict `joint_counts` from the rest of the 2x2 contingency table, under independence."""
        unmatched_counts = np.maximum(n_rows - left_counts - right_counts + joint_counts, 1)
        return (left_counts - joint_counts) * (right_counts - joint_counts) / unmatched_counts

    row_hashes = segment_hashes.sum(axis=0)
    row_counts = count_matching_rows(row_hashes)
    expected_duplicates = estimate_duplicate_counts(
        row_counts, count_matching_rows(target_hashes), counts
    )
    while len(segment_hashes) > 1:
        for hashes in segment_hashes:
            segment_duplicates = estimate_duplicate_counts(
                count_matching_rows(hashes), count_matching_rows(row_hashes - hashes), row_counts
            )
            expected_duplicates = np.maximum(expected_duplicates, segment_duplicates)
        # Merge adjacent segments.
        segment_hashes = np.add.reduceat(segment_hashes, np.arange(0, len(segment_hashes), 2))
    return (counts - 1 > _MIN_REPEAT_RATIO * expected_duplicates) & (counts <= n_rows / MIN_BLOCKS)

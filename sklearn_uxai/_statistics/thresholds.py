"""Outlier thresholds for the members' variance and confidence."""

from typing import NamedTuple, Self

import numpy as np

from sklearn_uxai._statistics.members import (
    compute_confidence,
    compute_disagreement,
    compute_mean_prediction,
)
from sklearn_uxai._typing import Floats, Mask

# Enough rows to estimate quartiles, at a small cost beside the members' fits.
N_THRESHOLD_ROWS = 1000
# Tukey's conventional distance from a quartile to an outlier, in interquartile ranges.
_IQR_FACTOR = 1.5
# Differences below this fraction of the largest output are rounding error, and flag no row.
_RELATIVE_ROUNDING_ERROR = 1e-12
# The variance of only two or three members is too skewed.
# tests/estimators/test_flags.py checks the rate at which rows are flagged.
_MIN_OUT_OF_BAG_MEMBERS = 4
# If fewer rows have enough out-of-bag members, their quartiles are too imprecise to use.
_MIN_OUT_OF_BAG_ROW_FRACTION = 0.1


class OutlierThresholds(NamedTuple):
    """Tukey's fences: Q3 + 1.5 IQR of the variance, and Q1 - 1.5 IQR of the confidence."""

    variance: float
    confidence: float

    @classmethod
    def from_outputs(cls, outputs: Floats, weights: Floats) -> Self:
        """Compute the thresholds from (member, row, class) `outputs`. Weights may differ by row."""
        statistics = (
            compute_disagreement(outputs, weights),
            compute_confidence(compute_mean_prediction(outputs, weights)),
        )
        lower_quartiles, upper_quartiles = np.quantile(statistics, [0.25, 0.75], axis=1)
        margins = _IQR_FACTOR * (upper_quartiles - lower_quartiles)
        rounding_error = _RELATIVE_ROUNDING_ERROR * np.abs(outputs).max()
        return cls(
            variance=float(np.maximum(upper_quartiles[0] + margins[0], rounding_error**2)),
            confidence=float(lower_quartiles[1] - margins[1] - rounding_error),
        )

    @classmethod
    def from_out_of_bag_outputs(
        cls, outputs: Floats, weights: Floats, is_out_of_bag: Mask | None
    ) -> Self:
        """Compute the thresholds from out-of-bag members, since a new row is in no training set."""
        if is_out_of_bag is None:
            return cls.from_outputs(outputs, weights)
        row_weights, is_usable = compute_out_of_bag_weights(weights, is_out_of_bag)
        if is_usable.mean() < _MIN_OUT_OF_BAG_ROW_FRACTION:
            return cls.from_outputs(outputs, weights)
        return cls.from_outputs(outputs[:, is_usable], row_weights[:, is_usable])


def compute_out_of_bag_weights(weights: Floats, is_out_of_bag: Mask) -> tuple[Floats, Mask]:
    """Return (member, row) weights of the out-of-bag members, and the rows that have enough.

    The other rows keep `weights`.
    """
    row_weights = is_out_of_bag * weights[:, None]
    min_members = min(_MIN_OUT_OF_BAG_MEMBERS, max(2, len(weights) // 2))
    is_usable = np.count_nonzero(row_weights, axis=0) >= min_members
    row_weights = np.where(is_usable, row_weights, weights[:, None])
    return row_weights / row_weights.sum(axis=0), is_usable

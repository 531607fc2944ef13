"""The feature order and the significant features of a `MeanAttributions`."""

from __future__ import annotations

from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np

from sklearn_uxai._typing import Floats, Mask

if TYPE_CHECKING:
    from sklearn_uxai._results.means import MeanAttributions

# The outputs for which a lower value is better. A suffix may follow, such as the output's index.
_LOSS_OUTPUTS = ("log loss", "squared error", "loss")
# A bound this close to zero, relative to the largest mean, is rounding error.
_RELATIVE_TIE_TOLERANCE = 1e-9


def is_loss_output(output: str) -> bool:
    """Return whether `output` is a loss, so that a negative attribution means a feature helps."""
    return output.startswith(_LOSS_OUTPUTS)


def score_features(means: MeanAttributions) -> Floats:
    """Return scores whose descending order is that of tables and plots."""
    if means.subgroups is None:
        return np.abs(means.values)
    # The means of a very small subgroup are mostly chance, and would decide the order.
    values = means.values[means.why_no_interval == ""]
    return np.ptp(values if len(values) > 1 else means.values, axis=0)


def mark_significant_features(means: MeanAttributions, level: float) -> Mask:
    """Mark the features whose mean is not zero, or which differ between any two subgroups.

    Bonferroni's correction makes all marks hold together with the probability `level`.
    """
    if means.subgroups is None:
        intervals = [means.confidence_interval(1 - (1 - level) / len(means))]
    else:
        pairs = list(combinations(means.subgroups[means.why_no_interval == ""], 2))
        pair_level = 1 - (1 - level) / (len(means) * max(len(pairs), 1))
        intervals = [means.difference(*pair, pair_level)[1:] for pair in pairs]
    tolerance = _RELATIVE_TIE_TOLERANCE * np.abs(means.values).max()
    is_significant = np.zeros(len(means), bool)
    for low, high in intervals:
        is_significant |= (low > tolerance) | (high < -tolerance)
    return is_significant

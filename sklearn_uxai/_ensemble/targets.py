"""Validates the targets of an ensemble, which are numbers, labels or survival outcomes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import assert_all_finite, column_or_1d

from sklearn_uxai._models.output_type import SurvivalScale
from sklearn_uxai._models.survival import find_survival_scale
from sklearn_uxai._statistics.survival import SurvivalOutcomes, is_structured_target
from sklearn_uxai._tables.base import replace_missing_markers

# With fewer events, a subsample often has too few for any model. It is the usual minimum for
# estimating a single hazard ratio.
_MIN_EVENTS = 10


def check_target_values(y: Any, is_single_output: bool) -> NDArray[Any]:
    """Return numbers or labels as an array, which is 1d unless it has several columns."""
    y = np.asarray(y)
    if is_single_output or y.ndim != 2 or y.shape[1] == 1:
        y = column_or_1d(y, warn=True)
    if len(y) == 0:
        raise ValueError("X and y have 0 rows, while a minimum of 1 is required.")
    if y.dtype == object:
        missing_count = sum(label is None for label in replace_missing_markers(y).flat)
        if missing_count:
            raise ValueError(f"y has missing values: {missing_count:,} of {y.size:,}.")
    assert_all_finite(y, input_name="y")
    return y


def read_survival_outcomes(estimator: Any, y: Any) -> SurvivalOutcomes | None:
    """Return the outcomes in a survival target, or None if `y` is of another kind."""
    scale = find_survival_scale(estimator)
    if scale is None and not is_structured_target(y):
        return None
    if scale is SurvivalScale.HAZARD_RATIO and is_structured_target(y):
        raise ValueError(
            "XGBoost's Cox objective takes times that are negative if censored, but y is a "
            "structured array. Pass np.where(event, time, -time)."
        )
    outcomes = SurvivalOutcomes.from_target(y)
    if (event_count := outcomes.events.sum()) < _MIN_EVENTS:
        raise ValueError(
            f"y has too few events to retrain on subsamples: {event_count} in "
            f"{len(outcomes.events):,} rows, and at least {_MIN_EVENTS} are needed."
        )
    return outcomes

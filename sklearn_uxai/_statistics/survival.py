"""Statistics of right-censored survival times."""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy.optimize import minimize_scalar

from sklearn_uxai._typing import Floats, Indices, Mask

# Bounds the calibration slope of a standardized risk score, which is infinite if it orders all
# events perfectly.
_MAX_CALIBRATION_SLOPE = 10.0
# Bounds a log hazard's distance below the largest, so that no sum of hazards underflows to zero.
_MAX_LOG_HAZARD_RANGE = 600.0


def is_structured_target(y: Any) -> bool:
    """Return whether `y` is a structured array, as scikit-survival's targets are."""
    return getattr(getattr(y, "dtype", None), "names", None) is not None


class SurvivalOutcomes(NamedTuple):
    """Whether each row had the event, and the time of that or of its censoring."""

    events: Mask
    times: Floats

    @classmethod
    def from_target(cls, y: Any) -> Self:
        """Read a structured array of (event, time), or times that are negative if censored."""
        y = np.asarray(y)
        names = y.dtype.names
        if names and len(names) == 2 and y.dtype[0].kind == "b" and y.dtype[1].kind in "iuf":
            outcomes = cls(y[names[0]], y[names[1]].astype(np.float64))
        elif y.dtype.kind in "iuf" and y.size == len(y):
            outcomes = cls(y.ravel() > 0, np.abs(y.ravel().astype(np.float64)))
        else:
            raise ValueError(
                "A survival model's y must be a structured array of a boolean event and a time, "
                "or for XGBoost, times that are negative if censored. Got "
                f"dtype={y.dtype} and shape {y.shape}."
            )
        if not (is_valid := np.isfinite(outcomes.times) & (outcomes.times >= 0)).all():
            raise ValueError(
                "The times in y must be finite and not negative, got "
                f"{outcomes.times[is_valid.argmin()]} in row {is_valid.argmin()}."
            )
        return outcomes

    def take(self, rows: Indices | Mask) -> "SurvivalOutcomes":
        """Return the outcomes of some of the rows."""
        return SurvivalOutcomes(self.events[rows], self.times[rows])


class CoxLikelihood:
    """Breslow's baseline hazard and partial likelihood, for any log hazards of fixed rows."""

    def __init__(self, outcomes: SurvivalOutcomes, weights: Floats | None = None) -> None:
        self._events = outcomes.events
        self._weights = np.ones(len(outcomes.times)) if weights is None else weights
        self._times, self._time_indices = np.unique(outcomes.times, return_inverse=True)
        self._event_weights = np.bincount(self._time_indices, self._weights * outcomes.events)

    def _sum_risk_sets(self, log_hazards: Floats) -> tuple[Floats, Floats]:
        """Return the hazards relative to the largest, and their sum over the rows at each time."""
        hazards = np.exp((log_hazards - log_hazards.max()).clip(min=-_MAX_LOG_HAZARD_RANGE))
        sums = np.bincount(self._time_indices, self._weights * hazards)[::-1].cumsum()[::-1]
        return hazards, np.where(sums > 0, sums, 1)

    def compute_log_baseline(self, log_hazards: Floats, time: float) -> float:
        """Return the logarithm of the cumulative hazard at `time`, for a log hazard of zero."""
        increments = self._event_weights / self._sum_risk_sets(log_hazards)[1]
        with np.errstate(divide="ignore"):
            return float(np.log(increments[self._times <= time].sum()) - log_hazards.max())

    def compute_residuals(self, log_hazards: Floats) -> Floats:
        """Return the martingale residuals: each row's event, less its expected number of them."""
        hazards, risk_set_sums = self._sum_risk_sets(log_hazards)
        baseline = np.cumsum(self._event_weights / risk_set_sums)
        return self._events - baseline[self._time_indices] * hazards

    def fit_slope(self, risks: Floats) -> float:
        """Return the factor, at least 0, that best turns risk scores into log hazards."""
        scale = risks.std() or 1.0

        def compute_deviance(slope: float) -> float:
            hazards, risk_set_sums = self._sum_risk_sets(slope * risks / scale)
            event_terms = (self._weights * self._events) @ np.log(hazards)
            return float(self._event_weights @ np.log(risk_set_sums) - event_terms)

        return float(
            minimize_scalar(compute_deviance, bounds=(0, _MAX_CALIBRATION_SLOPE)).x / scale
        )


def compute_concordance(
    outcomes: SurvivalOutcomes, risks: Floats, weights: Floats | None = None
) -> float:
    """Return Harrell's C: the fraction of comparable pairs whose earlier event has the higher risk.

    An event is comparable with every later row, and with those censored at its own time.
    """
    weights = np.ones(len(risks)) if weights is None else np.asarray(weights, np.float64)
    time_ranks = 2 * np.unique(outcomes.times, return_inverse=True)[1] + ~outcomes.events
    risk_ranks = np.unique(risks, return_inverse=True)[1]
    stride = risk_ranks.max() + 1
    concordant_weight = 0.0
    total_weight = 0.0
    # A pair is counted at the highest bit in which its time ranks differ, in O(n log² n).
    for bit in range(int(time_ranks.max()).bit_length()):
        is_later = time_ranks >> bit & 1 == 1
        is_earlier = ~is_later & outcomes.events
        block_starts = (time_ranks >> bit + 1) * stride
        keys = block_starts + risk_ranks
        order = np.argsort(keys[is_later])
        cumulative_weights = np.append(0, weights[is_later][order].cumsum())
        bounds = np.array([block_starts, keys, keys + 1, block_starts + stride])[:, is_earlier]
        start, below, through, end = (
            cumulative_weights[np.searchsorted(keys[is_later][order], bounds)] @ weights[is_earlier]
        )
        concordant_weight += (below + through) / 2 - start
        total_weight += end - start
    if not total_weight > 0:
        raise ValueError(
            "Concordance needs an event that another row outlives, but y has "
            f"{outcomes.events.sum()} events in {len(risks)} rows."
        )
    return concordant_weight / total_weight

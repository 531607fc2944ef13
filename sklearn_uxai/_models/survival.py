"""A survival model's scale, and its survival probability at one time."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_consistent_length

from sklearn_uxai._compiled.kernel import as_contiguous
from sklearn_uxai._compiled.links import GUMBEL, LOGISTIC, NO_CURVE, NORMAL, apply_link
from sklearn_uxai._models.adapter import Wrapper
from sklearn_uxai._models.introspection import is_estimator, iter_nested_params
from sklearn_uxai._models.output_type import SurvivalCurve, SurvivalScale
from sklearn_uxai._models.registry import get_adapter
from sklearn_uxai._statistics.survival import SurvivalOutcomes, compute_concordance
from sklearn_uxai._typing import Floats

# The link of each `SurvivalCurve.distribution`.
_CURVE_LINKS = {"gumbel": GUMBEL, "logistic": LOGISTIC, "normal": NORMAL}


def find_survival_scale(model: Any) -> SurvivalScale | None:
    """Return the scale of the survival model in `model`, which may be a wrapper and unfitted."""
    estimators = filter(is_estimator, iter_nested_params(model))
    return next(filter(None, (get_adapter(x).get_survival_scale(x) for x in estimators)), None)


def compute_somers_d(scale: SurvivalScale, y: Any, predictions: Floats, weights: Any) -> float:
    """Return twice the concordance minus 1, which like R² is 0 for a useless model."""
    check_consistent_length(y, predictions, weights)
    outcomes = SurvivalOutcomes.from_target(y)
    return 2 * compute_concordance(outcomes, scale.risk_sign * np.ravel(predictions), weights) - 1


class SurvivalOutput(NamedTuple):
    """The time at which a member's survival probability is explained, and its curve there."""

    time: float
    curve: SurvivalCurve | None

    def predict(self, model: Any, X: Any) -> Floats:
        """Return the survival probabilities, as (row, 1)."""
        adapter = get_adapter(model)
        if self.curve is None:
            return adapter.predict_survival(model, X, self.time)[:, None]
        raw_outputs = adapter.predict_outputs(model, X, raw=True)[:, 0].astype(np.float64)
        margins = as_contiguous(self.curve.scale * raw_outputs + self.curve.shift)
        outputs = np.empty(len(margins))
        link = _CURVE_LINKS[self.curve.distribution]
        apply_link(link, NO_CURVE, 1, margins, 1, len(margins), outputs)
        return outputs[:, None]

    def unwrap_model(self, model: Any) -> Wrapper | None:
        """Return the probability as a link around the model's margin, if it is one."""
        if self.curve is None:
            return None
        link = _CURVE_LINKS[self.curve.distribution]
        return Wrapper(model, True, link, self.curve.scale, self.curve.shift)

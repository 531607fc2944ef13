"""The score that a search maximizes: the predictive score times the explanations' stability."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import is_classifier
from sklearn.metrics import log_loss, r2_score

from sklearn_uxai._ensemble.member_set import MemberSet
from sklearn_uxai._models.outputs import check_predicts_mean, has_probabilities
from sklearn_uxai._typing import Floats

# A predictive score is at most 1 and a product at least 0, so subtracting this ranks it below all.
_UNDEFINED_STABILITY_PENALTY = 2


def compute_d2_log_loss(
    y: Any, probabilities: Floats, classes: NDArray[Any], sample_weight: Any
) -> float:
    """Return the fraction of the log loss that the model explains, even if `y` lacks a class."""
    order = np.argsort(classes)  # the metric expects sorted labels
    options = {"labels": classes[order], "sample_weight": sample_weight}
    loss = log_loss(y, probabilities[:, order], **options)
    is_class = np.reshape(np.asarray(y), (-1, 1)) == classes[order]
    class_frequencies = np.average(is_class, axis=0, weights=sample_weight)
    null_loss = log_loss(y, np.tile(class_frequencies, (len(is_class), 1)), **options)
    return float(1 - loss / null_loss)


def score_predictions(model: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
    """Return a fitted model's D² log loss or R², or raise if it is undefined. This is a scorer."""
    remedy = "Pass a scoring that suits it."
    if (y == y[0]).all():
        raise ValueError(
            "The default scoring needs different targets in each test fold of cv, but one has "
            f"only {y[0]}. Use larger folds, or a scoring such as 'accuracy' or "
            "'neg_mean_squared_error'."
        )
    if not is_classifier(model):
        check_predicts_mean(
            MemberSet.from_model(model).members[0].model, "The default scoring", remedy
        )
        return float(r2_score(y, model.predict(X), sample_weight=sample_weight))
    if not has_probabilities(model):
        raise ValueError(
            "The default scoring needs probabilities, but the model has no predict_proba that "
            f"returns them. {remedy}"
        )
    return compute_d2_log_loss(y, model.predict_proba(X), np.asarray(model.classes_), sample_weight)


def combine_scores(predictive_score: float, stability: float, nan_reason: str) -> float:
    """Return their product, or if `stability` is NaN, a score below every product.

    If all candidates scored NaN, a search would select its first, and not the most accurate.
    """
    if not np.isnan(stability):
        return max(0.0, predictive_score) * stability
    warnings.warn(
        f"The score is the predictive score minus {_UNDEFINED_STABILITY_PENALTY}, instead of NaN, "
        f"because {nan_reason}.",
        stacklevel=3,
    )
    return predictive_score - _UNDEFINED_STABILITY_PENALTY

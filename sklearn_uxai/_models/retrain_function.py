"""Gives a user's training function the interface of an estimator that an ensemble can retrain."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import ClassifierTags, Tags

from sklearn_uxai._models.introspection import is_estimator
from sklearn_uxai._models.model_types import as_estimator


class RetrainFunction(BaseEstimator):
    """Calls `retrain(X, y, sample_weight, seed)`. An ensemble keeps `model_` as the member.

    The function's hyperparameters cannot be rescaled. Its weights are scaled instead, to sum to the
    `total_weight` of all rows, so that a penalty weighs against the loss as it does in a full fit.
    """

    __metadata_request__fit: ClassVar = {"sample_weight": True}

    def __init__(
        self,
        retrain: Callable[..., Any],
        *,
        has_classes: bool,
        total_weight: float,
        random_state: int | None = None,
    ) -> None:
        self.retrain = retrain
        self.has_classes = has_classes
        self.total_weight = total_weight
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        weights = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight, float)
        scaled_weights = weights * (self.total_weight / weights.sum())
        returned_model = self.retrain(X, y, scaled_weights, self.random_state)
        self.model_ = as_estimator(returned_model)
        if not is_estimator(self.model_) or is_classifier(self.model_) != self.has_classes:
            raise TypeError(
                "retrain must return a fitted model of the same kind as estimator, but returned "
                f"{type(returned_model).__name__}."
            )
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        return self.model_.predict(X)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.estimator_type = "classifier" if self.has_classes else "regressor"
        tags.classifier_tags = ClassifierTags() if self.has_classes else None
        return tags

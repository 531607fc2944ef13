"""One-versus-rest classification with different hyperparameters for each class."""

from typing import Any, Self

import numpy as np
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import LabelBinarizer


class PerClassOneVsRest(OneVsRestClassifier):
    """Repeats a one-versus-rest fit in which a search selected parameters for each class."""

    def __init__(self, estimator: Any, class_estimators: list[Any]) -> None:
        super().__init__(estimator)
        self.class_estimators = class_estimators

    def fit(self, X: Any, y: Any, **fit_params: Any) -> Self:
        self.label_binarizer_ = LabelBinarizer(sparse_output=True).fit(y)
        self.classes_ = self.label_binarizer_.classes_
        self.estimators_ = []
        for label, estimator in zip(self.classes_, self.class_estimators, strict=True):
            binary_model = OneVsRestClassifier(estimator).fit(X, np.equal(y, label), **fit_params)
            self.estimators_ += binary_model.estimators_
        return self

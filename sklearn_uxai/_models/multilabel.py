"""Presents a multi-label classifier as a regressor with one output for each label."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import get_routing_for_object

from sklearn_uxai._compiled.links import LOGISTIC, ONE_VS_REST
from sklearn_uxai._models.adapter import Adapter, get_model_name
from sklearn_uxai._models.pipelines import replace_final_model
from sklearn_uxai._models.representations.base import Representation
from sklearn_uxai._models.representations.trees import TreeModel
from sklearn_uxai._models.scikit_learn.adapter import extract_multioutput_model
from sklearn_uxai._models.scikit_learn.trees import extract_multilabel_forest
from sklearn_uxai._typing import Floats


class MultiLabelModel(RegressorMixin, BaseEstimator):
    """Forwards to a multi-label classifier. `fit` trains it in place, so callers clone first."""

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def fit(self, X: Any, y: Any, **fit_params: Any) -> Self:
        self.estimator.fit(X, np.asarray(y).astype(int), **fit_params)
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        return self.estimator.predict(X)

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """Return the probability of each label, as (row, label)."""
        probabilities = self.estimator.predict_proba(X)
        if not isinstance(probabilities, list):
            return np.asarray(probabilities)
        # A label that was constant in training has a single column.
        pairs = zip(probabilities, self.estimator.classes_, strict=True)
        return np.column_stack([columns @ (classes == 1) for columns, classes in pairs])

    @property
    def feature_names_in_(self) -> Any:
        return self.estimator.feature_names_in_

    def get_metadata_routing(self) -> Any:
        return get_routing_for_object(self.estimator)

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags = get_tags(self.estimator).input_tags
        return tags


def wrap_multilabel_model(model: Any) -> Any:
    """Return a classifier, or a Pipeline that ends in one, as a `MultiLabelModel`."""

    def wrap_classifier(classifier: Any) -> MultiLabelModel:
        if not hasattr(classifier, "predict_proba"):
            raise ValueError(
                f"A multi-label estimator needs predict_proba, but {get_model_name(classifier)} "
                "has none. Pass its decision_function as a function, and select a label with "
                "target."
            )
        return MultiLabelModel(classifier)

    return replace_final_model(model, wrap_classifier)


def check_label_indicators(values: NDArray[Any], name: str) -> None:
    """Raise unless the targets of a multi-label classifier are all 0 or 1."""
    if invalid_values := [x for x in set(values.ravel().tolist()) if x not in (0, 1)]:
        raise ValueError(
            f"With several columns, {name} must hold only 0 and 1, but holds "
            f"{invalid_values[0]!r}. Fit one classifier for each column."
        )


class MultiLabelAdapter(Adapter):
    """Adapts a `MultiLabelModel` by delegating to its classifiers' adapters."""

    def __init__(self, inner_adapter: Adapter, label_adapter: Adapter) -> None:
        self._inner_adapter = inner_adapter
        self._label_adapter = label_adapter
        self.absent_is_missing = label_adapter.absent_is_missing

    def predict(self, model: Any, X: Any) -> NDArray[Any]:
        return model.predict_proba(X)

    def predict_raw(self, model: Any, X: Any) -> Floats:
        classifier = model.estimator
        if label_models := get_label_models(classifier):
            predict = self._label_adapter.predict_outputs
            return np.column_stack([predict(x, X, raw=True)[:, -1] for x in label_models])
        if hasattr(classifier, "get_booster"):
            return self._inner_adapter.predict_raw(classifier, X)
        return logit(model.predict_proba(X))

    def uses_library_predict(self, model: Any) -> bool:
        return self._inner_adapter.uses_library_predict(model.estimator)

    def extract_representation(
        self, model: Any, validation_rows: Any, raw: bool
    ) -> Representation | None:
        classifier = model.estimator
        if label_models := get_label_models(classifier):
            return extract_multioutput_model(
                self._label_adapter, label_models, validation_rows, raw
            )
        if hasattr(classifier, "get_booster"):
            trees = self._inner_adapter.extract_representation(classifier, validation_rows, raw)
            is_logistic = isinstance(trees, TreeModel) and trees.link == LOGISTIC
            return replace(cast(TreeModel, trees), link=ONE_VS_REST) if is_logistic else None
        return extract_multilabel_forest(classifier)

    def get_stored_name(self, name: Any) -> str:
        return self._inner_adapter.get_stored_name(name)

    def get_categorical_columns(self, model: Any) -> Iterable[int]:
        classifier, *_ = get_label_models(model.estimator) or [model.estimator]
        return self._label_adapter.get_categorical_columns(classifier)


def get_label_models(classifier: Any) -> list[Any]:
    """Return a fitted meta-estimator's classifier of each label, if they are all of one class."""
    is_per_label = isinstance(classifier, OneVsRestClassifier | MultiOutputClassifier)
    models = list(getattr(classifier, "estimators_", [])) if is_per_label else []
    return models if len(set(map(type, models))) == 1 else []

"""Declares as a classifier a model that has probabilities, but lacks scikit-learn's tag."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, ClusterMixin, RegressorMixin
from sklearn.cluster import Birch
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.metaestimators import available_if

from sklearn_uxai._models.adapter import apply_steps
from sklearn_uxai._models.introspection import is_regression_scorecard
from sklearn_uxai._models.pipelines import replace_final_model, split_pipeline
from sklearn_uxai._tables import Table

# Enough rows for `predict` to return every class that is not rare.
_LABEL_SAMPLE_SIZE = 1000
# Keeps an error message short when a model has many classes.
_MAX_LABELS_IN_MESSAGE = 10


class TaggedClassifier(ClassifierMixin, BaseEstimator):
    """Forwards to an untagged classifier. `fit` trains it in place, so callers clone first."""

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def fit(self, X: Any, y: Any, **fit_params: Any) -> Self:
        self.estimator.fit(X, y, **fit_params)
        self.classes_ = np.asarray(getattr(self.estimator, "classes_", np.unique(y)))
        return self

    @available_if(lambda self: hasattr(self.estimator, "predict_proba"))
    def predict_proba(self, X: Any) -> NDArray[Any]:
        probabilities = np.asarray(self.estimator.predict_proba(X))
        if probabilities.size == len(probabilities):  # only the positive class's probability
            return np.column_stack([1 - probabilities, probabilities])
        return probabilities

    @available_if(lambda self: hasattr(self.estimator, "decision_function"))
    def decision_function(self, X: Any) -> NDArray[Any]:
        return self.estimator.decision_function(X)

    def predict(self, X: Any) -> NDArray[Any]:
        labels = _predict_labels(self.estimator, X)
        if labels is not None:
            return labels
        return self.classes_[self.predict_proba(X).argmax(axis=1)]

    def get_metadata_routing(self) -> Any:
        return get_routing_for_object(self.estimator)

    def get_untagged_model(self) -> Any:
        return self.estimator

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if hasattr(self.estimator, "__sklearn_tags__"):
            tags.input_tags = get_tags(self.estimator).input_tags
        return tags


def _predict_labels(model: Any, X: Any) -> NDArray[Any] | None:
    """Return the result of `predict`, or None if that is absent or returns probabilities."""
    if not hasattr(model, "predict"):
        return None
    predictions = np.asarray(model.predict(X))
    is_fractional = predictions.dtype.kind == "f" and (predictions % 1).any()
    return None if is_fractional and hasattr(model, "predict_proba") else predictions


def is_clusterer(model: Any) -> bool:
    """Return whether a model, tagged as a classifier or not, assigns new rows to clusters."""
    model = model.estimator if isinstance(model, TaggedClassifier) else model
    return isinstance(model, ClusterMixin) and hasattr(model, "predict")


def _is_untagged_classifier(model: Any) -> bool:
    if isinstance(model, ClusterMixin):  # its clusters are the classes
        return is_clusterer(model)
    if isinstance(model, type | RegressorMixin) or is_regression_scorecard(model):
        return False
    if not (hasattr(model, "predict_proba") or isinstance(model, ClassifierMixin)):
        return False
    return not hasattr(model, "__sklearn_tags__") or get_tags(model).estimator_type is None


def add_classifier_tag(model: Any) -> Any:
    """Wrap an untagged classifier, even if frozen or in a Pipeline. Return others unchanged."""
    return replace_final_model(
        model, lambda x: TaggedClassifier(x) if _is_untagged_classifier(x) else x
    )


def _list_clusters(model: Any) -> NDArray[Any]:
    """Return every label that `predict` can return, even that of a cluster without rows."""
    if hasattr(model, "cluster_centers_"):
        return np.arange(len(model.cluster_centers_))
    return np.unique(model.subcluster_labels_ if isinstance(model, Birch) else model.labels_)


def set_frozen_classes(model: Any, table: Table, y: Any) -> None:
    """Set `classes_` on a frozen `TaggedClassifier`, whose `fit` never runs."""
    steps, classifier = split_pipeline(model)
    if not isinstance(classifier, TaggedClassifier) or hasattr(classifier, "classes_"):
        return
    if is_clusterer(classifier):
        classifier.classes_ = _list_clusters(classifier.estimator)
        return
    if hasattr(classifier.estimator, "classes_"):
        classifier.classes_ = np.asarray(classifier.estimator.classes_)
        return
    rows = apply_steps(steps, table.take(slice(_LABEL_SAMPLE_SIZE)).native)
    predictions = _predict_labels(classifier.estimator, rows)
    predicted_labels = np.unique([] if predictions is None else predictions)
    class_count = len(predicted_labels)
    if hasattr(classifier, "predict_proba"):
        class_count = classifier.predict_proba(rows).shape[1]
    target_labels = np.unique([] if y is None else y)
    for labels in (target_labels, predicted_labels, np.arange(class_count)):
        if len(labels) == class_count and set(predicted_labels.tolist()) <= set(labels.tolist()):
            classifier.classes_ = labels
            return
    raise ValueError(
        f"{type(classifier.estimator).__name__} has {class_count} columns of probabilities but no "
        f"classes_, and predicts the labels {predicted_labels[:_MAX_LABELS_IN_MESSAGE].tolist()}. "
        "Pass y to fit, with every class in it, or pass the method to explain as a function."
    )

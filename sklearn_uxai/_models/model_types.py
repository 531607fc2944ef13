"""Identifies the type of a user's model, and gives any model scikit-learn's interface."""

from typing import Any

from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from sklearn_uxai._models.adapter import get_output_method
from sklearn_uxai._models.fixed import Function
from sklearn_uxai._models.introspection import is_estimator
from sklearn_uxai._models.registry import get_adapter
from sklearn_uxai._models.tagged_classifier import add_classifier_tag


def get_final_step(model: Any) -> Any:
    """Return the final step of a Pipeline, frozen or not. Return any other model unchanged."""
    return get_final_step(model.steps[-1][1]) if isinstance(model, Pipeline) else model


def as_estimator(model: Any) -> Any:
    """Return a function, a booster or a module as a frozen estimator, and tag a classifier."""
    unfrozen_model = model.estimator if isinstance(model, FrozenEstimator) else model
    if is_estimator(unfrozen_model):
        return add_classifier_tag(model)
    wrapped_model = get_adapter(unfrozen_model).wrap_model(unfrozen_model)
    if wrapped_model is None or isinstance(wrapped_model, Function):
        tagged_model = add_classifier_tag(unfrozen_model)
        if tagged_model is not unfrozen_model:
            return FrozenEstimator(tagged_model)
    return model if wrapped_model is None else FrozenEstimator(wrapped_model)


def has_numeric_output(model: Any) -> bool:
    """Return whether a model is a regressor or a scoring model."""
    return is_estimator(model) and not is_classifier(model) and bool(get_output_method(model))


def is_unsupervised(model: Any) -> bool:
    """Return whether a model scores rows and needs no targets, like an outlier detector."""
    return has_numeric_output(model) and get_output_method(model) != "predict"

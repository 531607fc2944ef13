"""The type and the class order of a model's output, through any Pipeline or wrapper."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import is_classifier

from sklearn_uxai._models.adapter import apply_steps, get_model_name
from sklearn_uxai._models.introspection import is_estimator
from sklearn_uxai._models.output_type import OutputType
from sklearn_uxai._models.pipelines import split_pipeline
from sklearn_uxai._models.registry import get_adapter
from sklearn_uxai._models.scikit_learn.wrappers import get_wrapped_models
from sklearn_uxai._typing import Indices, Mask


def find_output_type(model: Any) -> OutputType:
    """Return a model's output type. A regressor that wraps others has their type."""
    final_model = split_pipeline(model)[1]
    output_type = get_adapter(final_model).get_output_type(final_model)
    if output_type is not OutputType.MEAN:
        return output_type
    inner_types = map(find_output_type, _get_inner_regressors(final_model))
    return next((x for x in inner_types if x is not OutputType.MEAN), OutputType.MEAN)


def _get_inner_regressors(model: Any) -> list[Any]:
    attributes = vars(model)
    if "final_estimator_" in attributes:
        candidates = [model.final_estimator_]
    elif "estimators_" in attributes:  # except in a voting ensemble, all are clones of one model
        candidates = get_wrapped_models(model) or list(model.estimators_)[:1]
    else:
        candidates = get_wrapped_models(model) or [attributes.get("estimator_")]
    return [x for x in candidates if is_estimator(x) and not is_classifier(x)]


def has_probabilities(model: Any) -> bool:
    """Return whether a model, fitted or not, has a `predict_proba` that returns probabilities."""
    if not hasattr(model, "predict_proba"):
        return False
    return not is_classifier(model) or find_output_type(model) is OutputType.PROBABILITY


def check_predicts_mean(model: Any, computation: str, remedy: str) -> None:
    """Raise unless a fitted regressor's output can be compared with y."""
    output_type = find_output_type(model)
    if output_type is not OutputType.MEAN:
        model_name = get_model_name(split_pipeline(model)[1])
        raise ValueError(
            f"{computation} needs a model that predicts targets, as probabilities or as "
            f"{OutputType.MEAN}, but {model_name} predicts {output_type}. {remedy}"
        )


def get_sorted_class_columns(model: Any) -> Indices:
    """Return the output column of each class of a final model, in sorted label order."""
    if get_adapter(model).is_network:  # it was trained on the sorted labels' codes
        return np.arange(len(model.classes_))
    return np.argsort(model.classes_)


def predict_sorted_outputs(model: Any, X: Any) -> NDArray[Any]:
    """Return a regressor's predictions, or probabilities or votes in sorted label order."""
    steps, final_model = split_pipeline(model)
    outputs = get_adapter(final_model).predict_outputs(final_model, apply_steps(steps, X))
    if not is_classifier(final_model):
        return outputs
    return outputs.take(get_sorted_class_columns(final_model), axis=1)


def predict_sorted_votes(model: Any, X: Any) -> Mask:
    """Return the predicted classes as a one-hot (row, class) mask, in sorted label order."""
    steps, final_model = split_pipeline(model)
    adapter = get_adapter(final_model)
    columns = get_sorted_class_columns(final_model)
    labels = columns if adapter.is_network else np.asarray(final_model.classes_)[columns]
    return adapter.predict_labels(final_model, apply_steps(steps, X))[:, None] == labels

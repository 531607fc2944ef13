"""Checks a classifier's declared output type and class order against what it returns."""

import numpy as np
from numpy.typing import NDArray
from sklearn.base import is_classifier

from sklearn_uxai._game.member import Member
from sklearn_uxai._models.adapter import apply_steps, get_model_name
from sklearn_uxai._models.introspection import get_library_name, is_estimator, iter_nested_params
from sklearn_uxai._models.outputs import has_probabilities
from sklearn_uxai._tables import Table

# Probabilities that were summed in float32 can leave [0, 1] by this much.
_PROBABILITY_TOLERANCE = 1e-5


def check_classifier_outputs(member: Member, rows: Table) -> None:
    """Raise unless a classifier returns one label per row, and probabilities in class order."""
    model = member.model
    if not is_classifier(model) or member.adapter.is_network or not hasattr(model, "predict"):
        return
    estimators = list(filter(is_estimator, iter_nested_params(model)))
    is_scikit_learn = all(get_library_name(type(x)) == "sklearn" for x in estimators)
    if is_scikit_learn and has_probabilities(model):  # scikit-learn's own tests cover these checks
        return
    model_name = get_model_name(model)
    encoded = apply_steps(member.steps, rows.native)
    labels = member.adapter.predict_labels(model, encoded)
    if len(labels) != len(rows):
        raise ValueError(
            f"{model_name} predicts {len(labels) // len(rows)} labels for each row, but its "
            f"classes_={list(model.classes_)} are not those of a multi-label classifier. Pass "
            "model.predict_proba as a function, and select a column with target."
        )
    if not has_probabilities(model) and not set(labels.tolist()) <= set(model.classes_):
        raise ValueError(
            f"{model_name}.predict must return labels from classes_={list(model.classes_)}, "
            f"but returned {labels[:3].tolist()}. To explain those numbers, pass model.predict as "
            "a function."
        )
    if not has_probabilities(model):
        return
    probabilities = member.adapter.predict_outputs(model, encoded)
    _check_probability_range(probabilities, model_name)
    # libsvm fits probabilities separately from labels, and can reverse them on few rows.
    if not any(getattr(estimator, "probability", None) is True for estimator in estimators):
        _check_class_order(probabilities, labels, np.asarray(model.classes_), model_name)


def _check_probability_range(probabilities: NDArray, model_name: str) -> None:
    low = probabilities.min()
    high = probabilities.max()
    if low < -_PROBABILITY_TOLERANCE or high > 1 + _PROBABILITY_TOLERANCE:
        raise ValueError(
            f"{model_name}.predict_proba must return probabilities, but returned values from "
            f"{low:.3g} to {high:.3g}. To explain those scores, pass model.predict_proba as a "
            "function, and select a column with target."
        )


def _check_class_order(
    probabilities: NDArray, labels: NDArray, classes: NDArray, model_name: str
) -> None:
    """Raise if the argmax columns give the predicted labels under another class order.

    A decision threshold also moves labels away from the argmax column, but never permutes them.
    """
    is_maximum = probabilities == probabilities.max(axis=1, keepdims=True)
    is_untied = is_maximum.sum(axis=1) == 1
    columns = probabilities[is_untied].argmax(axis=1).tolist()
    pairs = set(zip(columns, labels[is_untied].tolist(), strict=True))
    label_by_column = dict(sorted(pairs))
    predicted_labels = set(label_by_column.values())
    is_permutation = 1 < len(pairs) == len(predicted_labels) == len(label_by_column)
    if not (is_permutation and predicted_labels <= set(classes.tolist())):
        return
    if any(classes[column] != label for column, label in pairs):
        raise ValueError(
            f"The columns of {model_name}.predict_proba are not in the order of classes_="
            f"{classes.tolist()}: predict maps the argmax columns to labels as "
            f"{label_by_column}. Set classes_ to the order of the columns."
        )

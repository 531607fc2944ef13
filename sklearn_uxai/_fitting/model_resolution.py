"""Resolves the `estimator` parameter into the models to fit."""

import warnings
from typing import Any

from sklearn.base import is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from sklearn_uxai._engine.state import FittedModels
from sklearn_uxai._ensemble.base import BaseUncertainEnsemble
from sklearn_uxai._ensemble.estimators import (
    UncertainEnsembleClassifier,
    UncertainEnsembleRegressor,
)
from sklearn_uxai._models.introspection import is_estimator
from sklearn_uxai._models.model_types import (
    as_estimator,
    get_final_step,
    has_numeric_output,
    is_unsupervised,
)
from sklearn_uxai._models.tagged_classifier import TaggedClassifier, add_classifier_tag


def create_ensemble(model: Any, **options: Any) -> BaseUncertainEnsemble:
    """Return the unfitted ensemble of a classifier or a regressor."""
    if is_classifier(add_classifier_tag(model)):
        return UncertainEnsembleClassifier(model, **options)
    return UncertainEnsembleRegressor(model, **options)


def resolve_models(estimator: Any, n_jobs: int | None) -> list[Any]:
    """Return the models in `estimator`. A single one is put in a default ensemble if needed."""
    if estimator is None:
        return [UncertainEnsembleClassifier(n_jobs=n_jobs)]
    is_list = isinstance(estimator, list | tuple)
    models = list(map(as_estimator, estimator if is_list else [estimator]))
    are_classifiers = all(is_estimator(model) and is_classifier(model) for model in models)
    if not models or not (are_classifiers or all(map(has_numeric_output, models))):
        raise TypeError(
            "estimator must be a scikit-learn classifier or regressor, a model that scores rows, "
            f"a function of rows, or a list of models of one kind, but is {estimator!r}."
        )
    if is_list or isinstance(get_final_step(models[0]), FrozenEstimator | BaseUncertainEnsemble):
        return models
    return [create_ensemble(estimator, n_jobs=n_jobs)]


def is_frozen(model: Any) -> bool:
    """Return whether the final step of `model` is a `FrozenEstimator`, which `fit` skips."""
    return isinstance(get_final_step(model), FrozenEstimator)


def has_frozen_members(models: FittedModels) -> bool:
    """Return whether the members were trained elsewhere, and so perhaps on other rows."""
    return models.retrained is None and is_frozen(models.estimator)


def needs_targets(models: list[Any], n_retrains: int) -> bool:
    """Return whether any of `models` will be fitted or retrained on `y`."""
    final_steps = [get_final_step(model) for model in models if n_retrains or not is_frozen(model)]
    base_models = (x.estimator if isinstance(x, BaseUncertainEnsemble) else x for x in final_steps)
    return not all(map(is_unsupervised, base_models))


def _is_fitted(model: Any) -> bool:
    final_model = get_final_step(model)
    if isinstance(final_model, TaggedClassifier):  # it always claims to be fitted
        model = final_model.estimator
    try:
        check_is_fitted(model)
    except (NotFittedError, TypeError):  # TypeError is for a non-estimator, such as None
        return False
    return True


def warn_if_fitted(estimator: Any) -> None:
    """Warn about a fitted model that is about to be cloned and fitted again."""
    models = estimator if isinstance(estimator, list | tuple) else [estimator]
    for model in models:
        if not is_estimator(model.estimator if isinstance(model, FrozenEstimator) else model):
            continue
        steps_to_refit = [model]
        if is_frozen(model):  # a Pipeline's other steps are still refitted
            steps = [step for _, step in model.steps] if isinstance(model, Pipeline) else []
            steps_to_refit = [
                step for step in steps if not is_frozen(step) and hasattr(step, "n_features_in_")
            ]
        if not any(map(_is_fitted, steps_to_refit)):
            continue
        warnings.warn(
            f"The {type(model).__name__} in estimator is already fitted, but a refitted clone will "
            "be explained instead. To explain the fitted model, wrap all of it in "
            "sklearn.frozen.FrozenEstimator.",
            stacklevel=4,
        )

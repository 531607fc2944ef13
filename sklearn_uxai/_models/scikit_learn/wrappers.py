"""Decomposes meta-estimators: into a link around one model, a weighted sum, or a blend."""

from collections.abc import Iterable
from copy import copy
from functools import wraps
from typing import Any

import numpy as np
import sklearn
from sklearn import ensemble, linear_model, multiclass, preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.tree import DecisionTreeClassifier

from sklearn_uxai._compiled.links import (
    EXPONENTIAL,
    IDENTITY,
    LOGISTIC,
    LOGISTIC_OF_LOGIT,
    SQUARE,
    TABLE,
    create_table_curve,
)
from sklearn_uxai._models.adapter import Decomposition, Submodel, Wrapper
from sklearn_uxai._models.pipelines import TakeColumns, split_pipeline

# The transformers, the final model and the weight of one term of a sum.
Summand = tuple[tuple[Any, ...], Any, float]

# Meta-estimators that pass all of their columns, unchanged, to each model in `estimators_`.
_COMBINER_TYPES = (
    ensemble.VotingClassifier,
    ensemble.VotingRegressor,
    ensemble.StackingClassifier,
    ensemble.StackingRegressor,
    multiclass.OneVsRestClassifier,
)
# From 1.10, calibration prefers probabilities to margins, and a sigmoid takes their log-odds.
_CALIBRATES_LOG_ODDS = tuple(map(int, sklearn.__version__.split(".")[:2])) >= (1, 10)
# Classifiers whose trees sum to probabilities, so that their log-odds must be part of the link.
_PROBABILITY_TREE_TYPES = (
    ensemble.ExtraTreesClassifier,
    ensemble.RandomForestClassifier,
    DecisionTreeClassifier,
)
# Final estimators that make a `StackingRegressor` a weighted sum.
_LINEAR_BLENDER_TYPES = (linear_model.LinearRegression, linear_model.Ridge, linear_model.RidgeCV)
# Target transformers whose inverse is affine, and so is determined by its values at 0 and 1.
_AFFINE_TRANSFORMER_TYPES = (
    preprocessing.MaxAbsScaler,
    preprocessing.MinMaxScaler,
    preprocessing.RobustScaler,
    preprocessing.StandardScaler,
)
# Each supported `inverse_func`, as the (link, scale, shift, offset) of a `Wrapper`.
_INVERSE_FUNCTION_LINKS: dict[np.ufunc | None, tuple[int, float, float, float]] = {
    None: (IDENTITY, 1, 0, 0),
    np.exp: (EXPONENTIAL, 1, 0, 0),
    np.expm1: (EXPONENTIAL, 1, 0, -1),
    np.exp2: (EXPONENTIAL, np.log(2), 0, 0),
    np.square: (SQUARE, 1, 0, 0),
}


def get_wrapped_models(model: Any) -> list[Any]:
    """Return the fitted models to which a wrapper passes its columns unchanged."""
    if isinstance(model, CalibratedClassifierCV):
        return [classifier.estimator for classifier in model.calibrated_classifiers_]
    if isinstance(model, TransformedTargetRegressor):
        return [model.regressor_]
    if isinstance(model, FixedThresholdClassifier | TunedThresholdClassifierCV):
        return [getattr(model, "estimator_", model.estimator)]
    return list(model.estimators_) if isinstance(model, _COMBINER_TYPES) else []


def replace_wrapped_models(model: Any, inner_models: list[Any]) -> Any:
    """Return a shallow copy of a fitted wrapper, with other models as its `get_wrapped_models`."""
    wrapper = copy(model)
    if isinstance(model, CalibratedClassifierCV):
        classifiers = list(map(copy, model.calibrated_classifiers_))
        for classifier, inner_model in zip(classifiers, inner_models, strict=True):
            classifier.estimator = inner_model
        wrapper.calibrated_classifiers_ = classifiers
    elif isinstance(model, TransformedTargetRegressor):
        (wrapper.regressor_,) = inner_models
    elif isinstance(model, _COMBINER_TYPES):
        wrapper.estimators_ = inner_models
    else:
        (wrapper.estimator_,) = inner_models
    return wrapper


def unwrap_model(model: Any, raw: bool) -> Wrapper | None:
    """Unwrap a target transform or a binary calibration around one model that has no steps."""
    if not isinstance(model, TransformedTargetRegressor | CalibratedClassifierCV):
        return None
    (steps, inner_model), *other_models = map(split_pipeline, get_wrapped_models(model))
    if steps or other_models:
        return None
    if isinstance(model, CalibratedClassifierCV):
        return _unwrap_calibration(model, inner_model, raw) if len(model.classes_) == 2 else None
    if raw:
        return Wrapper(inner_model, is_inner_raw=True, link=IDENTITY)
    transformer = model.transformer_
    if type(transformer) in _AFFINE_TRANSFORMER_TYPES and transformer.n_features_in_ == 1:
        shift, value_at_one = np.ravel(transformer.inverse_transform(np.array([[0.0], [1.0]])))
        scale = value_at_one - shift
        return Wrapper(inner_model, is_inner_raw=False, link=IDENTITY, scale=scale, shift=shift)
    if not hasattr(transformer, "inverse_func"):
        return None
    inverse_func = transformer.inverse_func
    if not isinstance(inverse_func, np.ufunc | None) or inverse_func not in _INVERSE_FUNCTION_LINKS:
        return None
    link, scale, shift, offset = _INVERSE_FUNCTION_LINKS[inverse_func]
    return Wrapper(
        inner_model, is_inner_raw=False, link=link, scale=scale, shift=shift, offset=offset
    )


def _is_calibrated_on_margins(inner_model: Any) -> bool:
    """Return whether calibration calls the model's `decision_function`, and not `predict_proba`."""
    if _CALIBRATES_LOG_ODDS:
        return not hasattr(inner_model, "predict_proba")
    return hasattr(inner_model, "decision_function")


def _unwrap_calibration(model: Any, inner_model: Any, raw: bool) -> Wrapper | None:
    (calibrator,) = model.calibrated_classifiers_[0].calibrators
    is_inner_raw = _is_calibrated_on_margins(inner_model)
    if model.method == "sigmoid":
        scale = -float(calibrator.a_)
        shift = -float(calibrator.b_)
        link = IDENTITY if raw else LOGISTIC
        if not _CALIBRATES_LOG_ODDS or is_inner_raw:
            return Wrapper(inner_model, is_inner_raw, link, scale, shift)
        if isinstance(inner_model, _PROBABILITY_TREE_TYPES) and not raw:
            curve = np.array([scale, shift])
            return Wrapper(inner_model, is_inner_raw=False, link=LOGISTIC_OF_LOGIT, curve=curve)
        return Wrapper(inner_model, is_inner_raw=True, link=link, scale=scale, shift=shift)
    if model.method == "isotonic" and not raw and len(calibrator.X_thresholds_) > 1:
        curve = create_table_curve(
            np.array(calibrator.X_thresholds_, np.float64),
            np.array(calibrator.y_thresholds_, np.float64),
        )
        return Wrapper(inner_model, is_inner_raw, TABLE, curve=curve)
    if model.method == "temperature" and not raw:
        # The softmax is of the logits (-margin, margin), which differ by twice the margin, or else
        # of the log-probabilities, which differ by the log-odds.
        scale = (2 if is_inner_raw else 1) * float(calibrator.beta_)
        return Wrapper(inner_model, is_inner_raw=True, link=LOGISTIC, scale=scale)
    return None


def get_summands(model: Any) -> list[Summand]:
    """Return the terms of a model that is a weighted sum, or else an empty list.

    A wrapper around one Pipeline is a sum of one term, whose steps are moved outside the wrapper.
    """
    if isinstance(model, CalibratedClassifierCV | TransformedTargetRegressor):
        pipelines = list(map(split_pipeline, get_wrapped_models(model)))
        has_steps = any(steps for steps, _ in pipelines)
        if len(pipelines) == 1 and not has_steps:
            return []
        return [
            (steps, _wrap_single_model(model, i, final_model), 1 / len(pipelines))
            for i, (steps, final_model) in enumerate(pipelines)
        ]
    if isinstance(model, FixedThresholdClassifier | TunedThresholdClassifierCV):
        return _create_summands(get_wrapped_models(model), [1.0])
    if isinstance(model, ensemble.BaggingClassifier | ensemble.BaggingRegressor):
        weight = 1 / len(model.estimators_)
        summands: list[Summand] = []
        for columns, estimator in zip(model.estimators_features_, model.estimators_, strict=True):
            steps, final_model = split_pipeline(estimator)
            summands.append(((TakeColumns(columns), *steps), final_model, weight))
        return summands
    if isinstance(model, ensemble.StackingRegressor) and not model.passthrough:
        if type(model.final_estimator_) not in _LINEAR_BLENDER_TYPES:
            return []
        return _create_summands(model.estimators_, model.final_estimator_.coef_)
    if getattr(model, "voting", None) == "hard":  # a majority vote is not a sum
        return []
    if isinstance(model, ensemble.VotingClassifier | ensemble.VotingRegressor):
        all_weights = np.ones(len(model.estimators)) if model.weights is None else model.weights
        weights = np.array(
            [
                weight
                for weight, (_, estimator) in zip(all_weights, model.estimators, strict=True)
                if estimator != "drop"
            ]
        )
    elif hasattr(model, "predict_members"):  # one of this package's ensembles
        weights = model.weights_
    else:
        return []
    return _create_summands(model.estimators_, weights / weights.sum())


def _create_summands(models: list[Any], weights: Iterable[float]) -> list[Summand]:
    return [(*split_pipeline(model), weight) for model, weight in zip(models, weights, strict=True)]


def decompose_blend(model: Any, raw: bool) -> Decomposition | None:
    """Return a meta-estimator's submodels, and a copy of it whose input is their outputs."""
    method_names = _get_blended_methods(model, raw)
    if not method_names:
        return None
    inner_models = get_wrapped_models(model)
    if len(method_names) != len(inner_models):
        return None
    submodels = []
    stubs = []
    start = 0
    for inner_model, method_name in zip(inner_models, method_names, strict=True):
        steps, final_model = split_pipeline(inner_model)
        if not hasattr(final_model, method_name):
            return None
        is_raw = method_name == "decision_function"
        submodels.append(Submodel(steps, final_model, is_raw=is_raw))
        n_outputs = len(final_model.classes_) if hasattr(final_model, "classes_") else 1
        end = start + n_outputs
        # A regressor's prediction and a binary classifier's margin are 1d arrays.
        is_1d = n_outputs == 1 or (n_outputs == 2 and is_raw)
        columns = end - 1 if is_1d else slice(start, end)
        stubs.append(_create_stub(final_model, method_name, columns))
        start = end
    return Decomposition(submodels, replace_wrapped_models(model, stubs))


def _get_blended_methods(model: Any, raw: bool) -> list[str]:
    """Return the method that a meta-estimator calls on each inner model, or an empty list."""
    if isinstance(model, ensemble.StackingClassifier | ensemble.StackingRegressor):
        return [] if model.passthrough else [x for x in model.stack_method_ if x != "drop"]
    if isinstance(model, multiclass.OneVsRestClassifier):
        return ["decision_function" if raw else "predict_proba"] * len(model.estimators_)
    if isinstance(model, CalibratedClassifierCV):
        is_inner_raw = _is_calibrated_on_margins(get_wrapped_models(model)[0])
        return ["decision_function" if is_inner_raw else "predict_proba"]
    return ["predict"] if isinstance(model, TransformedTargetRegressor) and not raw else []


def _create_stub(model: Any, method_name: str, columns: int | slice) -> Any:
    """Return a copy of a model whose method `method_name` returns `columns` of its input."""
    stub = copy(model)
    select_columns = wraps(getattr(model, method_name))(lambda outputs: outputs[:, columns])
    setattr(stub, method_name, select_columns)
    return stub


def _wrap_single_model(model: Any, fold_index: int, inner_model: Any) -> Any:
    """Return a copy of a wrapper that holds only `inner_model`, with one fold's calibration."""
    wrapper = copy(model)
    if isinstance(model, CalibratedClassifierCV):
        wrapper.calibrated_classifiers_ = [model.calibrated_classifiers_[fold_index]]
    return replace_wrapped_models(wrapper, [inner_model])

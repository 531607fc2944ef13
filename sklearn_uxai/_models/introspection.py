"""Inspects a model's nested parameters, and the libraries that define them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.frozen import FrozenEstimator

# The tree libraries, other than scikit-learn, that have an adapter in `registry.py`.
TREE_LIBRARIES = {"catboost", "lightgbm", "xgboost"}
# These libraries' models predict each row independently of the others, as their tests require.
_KNOWN_LIBRARIES = {
    *TREE_LIBRARIES,
    "imblearn",
    "interpret",
    "optbinning",
    "optuna_integration",
    "sklearn",
    "sklearn_uxai",
    "skrub",
    "sksurv",
}


def get_library_name(cls: type) -> str:
    """Return the top-level package that defines a class."""
    return cls.__module__.partition(".")[0]


def is_known_library(cls: type) -> bool:
    """Return whether a class belongs to a library whose behavior this package relies on."""
    return get_library_name(cls) in _KNOWN_LIBRARIES


def is_estimator(value: Any) -> bool:
    """Return whether a value is an instance that has `get_params`."""
    return hasattr(value, "get_params") and not isinstance(value, type)


def iter_nested_params(value: Any, *, enter_frozen: bool = True) -> Iterator[Any]:
    """Yield a model, and every value among its parameters at any depth.

    With `enter_frozen=False`, a `FrozenEstimator` is yielded without the model inside it.
    """
    yield value
    if isinstance(value, FrozenEstimator) and not enter_frozen:
        return
    container = value.get_params(deep=False) if is_estimator(value) else value
    if isinstance(container, dict | list | tuple):
        nested_params = container.values() if isinstance(container, dict) else container
        for nested_param in nested_params:
            yield from iter_nested_params(nested_param, enter_frozen=enter_frozen)


def has_custom_code(model: Any) -> bool:
    """Return whether a model, or a list of steps, holds a function or class of no known library."""
    return any(
        not is_known_library(type(param))
        for param in iter_nested_params(model)
        if callable(param) or hasattr(param, "fit") or hasattr(param, "predict_proba")
        if not isinstance(param, type | np.ufunc)
    )


def is_regression_scorecard(model: Any) -> bool:
    """Return whether a model is optbinning's `Scorecard` of a regressor.

    Every scorecard has `predict_proba` and `decision_function`, which raise in such a one.
    """
    is_optbinning = "optbinning" in map(get_library_name, type(model).__mro__)
    return is_optbinning and isinstance(getattr(model, "estimator", None), RegressorMixin)


def has_custom_outputs(model: Any) -> bool:
    """Return whether an output method is defined outside the known libraries, as by a subclass.

    No check can establish how such a method treats rows that differ from the validation rows.
    """
    has_class_outputs = hasattr(model, "predict_proba") or hasattr(model, "decision_function")
    if has_class_outputs and not is_regression_scorecard(model):
        method_names = {"predict_proba", "decision_function"}
    else:
        method_names = {"predict", "transform"}
    libraries = {
        get_library_name(cls) for cls in type(model).__mro__ if vars(cls).keys() & method_names
    }
    has_instance_override = bool(vars(model).keys() & method_names)
    return has_instance_override or not libraries <= _KNOWN_LIBRARIES


def has_frozen_model(model: Any) -> bool:
    """Return whether a model holds a frozen one, which the user shares and so may modify."""
    nested_params = iter_nested_params(model, enter_frozen=False)
    return any(isinstance(param, FrozenEstimator) for param in nested_params)

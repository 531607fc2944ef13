"""Converts texts, dicts of inputs, and arrays of over two dimensions, to tables of features."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from sklearn_uxai._engine.schema import InputLayout
from sklearn_uxai._fitting.texts import split_text_models
from sklearn_uxai._models.model_types import as_estimator
from sklearn_uxai._tables.named_inputs import describe_inputs


class Unflatten(TransformerMixin, BaseEstimator):
    """Reshapes flat rows to `shape`, the shape of one row of a model's input."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    def fit(self, X: Any, y: Any = None) -> "Unflatten":
        return self

    def transform(self, X: Any) -> Any:
        return np.reshape(X, (-1, *self.shape))

    def __sklearn_is_fitted__(self) -> bool:
        return True


def split_layout(
    estimator: Any, X: Any, y: Any, fit_params: dict[str, Any]
) -> tuple[InputLayout, Any]:
    """Return the layout of `X`, with any vectorizer fitted, and an estimator of its flat table."""
    # `flatten_modules` adapts the estimator to named inputs. SciPy's DOK format is a Mapping too.
    if isinstance(X, Mapping) and not sparse.issparse(X):
        return InputLayout(inputs=describe_inputs(X)), estimator
    is_list = isinstance(estimator, list | tuple)
    models = list(map(as_estimator, estimator if is_list else [estimator]))
    shape = getattr(X, "shape", ())
    if len(shape) > 2:
        layout = InputLayout(tuple(shape[1:]))
        models = [_prepend_step(Unflatten(layout.shape), model) for model in models]
        return layout, models if is_list else models[0]
    vectorizer, term_models = split_text_models(models, X, y, fit_params)
    if vectorizer is None:
        return InputLayout(), estimator
    return InputLayout(vectorizer=vectorizer), term_models if is_list else term_models[0]


def _prepend_step(step: Unflatten, model: Any) -> Any:
    if model is None:
        return None
    if isinstance(model, FrozenEstimator):
        return FrozenEstimator(_prepend_step(step, model.estimator))
    steps = model.steps if type(model) is Pipeline else [("model", model)]
    return Pipeline([("unflatten", step), *steps])

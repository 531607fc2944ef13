"""Separates a text model into its vectorizer and a model of terms, through any wrapper."""

import inspect
from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from sklearn_uxai._ensemble.base import BaseUncertainEnsemble
from sklearn_uxai._models.file_output import GRID_PARAMS
from sklearn_uxai._models.introspection import is_estimator
from sklearn_uxai._models.scikit_learn.wrappers import get_wrapped_models, replace_wrapped_models
from sklearn_uxai._models.training import clone_model, fit_model, seed_model
from sklearn_uxai._typing import Indices

# The terms are the features, so all members must agree on them.
_VOCABULARY_ERROR = (
    "For texts, estimator must have one vocabulary with named terms, but {reason}. Use one "
    "CountVectorizer or TfidfVectorizer, as the first step of a Pipeline that ends in the model or "
    "ensemble."
)
# These define the terms of a text, so vectorizers that differ in one cannot be merged.
_ANALYZER_PARAMS = (
    "analyzer",
    "lowercase",
    "ngram_range",
    "preprocessor",
    "stop_words",
    "strip_accents",
    "token_pattern",
    "tokenizer",
)
# These only weight the counts, so a `TfidfTransformer` can apply them after a merged vectorizer.
_WEIGHTING_PARAMS = ("norm", "use_idf", "smooth_idf", "sublinear_tf")


class TextModel(NamedTuple):
    """A fitted vectorizer, or None for a model that takes no texts, and the rest of the model."""

    vectorizer: Any
    term_model: Any


class TermSelector(TransformerMixin, BaseEstimator):
    """Selects one vectorizer's counts from those of a larger vocabulary."""

    def __init__(self, term_indices: Indices, binary: bool) -> None:
        self.term_indices = term_indices
        self.binary = binary

    def fit(self, X: Any, y: Any = None) -> Self:
        return self

    def transform(self, X: Any) -> Any:
        counts = sparse.csr_matrix(X)[:, self.term_indices]
        counts.eliminate_zeros()
        return counts.sign() if self.binary else counts

    def __sklearn_is_fitted__(self) -> bool:
        return True


def split_text_models(
    models: list[Any], texts: Any, y: Any, fit_params: dict[str, Any]
) -> tuple[Any, list[Any]]:
    """Return the fitted vectorizer that all models start with, or None, and the rest of each."""
    vectorizers = [_find_vectorizer(model) for model in models]
    if all(vectorizer is None for vectorizer in vectorizers):
        return None, models
    for i, vectorizer in enumerate(vectorizers):
        if vectorizer is not vectorizers[0]:
            reason = f"estimator[{i}] and estimator[0] do not share one vectorizer object"
            raise ValueError(_VOCABULARY_ERROR.format(reason=reason))
    if not hasattr(vectorizers[0], "get_feature_names_out"):
        reason = f"{type(vectorizers[0]).__name__} has no get_feature_names_out"
        raise ValueError(_VOCABULARY_ERROR.format(reason=reason))
    text_models = [_split_unfitted_model(model, texts, y, fit_params) for model in models]
    first_terms = text_models[0].vectorizer.get_feature_names_out()
    for i, text_model in enumerate(text_models):
        terms = text_model.vectorizer.get_feature_names_out()
        if not np.array_equal(terms, first_terms):
            reason = (
                f"the {len(terms)} terms of estimator[{i}] differ from the {len(first_terms)} of "
                "estimator[0]"
            )
            raise ValueError(_VOCABULARY_ERROR.format(reason=reason))
    return text_models[0].vectorizer, [term_model for _, term_model in text_models]


def _get_inner_param(model: Any) -> str | None:
    """Return the name of the parameter that holds the one model inside a wrapper."""
    attributes = getattr(model, "__dict__", {})
    return next((x for x in ("estimator", "regressor") if is_estimator(attributes.get(x))), None)


def _find_vectorizer(model: Any) -> Any:
    if isinstance(model, FrozenEstimator):
        return _find_vectorizer(getattr(model, "best_estimator_", model.estimator))
    if isinstance(model, Pipeline):
        first_step = model.steps[0][1]
        return first_step if hasattr(first_step, "build_analyzer") else _find_vectorizer(first_step)
    if name := _get_inner_param(model):
        return _find_vectorizer(getattr(model, name))
    inner_models = getattr(model, "__dict__", {}).get("estimators") or []
    if any(_find_vectorizer(inner) is not None for _, inner in inner_models):
        reason = f"each model in {type(model).__name__} has its own"
        raise ValueError(_VOCABULARY_ERROR.format(reason=reason))
    return None


def _split_unfitted_model(model: Any, texts: Any, y: Any, fit_params: dict[str, Any]) -> TextModel:
    if isinstance(model, FrozenEstimator):
        vectorizer, term_model = _split_fitted_model(model.estimator)
        return TextModel(vectorizer, FrozenEstimator(term_model))
    if isinstance(model, Pipeline):
        return _split_pipeline(
            model, lambda step: _split_unfitted_model(step, texts, y, fit_params), texts
        )
    model = _fix_searched_vectorizer(model, texts, y, fit_params)
    name = str(_get_inner_param(model))
    vectorizer, term_model = _split_unfitted_model(getattr(model, name), texts, y, fit_params)
    return TextModel(vectorizer, copy(model).set_params(**{name: term_model}))


def _split_pipeline(
    pipeline: Pipeline, split_step: Callable[[Any], TextModel], texts: Any = None
) -> TextModel:
    """Split a Pipeline. Given `texts`, a clone of its vectorizer is fitted on them."""
    name, first_step = pipeline.steps[0]
    if hasattr(first_step, "build_analyzer"):
        vectorizer = first_step if texts is None else clone_model(first_step).fit(texts, None)
        return TextModel(vectorizer, pipeline[1:])
    vectorizer, remainder = split_step(first_step)
    term_model = copy(pipeline)
    is_empty = isinstance(remainder, Pipeline) and not remainder.steps
    leading_steps = [] if is_empty else [(name, remainder)]
    term_model.steps = [*leading_steps, *pipeline.steps[1:]]
    return TextModel(vectorizer, term_model)


def _fix_searched_vectorizer(model: Any, texts: Any, y: Any, fit_params: dict[str, Any]) -> Any:
    """Return a search whose vectorizer has its best parameters, since all members share it."""
    grid_name = next((x for x in GRID_PARAMS if x in vars(model)), None)
    if grid_name is None:
        return model
    vectorizer = _find_vectorizer(model)
    path = next(name for name, x in model.estimator.get_params().items() if x is vectorizer)
    grids = getattr(model, grid_name)
    grids = [grids] if isinstance(grids, dict) else grids
    names = {name for grid in grids for name in grid if f"{name}__".startswith(f"{path}__")}
    if not names:
        return model
    search = clone_model(model)
    seed_model(search, np.random.default_rng(0), overwrite=False)
    fit_model(search, texts, y, fit_params, seed=0)
    best_params = {name: x for name, x in search.best_params_.items() if name in names}
    remaining_grids = [{name: x for name, x in grid.items() if name not in names} for grid in grids]
    estimator = clone_model(model.estimator).set_params(**clone_model(best_params))
    return copy(model).set_params(estimator=estimator, **{grid_name: remaining_grids})


def _split_fitted_model(model: Any) -> TextModel:
    if isinstance(model, FrozenEstimator):
        return _split_unfitted_model(model, texts=None, y=None, fit_params={})
    model = getattr(model, "best_estimator_", model)
    if isinstance(model, Pipeline):
        return _split_pipeline(model, _split_fitted_model)
    if isinstance(model, BaseUncertainEnsemble) or not get_wrapped_models(model):
        reason = f"each model in the frozen {type(model).__name__} learned its own"
        raise ValueError(_VOCABULARY_ERROR.format(reason=reason))
    vectorizer, term_models = _merge_vocabularies(
        list(map(_split_fitted_model, get_wrapped_models(model)))
    )
    wrapper = replace_wrapped_models(model, term_models)
    name = str(_get_inner_param(model))
    if isinstance(getattr(model, name), FrozenEstimator):
        return TextModel(vectorizer, wrapper.set_params(**{name: term_models[0]}))
    return TextModel(vectorizer, wrapper.set_params(**{name: clone_model(term_models[0])}))


def _merge_vocabularies(text_models: list[TextModel]) -> tuple[Any, list[Any]]:
    """Return one vectorizer for a wrapper's fitted models, and each model's steps after it.

    Where folds learned different vocabularies or weights, the features are the counts of all their
    terms, and each model selects and weights its own.
    """
    reference = text_models[0].vectorizer
    for name in _ANALYZER_PARAMS:
        if any(not _have_equal_param(reference, vectorizer, name) for vectorizer, _ in text_models):
            reason = f"the vectorizers in the frozen model differ in {name}"
            raise ValueError(_VOCABULARY_ERROR.format(reason=reason))
    if all(_are_equivalent(reference, vectorizer) for vectorizer, _ in text_models):
        return reference, [term_model for _, term_model in text_models]
    terms = sorted(set().union(*(vectorizer.vocabulary_ for vectorizer, _ in text_models)))
    counter = CountVectorizer(analyzer=reference.build_analyzer(), vocabulary=terms).fit([""])
    term_models = []
    for vectorizer, term_model in text_models:
        indices = [counter.vocabulary_[term] for term in vectorizer.get_feature_names_out()]
        steps = [("terms", TermSelector(np.array(indices), vectorizer.binary))]
        if hasattr(vectorizer, "use_idf"):
            steps.append(("term_weights", _copy_term_weights(vectorizer)))
        if isinstance(term_model, Pipeline):
            term_models.append(Pipeline([*steps, *term_model.steps]))
        else:
            term_models.append(Pipeline([*steps, ("model", term_model)]))
    return counter, term_models


def _have_equal_param(left: Any, right: Any, name: str) -> bool:
    left_value = getattr(left, name, None)
    right_value = getattr(right, name, None)
    # `clone` copies a callable object, which then equals its original in type alone.
    if callable(left_value) and not inspect.isroutine(left_value):
        return type(left_value) is type(right_value)
    return bool(left_value == right_value)


def _are_equivalent(left: Any, right: Any) -> bool:
    return left is right or (
        left.vocabulary_ == right.vocabulary_
        and all(_have_equal_param(left, right, name) for name in (*_WEIGHTING_PARAMS, "binary"))
        and np.array_equal(getattr(left, "idf_", []), getattr(right, "idf_", []))
    )


def _copy_term_weights(vectorizer: Any) -> TfidfTransformer:
    transformer = TfidfTransformer(**{x: getattr(vectorizer, x) for x in _WEIGHTING_PARAMS})
    transformer.fit(np.ones((1, len(vectorizer.vocabulary_))))
    if vectorizer.use_idf:
        transformer.idf_ = vectorizer.idf_
    return transformer

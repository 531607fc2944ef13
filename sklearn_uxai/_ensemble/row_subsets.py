"""Adapts a model that was configured for all training rows to a subsample of them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.impute import MissingIndicator
from sklearn.model_selection import PredefinedSplit
from sklearn.naive_bayes import CategoricalNB
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, SplineTransformer

from sklearn_uxai._models.introspection import has_custom_code
from sklearn_uxai._models.scikit_learn.wrappers import get_wrapped_models
from sklearn_uxai._models.training import list_estimators
from sklearn_uxai._typing import Indices

# The attributes in which scikit-learn's composite estimators map names to fitted submodels.
_SUBMODEL_ATTRIBUTES = (
    "named_steps",
    "named_transformers_",
    "named_transformers",
    "named_estimators_",
)


def rejects_new_categories(submodel: Any) -> bool:
    """Return whether `submodel` learns its categories in `fit`, and raises on any other."""
    if isinstance(submodel, OneHotEncoder | OrdinalEncoder):
        return submodel.handle_unknown == "error" and isinstance(submodel.categories, str)
    return isinstance(submodel, CategoricalNB) and submodel.min_categories is None


def may_reject_rows(model: Any) -> bool:
    """Return whether `model` might raise on a training row outside its subsample."""
    return has_custom_code(model) or any(
        rejects_new_categories(submodel)
        or isinstance(submodel, MissingIndicator)
        or (isinstance(submodel, SplineTransformer) and submodel.extrapolation == "error")
        for submodel in list_estimators(model)
    )


def iter_unfrozen_submodels(model: Any) -> Iterator[tuple[list[str], Any]]:
    """Yield `model` and each nested estimator that `fit` trains, with its parameter path."""
    unfrozen_ids = set(map(id, list_estimators(model)))
    yield [], model
    for name, value in model.get_params().items():
        if id(value) in unfrozen_ids:
            yield name.split("__"), value


def get_category_params(model: Any, fitted_model: Any) -> dict[str, Any]:
    """Return the parameters that give `model` the categories that `fitted_model` learned."""
    params = {}
    for path, submodel in iter_unfrozen_submodels(model):
        if rejects_new_categories(submodel):
            fitted_submodel = get_fitted_submodel(fitted_model, path)
            if hasattr(fitted_submodel, "categories_"):
                params["__".join([*path, "categories"])] = fitted_submodel.categories_
            elif hasattr(fitted_submodel, "n_categories_"):
                params["__".join([*path, "min_categories"])] = fitted_submodel.n_categories_
    return params


def get_fitted_submodel(model: Any, path: list[str]) -> Any:
    """Return the fitted counterpart of the nested parameter at `path`, or None.

    A deployed model may be frozen, or a search whose best estimator `path` refers to.
    """
    if isinstance(model, FrozenEstimator):
        return get_fitted_submodel(model.estimator, path)
    if hasattr(model, "best_estimator_"):
        inner_path = path[1:] if path[:1] == ["estimator"] else path
        return get_fitted_submodel(model.best_estimator_, inner_path)
    if not path:
        return model
    name = path[0]
    mappings = (getattr(model, attribute, {}) for attribute in _SUBMODEL_ATTRIBUTES)
    submodels = [mapping[name] for mapping in mappings if name in mapping]
    if name == "estimator" and not submodels:
        submodels = get_wrapped_models(model)
    fallback = getattr(model, f"{name}_", None)
    return get_fitted_submodel(next(iter(submodels), fallback), path[1:])


def restrict_splits(model: Any, rows: Indices, n_rows: int) -> None:
    """Reindex an unfitted model's fixed cross-validation splits for the subsample `rows`."""
    for submodel in list_estimators(model):
        splits = submodel.get_params(deep=False).get("cv")
        if isinstance(splits, PredefinedSplit) and len(splits.test_fold) == n_rows:
            submodel.set_params(cv=PredefinedSplit(splits.test_fold[rows]))
        elif isinstance(splits, list | tuple | np.ndarray):
            all_rows = np.arange(n_rows)
            member_splits = [
                tuple(np.flatnonzero(np.isin(rows, all_rows[subset])) for subset in split)
                for split in splits
            ]
            submodel.set_params(cv=[split for split in member_splits if all(map(len, split))])

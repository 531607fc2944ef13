"""Routes the arguments of `fit`, selects a member's rows from them, and rewrites their labels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, get_routing_for_object

from sklearn_uxai._models.pipelines import get_unprefixed_name
from sklearn_uxai._models.registry import get_adapter
from sklearn_uxai._models.training import clone_model, list_estimators
from sklearn_uxai._tables.base import factorize_labels
from sklearn_uxai._typing import Floats, Indices

# Arguments with these suffixes are a validation set's labels, and must be encoded as y is.
_VALIDATION_LABEL_SUFFIXES = ("y_val", "eval_y")
# Arguments whose names contain these are never per row, even if their length equals the row count.
_NON_ROW_NAME_FRAGMENTS = ("eval", "_val", "feature", "callbacks")
# Weights that were computed for each class can differ by rounding.
_WEIGHT_TOLERANCE = 1e-6


def create_fit_router(owner: Any, **models: Any) -> MetadataRouter:
    """Return the routing of an estimator whose `fit` takes metadata, and passes it to models."""
    mapping = MethodMapping().add(caller="fit", callee="fit")
    return MetadataRouter(owner=owner).add_self_request(owner).add(**models, method_mapping=mapping)


def prefix_final_step_params(estimator: Any, fit_params: dict[str, Any]) -> dict[str, Any]:
    """Without metadata routing, prefix unprefixed parameters with a Pipeline's last step."""
    prefix = ""
    while isinstance(estimator, Pipeline) and not get_config()["enable_metadata_routing"]:
        name, estimator = estimator.steps[-1]
        prefix += f"{name}__"
    return {key if "__" in key else prefix + key: value for key, value in fit_params.items()}


def resolve_weight_aliases(estimator: Any, fit_params: dict[str, Any]) -> dict[str, Any]:
    """Add the weights as `sample_weight`, if a submodel requests them under an alias."""
    if not get_config()["enable_metadata_routing"]:
        return fit_params
    for submodel in list_estimators(estimator):
        requests = getattr(getattr(get_routing_for_object(submodel), "fit", None), "requests", {})
        if requests.get("sample_weight") in fit_params:
            return fit_params | {"sample_weight": fit_params[requests["sample_weight"]]}
    return fit_params


def get_sample_weights(fit_params: dict[str, Any], n_rows: int) -> Floats | None:
    """Check and return the training rows' weights, under any step's prefix."""
    for name, value in reversed(fit_params.items()):
        if get_unprefixed_name(name) != "sample_weight" or value is None:
            continue
        query_indices = _get_query_indices(fit_params, value, n_rows)
        row_weights = value if query_indices is None else np.asarray(value)[query_indices]
        return check_row_weights(row_weights, name, n_rows)
    return None


def check_row_weights(value: Any, name: str, n_rows: int) -> Floats:
    """Return one finite, non-negative weight for each row, or raise."""
    try:
        weights = np.asarray(value, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers only: {error}.") from None
    if weights.ndim and weights.shape != (n_rows,):
        actual_size = f"{len(weights)} entries" if weights.ndim == 1 else f"shape {weights.shape}"
        raise ValueError(f"{name} has {actual_size}, but X has {n_rows} rows.")
    invalid_weights = weights[~np.isfinite(weights) | (weights < 0)]
    if len(invalid_weights):
        raise ValueError(
            f"{name} must not hold NaN, infinity or a negative weight, got {invalid_weights[0]:g}."
        )
    if not weights.any():
        raise ValueError(f"{name} is zero for every row. Some weights must be positive.")
    return np.broadcast_to(weights, n_rows)


def is_class_weighting(weights: Floats | None, y: Any) -> bool:
    """Return whether `weights` depend only on the class, and upweight only minority classes.

    Weights that downweight a minority class undo oversampling, and so describe the population.
    """
    if weights is None or y is None or np.size(y) != len(weights):
        return False
    codes = np.nan_to_num(factorize_labels(np.ravel(y).tolist())[0] + 1).astype(np.intp)
    _, first_rows, codes, counts = np.unique(
        codes, return_index=True, return_inverse=True, return_counts=True
    )
    class_weights = weights[first_rows]
    if not np.allclose(weights, class_weights[codes], rtol=_WEIGHT_TOLERANCE, atol=0):
        return False
    is_upweighted = class_weights > class_weights.min() * (1 + _WEIGHT_TOLERANCE)
    is_minority = counts < counts.max()
    return bool(
        class_weights.min() > 0 and is_upweighted.any() and is_minority[is_upweighted].all()
    )


def _expand_query_sizes(query_sizes: Any) -> Indices:
    """Return each row's query index, given the sizes of consecutive queries."""
    return np.arange(len(query_sizes)).repeat(query_sizes)


def _get_query_indices(fit_params: dict[str, Any], weights: Any, n_rows: int) -> Indices | None:
    """Return each row's index into `weights` if there is one for each query, as in XGBoost."""
    queries = get_query_ids(fit_params)
    if queries is None or np.shape(weights) in ((), (n_rows,)):
        return None
    query_indices = factorize_labels(queries.tolist())[0].astype(np.intp)
    return query_indices if len(weights) == query_indices.max() + 1 else None


def select_fit_params(fit_params: dict[str, Any], rows: Indices, n_rows: int) -> dict[str, Any]:
    """Return the arguments of `fit` for a sorted subsample of the rows."""
    member_params: dict[str, Any] = {}
    for name, value in fit_params.items():
        argument = get_unprefixed_name(name)
        if value is None or isinstance(value, str | dict):
            member_params[name] = value
        elif argument == "group":  # the sizes of the queries
            member_params[name] = np.unique(_expand_query_sizes(value)[rows], return_counts=True)[1]
        elif argument in ("pairs", "graph"):
            pairs = np.asarray(value, np.intp)
            member_params[name] = np.searchsorted(rows, pairs[np.isin(pairs, rows).all(axis=1)])
        elif argument == "pairs_weight":
            pairs = np.asarray(fit_params[name.removesuffix("_weight")], np.intp)
            member_params[name] = np.asarray(value)[np.isin(pairs, rows).all(axis=1)]
        elif argument == "sample_weight" and (
            (query_indices := _get_query_indices(fit_params, value, n_rows)) is not None
        ):
            member_params[name] = np.asarray(value)[np.unique(query_indices[rows])]
        else:
            is_per_row = _is_per_row(argument, value, n_rows)
            member_params[name] = _safe_indexing(value, rows) if is_per_row else value
    return member_params


def _is_per_row(argument: str, value: Any, n_rows: int) -> bool:
    shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", ())
    return shape[:1] == (n_rows,) and not any(x in argument for x in _NON_ROW_NAME_FRAGMENTS)


def has_native_dataset(fit_params: dict[str, Any]) -> bool:
    """Return whether a validation set is a library's dataset object, such as CatBoost's `Pool`."""
    values = (value for name, value in fit_params.items() if name.endswith("eval_set"))
    datasets = (x for value in values for x in (value if isinstance(value, list) else [value]))
    return any(hasattr(dataset, "get_label") for dataset in datasets)


def get_query_ids(fit_params: dict[str, Any]) -> NDArray[Any] | None:
    """Return each row's query, given a learning-to-rank model's ids or sizes of queries."""
    for name, value in fit_params.items():
        argument = get_unprefixed_name(name)
        if value is not None and argument in ("qid", "group_id", "group"):
            return _expand_query_sizes(value) if argument == "group" else np.asarray(value)
    return None


def needs_class_codes(estimator: Any) -> bool:
    """Return whether some submodel mishandles labels other than 0, 1, 2..."""
    return any(get_adapter(submodel).needs_class_codes for submodel in list_estimators(estimator))


def has_group_splitter(estimator: Any) -> bool:
    """Return whether a model, such as a search, has a `cv` splitter that consumes groups."""
    final_step = estimator.steps[-1][1] if isinstance(estimator, Pipeline) else estimator
    splitter = getattr(final_step, "cv", None)
    return bool(get_routing_for_object(splitter).consumes("split", ["groups"]))


def convert_to_class_codes(
    estimator: Any, fit_params: dict[str, Any], classes: NDArray[Any]
) -> tuple[Any, dict[str, Any]]:
    """Return copies of `estimator` and `fit_params` that use indices in `classes` as labels."""
    class_labels = classes.tolist()

    def encode_labels(labels: Any, parameter: str) -> Indices:
        if unknown_labels := set(np.ravel(labels).tolist()) - set(class_labels):
            raise ValueError(
                f"The labels {unknown_labels} in {parameter} are not among the classes of y: "
                f"{class_labels}."
            )
        return np.searchsorted(classes, np.ravel(labels))

    estimator = clone_model(estimator)
    for submodel in list_estimators(estimator):
        for name, value in submodel.get_params(deep=False).items():
            if name in ("class_weight", "class_weights") and isinstance(value, dict):
                # As in scikit-learn, an extra key is an error only if a class lacks a weight.
                labels = class_labels if set(class_labels) <= set(value) else value
                weights = {int(encode_labels([label], name)[0]): value[label] for label in labels}
                submodel.set_params(**{name: weights})
            elif name == "class_names" and value is not None:
                submodel.set_params(class_names=encode_labels(value, name).tolist())

    encoded_params = dict(fit_params)
    for name, value in fit_params.items():
        if value is None:
            continue
        if get_unprefixed_name(name) == "eval_set":
            datasets = [value] if isinstance(value, tuple) else value
            encoded_params[name] = [(X, encode_labels(y, name)) for X, y in datasets]
        elif name.endswith(_VALIDATION_LABEL_SUFFIXES):
            if isinstance(value, tuple):
                encoded_params[name] = tuple(encode_labels(y, name) for y in value)
            else:
                encoded_params[name] = encode_labels(value, name)
    return estimator, encoded_params

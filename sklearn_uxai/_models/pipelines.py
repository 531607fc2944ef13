"""Splits Pipelines into steps, and traces each encoded column to its input feature."""

import re
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils import _safe_indexing

from sklearn_uxai._models.column_encoder import ColumnEncoder
from sklearn_uxai._models.introspection import has_custom_outputs
from sklearn_uxai._typing import Indices

# Transformers whose input columns are categorical.
CATEGORY_ENCODERS = (
    preprocessing.OneHotEncoder,
    preprocessing.OrdinalEncoder,
    preprocessing.TargetEncoder,
)
# Takes a transformer, and the feature index of each of its input columns.
StepVisitor = Callable[[Any, Indices], None]
# Transformers whose output column j depends on input column j alone.
_ONE_TO_ONE_TRANSFORMERS = (
    ColumnEncoder,
    preprocessing.Binarizer,
    preprocessing.MaxAbsScaler,
    preprocessing.MinMaxScaler,
    preprocessing.OrdinalEncoder,
    preprocessing.PowerTransformer,
    preprocessing.QuantileTransformer,
    preprocessing.RobustScaler,
    preprocessing.StandardScaler,
)
# Third-party modules whose transformers compute each output column from one input column, and
# start its name with that column's.
_COLUMN_WISE_MODULE_PATTERN = re.compile(
    r"category_encoders\.(?!hashing|wrapper)"
    r"|feature_engine\.(datetime\.datetime$|discretisation|encoding|imputation|outliers|scaling"
    r"|selection|transformation)"
    r"|optbinning\.binning\.binning_process$"
    r"|skrub\._(apply_to_cols|apply_to_each_col|select_cols|squashing_scaler|table_vectorizer)$"
)


@dataclass(frozen=True, eq=False)
class TakeColumns:
    """Selects the columns that a bagging ensemble passes to one estimator, as an array."""

    column_indices: Indices

    def transform(self, X: Any) -> Any:
        rows = X.tocsr() if sparse.issparse(X) else np.asarray(X)
        return rows[:, self.column_indices]


def split_pipeline(model: Any) -> tuple[tuple[Any, ...], Any]:
    """Return the transformers that run before a fitted model, and the model itself."""
    if isinstance(model, FrozenEstimator):
        return split_pipeline(model.estimator)
    if hasattr(model, "get_wrapped_model"):
        return (), model.get_wrapped_model()
    is_search = hasattr(model, "best_estimator_")
    if not (is_search or isinstance(model, Pipeline)) or has_custom_outputs(model):
        return (), model
    if is_search:
        return split_pipeline(model.best_estimator_)
    steps: list[Any] = []
    for _, step in model.steps[:-1]:
        # imbalanced-learn's samplers run only in `fit`.
        if not hasattr(step, "fit_resample"):
            nested_steps, final_step = split_pipeline(step)
            steps += [*nested_steps, final_step]
    nested_steps, final_model = split_pipeline(model.steps[-1][1])
    steps += nested_steps
    return tuple(step for step in steps if step not in (None, "passthrough")), final_model


def replace_final_model(model: Any, wrap: Callable[[Any], Any]) -> Any:
    """Return `model` with `wrap` applied to its last step, even if frozen. `model` is unchanged."""
    if isinstance(model, FrozenEstimator):
        wrapped_model = replace_final_model(model.estimator, wrap)
        return model if wrapped_model is model.estimator else FrozenEstimator(wrapped_model)
    if not (isinstance(model, Pipeline) and model.steps):
        return wrap(model)
    name, final_step = model.steps[-1]
    wrapped_step = replace_final_model(final_step, wrap)
    if wrapped_step is final_step:
        return model
    pipeline = copy(model)
    pipeline.steps = [*model.steps[:-1], (name, wrapped_step)]
    return pipeline


def trace_columns(
    step: Any,
    column_to_feature: Indices,
    input_names: list[Any] | None = None,
    visit_step: StepVisitor | None = None,
) -> Indices | None:
    """Return the feature index of each output column, or None if the step may combine features.

    The step's type and fitted attributes decide whether it combines features; its output names
    never do.

    Parameters
    ----------
    step : transformer or "passthrough"
        A fitted step.
    column_to_feature : ndarray of shape (n_input_columns,)
        The feature index of each input column.
    input_names : list or None
        The names of the input columns, which a ColumnTransformer accepts in any order.
    visit_step : callable or None
        Called with each transformer inside the step, and the feature index of its input columns.
    """
    if isinstance(step, str):  # "passthrough"
        return column_to_feature
    if isinstance(step, Pipeline | FrozenEstimator):
        return _trace_pipeline(step, column_to_feature, input_names, visit_step)
    if isinstance(step, ColumnTransformer):
        fitted_names = getattr(step, "feature_names_in_", [])
        if input_names is not None and set(input_names) & set(fitted_names):
            name_to_feature = dict(zip(input_names, column_to_feature, strict=True))
            column_to_feature = np.array([name_to_feature.get(name, -1) for name in fitted_names])
        return _trace_column_transformer(step, column_to_feature, visit_step)
    if isinstance(step, FeatureUnion):
        branch_features = [
            trace_columns(branch, column_to_feature, input_names, visit_step)
            for _, branch in step.transformer_list
            if branch != "drop"
        ]
        if any(features is None for features in branch_features):
            return None
        return np.concatenate(branch_features)  # type: ignore[arg-type]
    if visit_step is not None:
        visit_step(step, column_to_feature)
    if getattr(step, "composite_cols", None):  # category_encoders then encodes combinations
        return None
    if _COLUMN_WISE_MODULE_PATTERN.match(type(step).__module__):
        input_names = input_names or list(getattr(step, "feature_names_in_", []))
        source_columns = _find_source_columns_by_name(step, input_names)
    else:
        source_columns = _find_source_columns(step, len(column_to_feature))
    return None if source_columns is None else column_to_feature[source_columns]


def get_unprefixed_name(name: str) -> str:
    """Return the name of a fit argument without its Pipeline step prefixes."""
    return name.rpartition("__")[2]


def get_output_names(step: Any, column_count: int) -> list[Any] | None:
    """Return the names of a step's outputs, by which a later step may drop them, if it has any."""
    with suppress(AttributeError, TypeError, ValueError):
        output_names = list(step.get_feature_names_out())
        return output_names if len(output_names) == column_count else None
    return None


def find_unused_columns(step: Any, input_names: list[Any] | None, n_columns: int) -> set[int]:
    """Return the indices of the inputs that a ColumnTransformer passes to no transformer."""
    if not isinstance(step, ColumnTransformer) or has_custom_outputs(step):
        return set()
    name_to_index = _get_name_to_index(step)
    used_columns = {
        j
        for _, transformer, selection in step.transformers_
        if transformer != "drop"
        for j in _resolve_column_indices(selection, name_to_index, step.n_features_in_).tolist()
    }
    if input_names is not None and name_to_index.keys() & set(input_names):
        return {
            j for j, name in enumerate(input_names) if name_to_index.get(name) not in used_columns
        }
    return set(range(n_columns)) - used_columns


def _trace_pipeline(
    pipeline: Pipeline | FrozenEstimator,
    column_to_feature: Indices,
    input_names: list[Any] | None,
    visit_step: StepVisitor | None,
) -> Indices | None:
    steps, final_step = split_pipeline(pipeline)
    if final_step is pipeline:  # a subclass with custom outputs
        return None
    for step in (*steps, final_step):
        output_features = trace_columns(step, column_to_feature, input_names, visit_step)
        if output_features is None:
            return None
        column_to_feature = output_features
        input_names = get_output_names(step, len(output_features))
    return column_to_feature


def _trace_column_transformer(
    step: ColumnTransformer, column_to_feature: Indices, visit_step: StepVisitor | None
) -> Indices | None:
    n_outputs = max(output_slice.stop for output_slice in step.output_indices_.values())
    output_features = np.empty(n_outputs, np.intp)
    name_to_index = _get_name_to_index(step)
    is_traced = True
    for name, transformer, selection in step.transformers_:
        output_slice = step.output_indices_[name]
        n_branch_outputs = output_slice.stop - output_slice.start
        if n_branch_outputs == 0:
            continue
        input_indices = _resolve_column_indices(selection, name_to_index, len(column_to_feature))
        input_features = column_to_feature[input_indices]
        input_names = list(step.feature_names_in_[input_indices]) if name_to_index else None
        branch_features = trace_columns(transformer, input_features, input_names, visit_step)
        # A transformer of a single feature, such as a text vectorizer, combines no features.
        if len(set(input_features)) == 1:
            branch_features = input_features[:1]
        if branch_features is None or len(branch_features) not in (1, n_branch_outputs):
            is_traced = False  # continue, to visit the other branches
        else:
            output_features[output_slice] = branch_features
    return output_features if is_traced else None


def _get_name_to_index(step: ColumnTransformer) -> dict[str, int]:
    return {name: j for j, name in enumerate(getattr(step, "feature_names_in_", []))}


def _resolve_column_indices(
    selection: Any, name_to_index: dict[str, int], n_columns: int
) -> Indices:
    """Convert a ColumnTransformer's column selection to indices."""
    if isinstance(selection, slice):
        start = name_to_index.get(selection.start, selection.start)
        stop = selection.stop
        if isinstance(stop, str):  # a slice of names includes its end
            stop = name_to_index[stop] + 1
        return np.arange(n_columns)[start : stop : selection.step]
    keys = [name_to_index.get(key, key) for key in np.atleast_1d(selection).tolist()]
    return _safe_indexing(np.arange(n_columns), keys)


def _find_source_columns(step: Any, n_inputs: int) -> Indices | None:
    """Return the input index of each output column, or None unless the step is column-wise."""
    input_indices = np.arange(n_inputs)
    if type(step) in _ONE_TO_ONE_TRANSFORMERS:
        return input_indices
    if isinstance(step, SelectorMixin):
        return np.flatnonzero(step.get_support())
    match step:
        case TakeColumns():
            return step.column_indices
        case preprocessing.FunctionTransformer(func=function):
            is_elementwise = isinstance(function, np.ufunc) and function.nin == 1
            return input_indices if function is None or is_elementwise else None
        case MissingIndicator():
            return input_indices[step.features_]
        case SimpleImputer():
            # A column that was always missing has NaN for its statistic, and is dropped.
            has_statistic = step.statistics_ == step.statistics_  # `isnan` rejects object arrays
            imputed_indices = input_indices[step.keep_empty_features | has_statistic]
            if step.add_indicator:
                return np.append(imputed_indices, step.indicator_.features_)
            return imputed_indices
        case preprocessing.OneHotEncoder():
            return np.repeat(input_indices, _count_one_hot_columns(step))
        case preprocessing.TargetEncoder():
            return np.repeat(input_indices, len(step.encodings_) // n_inputs)
        case preprocessing.KBinsDiscretizer():
            if step.encode == "ordinal":
                return input_indices
            return np.repeat(input_indices, step.n_bins_)
        case preprocessing.SplineTransformer():
            return np.repeat(input_indices, step.n_features_out_ // n_inputs)
    return None


def _find_source_columns_by_name(step: Any, input_names: list[Any]) -> Indices | None:
    """Match each output column to the input whose name is the longest prefix of the output's."""
    if not input_names and hasattr(step, "binning_transform_params"):  # optbinning, on an array
        return step.get_support(indices=True)
    input_names = [str(name) for name in input_names]
    output_to_input = getattr(step, "output_to_input_", None)
    if not hasattr(step, "get_feature_names_out"):
        return None
    if output_to_input is None and hasattr(step, "transformer_"):
        return None  # skrub has passed several columns to one transformer
    source_columns = []
    for output_name in map(str, step.get_feature_names_out()):
        prefix = output_name
        if output_to_input is not None:
            prefix = output_to_input.get(output_name, output_name)
        while prefix and prefix not in input_names:
            prefix = prefix.rpartition("_")[0]
        if not prefix:
            return None
        source_columns.append(input_names.index(prefix))
    return np.array(source_columns, np.intp)


def _count_one_hot_columns(encoder: preprocessing.OneHotEncoder) -> Indices:
    """Return the number of output columns for each input column."""
    column_counts = np.array([len(categories) for categories in encoder.categories_])
    for j, infrequent_categories in enumerate(getattr(encoder, "infrequent_categories_", [])):
        if infrequent_categories is not None:  # they share one column
            column_counts[j] -= len(infrequent_categories) - 1
    if encoder.drop_idx_ is not None:
        has_dropped_category = [index is not None for index in encoder.drop_idx_]
        column_counts[has_dropped_category] -= 1
    return column_counts

"""The adapter for LightGBM, whose trees are extracted from the booster's text dump."""

import re
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import is_classifier

from sklearn_uxai._compiled.links import (
    EXPONENTIAL,
    IDENTITY,
    LOGISTIC,
    ONE_VS_REST,
    SIGNED_SQUARE,
    SOFTMAX,
    UNKNOWN,
)
from sklearn_uxai._models.adapter import Adapter, make_continued_training_error
from sklearn_uxai._models.fixed import FixedModel
from sklearn_uxai._models.output_type import OutputType, get_quantile_type
from sklearn_uxai._models.representations.tree_assembly import Tree, assemble_trees, unpack_bitset
from sklearn_uxai._models.representations.trees import TreeModel
from sklearn_uxai._models.size_params import PENALTY, ROW_COUNT, SizeParam, select_aliases
from sklearn_uxai._tables import Table, as_table
from sklearn_uxai._tables.arrays import DenseTable
from sklearn_uxai._tables.pandas_frames import PandasTable
from sklearn_uxai._tables.profile import get_numeric_columns
from sklearn_uxai._typing import Floats, Indices, Mask

# The link from margins to predictions, by objective. Any other objective's is unknown.
_OBJECTIVE_LINKS = {
    "regression": IDENTITY,
    "regression_l1": IDENTITY,
    "huber": IDENTITY,
    "fair": IDENTITY,
    "quantile": IDENTITY,
    "mape": IDENTITY,
    "custom": IDENTITY,
    "lambdarank": IDENTITY,
    "rank_xendcg": IDENTITY,
    "binary": LOGISTIC,
    "cross_entropy": LOGISTIC,
    "multiclass": SOFTMAX,
    "multiclassova": ONE_VS_REST,
    "poisson": EXPONENTIAL,
    "gamma": EXPONENTIAL,
    "tweedie": EXPONENTIAL,
}
# The flags in the two lowest bits of a split's `decision_type`.
_CATEGORICAL_FLAG = 1
_DEFAULT_LEFT_FLAG = 2
# The missing types in the next two bits: no value is treated as missing, or zero is.
_MISSING_TYPE_NONE = 0
_MISSING_TYPE_ZERO = 1
# A refit must set the number of rounds under every alias that the user passed.
_ROUND_COUNT_ALIASES = {
    "max_iter",
    "n_estimators",
    "n_iter",
    "nrounds",
    "num_boost_round",
    "num_iteration",
    "num_iterations",
    "num_round",
    "num_rounds",
    "num_tree",
    "num_trees",
}
# A refit must disable early stopping under every alias that the user passed.
_EARLY_STOPPING_ALIASES = {
    "early_stopping",
    "early_stopping_round",
    "early_stopping_rounds",
    "n_iter_no_change",
}
# LightGBM treats a value of at most this magnitude as zero.
_ZERO_THRESHOLD = float(np.float32(1e-35))


class NativeLightGBM(FixedModel):
    """Wraps a `Booster`."""

    library = "lightgbm"
    n_jobs = -1

    @property
    def booster_(self) -> Any:
        return self.model

    def predict(self, X: Any, raw_score: bool = False) -> NDArray[Any]:
        return self.model.predict(X, raw_score=raw_score)


# The aliases and defaults are those of LightGBM's parameter reference.
_SIZE_PARAMS: dict[tuple[str, ...], SizeParam] = {
    (
        "min_child_samples",
        "min_data",
        "min_data_in_leaf",
        "min_data_per_leaf",
        "min_samples_leaf",
    ): ROW_COUNT,
    (
        "min_child_weight",
        "min_hessian",
        "min_sum_hessian",
        "min_sum_hessian_in_leaf",
        "min_sum_hessian_per_leaf",
    ): PENALTY,
    ("reg_alpha", "l1_regularization", "lambda_l1"): PENALTY,
    ("reg_lambda", "l2_regularization", "lambda", "lambda_l2"): PENALTY,
    ("min_split_gain", "min_gain_to_split"): PENALTY,
    ("linear_lambda",): PENALTY,
    ("path_smooth",): PENALTY,
    ("cat_l2",): SizeParam(default=10),
    ("cat_smooth",): SizeParam(default=10),
    ("min_data_in_bin",): SizeParam(default=3, min_count=1),
    ("min_data_per_group",): SizeParam(default=100, min_count=1),
}


class LightGBMAdapter(Adapter):
    """LightGBM's estimators and boosters."""

    offset_name = "init_score"

    def wrap_model(self, model: Any) -> FixedModel:
        return NativeLightGBM(model)

    def get_output_type(self, model: Any) -> OutputType:
        if is_classifier(model):  # with a custom objective, `predict_proba` returns margins
            return OutputType.SCORE if callable(model.objective) else OutputType.PROBABILITY
        model_text = model.booster_.model_to_string(num_iteration=1)
        header = _parse_fields(model_text.partition("\nTree=")[0])
        objective = header.get("objective", "custom").split()[0]
        if objective == "quantile":
            return get_quantile_type(float(re.findall(r"\[alpha: (.*)]", model_text)[0]))
        is_score = objective in ("custom", "lambdarank", "rank_xendcg")
        return OutputType.SCORE if is_score else OutputType.MEAN

    def predict_labels(self, model: Any, X: Any) -> NDArray[Any]:
        if is_classifier(model) and callable(model.objective):  # `predict` returns margins too
            return model.classes_[self.predict_outputs(model, X, raw=True).argmax(axis=1)]
        return super().predict_labels(model, X)

    def predict_valid_rows(self, model: Any, rows: Table, raw: bool) -> NDArray[Any]:
        if is_forest(model) or callable(getattr(model, "objective", None)):
            return self.predict_outputs(model, rows.native, raw)
        # LightGBM takes several times as long to check and convert rows as to predict them.
        columns = np.arange(rows.shape[1])
        codes = _encode_columns(model.booster_.pandas_categorical, [], rows, columns)
        outputs = model.booster_.predict(codes, raw_score=raw, num_threads=1)
        if outputs.ndim == 1 and hasattr(model, "classes_"):
            return np.column_stack([-outputs if raw else 1 - outputs, outputs])
        return outputs.reshape(len(codes), -1)

    def is_early_stopped(self, model: Any) -> bool:
        return bool(model.best_iteration_)

    def get_refit_params(self, model: Any) -> dict[str, Any]:
        round_count = model.booster_.current_iteration()
        max_rounds = int(model.booster_.params["num_iterations"])
        if round_count > max_rounds:
            raise make_continued_training_error(round_count, f"n_estimators={max_rounds}")
        if not self.is_early_stopped(model):
            return {}
        param_names = model.get_params().keys()
        round_params = dict.fromkeys(param_names & _ROUND_COUNT_ALIASES, model.best_iteration_)
        return round_params | dict.fromkeys(param_names & _EARLY_STOPPING_ALIASES, 0)

    def get_size_params(self, model: Any) -> dict[str, SizeParam]:
        return select_aliases(model.get_params(), _SIZE_PARAMS)

    def get_thread_params(self, model: Any) -> list[str]:
        return ["n_jobs"] if model.n_jobs is None else []

    def get_stored_name(self, name: Any) -> str:
        return str(name).replace(" ", "_")

    def predict_raw(self, model: Any, X: Any) -> NDArray[Any]:
        raw_scores = model.predict(X, raw_score=True)
        if not is_forest(model):
            return raw_scores
        booster = model.booster_
        if booster.best_iteration > 0:
            return raw_scores / booster.best_iteration
        return raw_scores / booster.current_iteration()

    def extract_representation(
        self, model: Any, validation_rows: Any, raw: bool
    ) -> TreeModel | None:
        model_text = model.booster_.model_to_string().partition("\nend of trees")[0]
        header, *tree_fields = map(_parse_fields, model_text.split("\nTree="))
        if any(fields.get("is_linear") == "1" for fields in tree_fields):
            return None
        n_outputs = int(header["num_tree_per_iteration"])
        zero_as_missing_columns: set[int] = set()
        trees = _parse_trees(tree_fields, n_outputs, zero_as_missing_columns)

        objective, *option_texts = header.get("objective", "custom").split()
        options = _parse_key_values(option_texts, separator=":")
        scale = float(options.get("sigmoid", 1))
        leaf_scale = n_outputs / len(trees) if "average_output" in header else 1.0
        encode_columns = partial(
            _encode_columns, model.booster_.pandas_categorical, list(zero_as_missing_columns)
        )
        link = _OBJECTIVE_LINKS.get(objective, UNKNOWN)
        if link == IDENTITY and "sqrt" in option_texts:
            link = SIGNED_SQUARE
        return assemble_trees(trees, encode_columns, link, scale, leaf_scale)

    def get_categorical_columns(self, model: Any) -> list[int]:
        # A numeric column is described as "[low:high]", and a categorical one by its codes. One
        # with too few rows to split on is "none", and only its declaration shows its type.
        header = _parse_fields(model.booster_.model_to_string(num_iteration=1))
        feature_infos = header["feature_infos"].split()
        columns = {j for j, x in enumerate(feature_infos) if not x.startswith(("[", "none"))}
        declared_columns = model.booster_.params.get("categorical_column")
        if isinstance(declared_columns, list):
            columns.update(declared_columns)
        return sorted(columns)


def is_forest(model: Any) -> bool:
    """Return whether a model averages its trees, although its raw scores are their sum."""
    boosting_types = (getattr(model, name, None) for name in ("boosting", "boosting_type", "boost"))
    return any(isinstance(x, str) and x in ("rf", "random_forest") for x in boosting_types)


def _parse_key_values(entries: list[str], separator: str) -> dict[str, str]:
    """Split each entry into a key and a value, which is empty if there is no `separator`."""
    partitions = (entry.partition(separator) for entry in entries)
    return {key: value for key, _, value in partitions}


def _parse_fields(text: str) -> dict[str, str]:
    return _parse_key_values(text.splitlines(), separator="=")


def _parse_trees(
    tree_fields: list[dict[str, str]], n_outputs: int, zero_as_missing_columns: set[int]
) -> list[Tree]:
    """Parse all trees together, numbering each one's leaves after its splits.

    The columns in which they treat zero as missing are added to `zero_as_missing_columns`.
    """

    def parse_array(name: str, dtype: type = np.int64) -> NDArray[Any]:
        text = " ".join(fields.get(name, "") for fields in tree_fields).strip()
        return np.fromstring(text, dtype, sep=" ")

    split_counts = parse_array("num_leaves") - 1
    columns = parse_array("split_feature")
    thresholds = parse_array("threshold", float)
    decision_types = parse_array("decision_type")
    is_categorical = (decision_types & _CATEGORICAL_FLAG) > 0
    is_default_left = (decision_types & _DEFAULT_LEFT_FLAG) > 0
    missing_types = (decision_types >> 2) & 0b11
    # A numeric split with no missing type treats NaN as zero. A categorical one sends it right.
    is_missing_left = np.where(
        missing_types == _MISSING_TYPE_NONE, thresholds >= 0, is_default_left
    )
    is_missing_left &= ~is_categorical
    is_zero_missing = (missing_types == _MISSING_TYPE_ZERO) & ~is_categorical
    zero_as_missing_columns.update(columns[is_zero_missing].tolist())

    node_bounds = np.append(0, np.cumsum(2 * split_counts + 1))
    split_trees = np.repeat(np.arange(len(tree_fields)), split_counts)
    # Each earlier tree adds its splits, and one leaf more than that.
    split_nodes = np.arange(len(columns)) + (node_bounds[split_trees] + split_trees) // 2

    def pad_leaves(split_values: NDArray[Any], leaf_values: Any = -1) -> NDArray[Any]:
        node_values = np.empty(node_bounds[-1], np.result_type(split_values, np.int64))
        node_values[split_nodes] = split_values
        node_values[np.delete(np.arange(len(node_values)), split_nodes)] = leaf_values
        return node_values

    def parse_children(name: str) -> Indices:
        children = parse_array(name)  # leaf i is stored as ~i
        return np.where(children < 0, split_counts[split_trees] + ~children, children)

    children = map(parse_children, ["left_child", "right_child"])
    node_arrays = [
        *map(pad_leaves, [*children, columns, thresholds, is_missing_left]),
        pad_leaves(np.zeros(len(columns)), parse_array("leaf_value", float)),
    ]
    is_node_categorical = pad_leaves(is_categorical, 0)
    trees = []
    for i, fields in enumerate(tree_fields):
        nodes = slice(node_bounds[i], node_bounds[i + 1])
        left, right, column, threshold, is_left, value = (x[nodes] for x in node_arrays)
        categories = _parse_categories(fields, is_node_categorical[nodes], threshold)
        trees.append(
            Tree(left, right, column, threshold, is_left, value, categories, i % n_outputs)
        )
    return trees


def _parse_categories(
    fields: dict[str, str], is_categorical: Indices, thresholds: Floats
) -> dict[int, Mask]:
    """Return the table of each categorical node, whose threshold is the index of its bitset."""
    if "cat_boundaries" not in fields:
        return {}
    words = np.fromstring(fields["cat_threshold"], np.int64, sep=" ")
    bounds = list(map(int, fields["cat_boundaries"].split()))
    nodes = np.flatnonzero(is_categorical)
    return {
        node: unpack_bitset(words[bounds[i] : bounds[i + 1]])
        for node, i in zip(nodes.tolist(), thresholds[nodes].astype(np.intp).tolist(), strict=True)
    }


def _encode_columns(
    category_labels: list[list[Any]] | None,
    zero_as_missing_columns: list[int],
    X: Any,
    columns: Indices,
) -> Floats:
    """Return the values that the trees compare with their thresholds."""
    table = as_table(X)
    categories = None
    if category_labels and isinstance(table, PandasTable):
        categories = dict(zip(table.categorical_columns, category_labels, strict=True))
    values = get_numeric_columns(table, columns, categories=categories).copy()
    # LightGBM converts an integer array to float32, but not a frame.
    if isinstance(table, DenseTable) and table.native.dtype.kind in "iu":
        values = table.native[:, columns].astype(np.float32).astype(np.float64)
    if categories:
        values[(values < 0) & np.isin(columns, list(categories))] = np.nan
    values[np.abs(values) <= _ZERO_THRESHOLD] = 0
    if zero_as_missing_columns:
        values[(values == 0) & np.isin(columns, zero_as_missing_columns)] = np.nan
    return values

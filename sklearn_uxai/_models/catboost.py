"""The adapter for CatBoost, whose trees are extracted from the model's JSON dump."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.base import is_classifier

from sklearn_uxai._compiled.links import EXPONENTIAL, IDENTITY, LOGISTIC, ONE_VS_REST, SOFTMAX
from sklearn_uxai._models.adapter import Adapter, make_continued_training_error
from sklearn_uxai._models.output_type import OutputType, get_quantile_type
from sklearn_uxai._models.representations.tree_assembly import Tree, assemble_trees
from sklearn_uxai._models.representations.trees import TreeModel
from sklearn_uxai._models.size_params import PENALTY, ROW_COUNT, SizeParam, select_aliases
from sklearn_uxai._tables.profile import get_numeric_columns
from sklearn_uxai._typing import Floats, Indices

# These fields are removed before parsing, since they are most of the JSON and of the parsing time.
_LEAF_FIELDS_PATTERN = re.compile(rb'"leaf_(?:values|weights)":\s*\[[^]]*],')
# The link from margins to predictions, by loss. Any other loss is assumed to have the identity.
_LOSS_LINKS = {
    "Logloss": LOGISTIC,
    "CrossEntropy": LOGISTIC,
    "MultiClass": SOFTMAX,
    "MultiClassOneVsAll": ONE_VS_REST,
    "Poisson": EXPONENTIAL,
    "Tweedie": EXPONENTIAL,
}
# The losses under which a regressor estimates the mean of y, or a robust substitute for it.
_MEAN_LOSSES = {
    "CrossEntropy",
    "Huber",
    "LogCosh",
    "Lq",
    "MAE",
    "MAPE",
    "MultiRMSE",
    "MultiRMSEWithMissingValues",
    "Poisson",
    "RMSE",
    "Tweedie",
}
# A refit must set the number of rounds under the alias that the user passed.
_ROUND_COUNT_ALIASES = {"iterations", "n_estimators", "num_boost_round", "num_trees"}
_SIZE_PARAMS: dict[tuple[str, ...], SizeParam] = {
    ("l2_leaf_reg", "reg_lambda"): PENALTY,
    ("min_data_in_leaf", "min_child_samples"): ROW_COUNT,
    # The score of a split grows with the square root of the row count, and its noise does not.
    ("random_strength",): SizeParam(exponent=0.5),
}
# Setting `l2_leaf_reg` disables the default learning rate, which depends on the row count.
_SIZE_DEFAULT_ALIASES = (
    ("learning_rate", "eta"),
    ("l2_leaf_reg", "reg_lambda"),
    ("random_strength",),
)


class CatBoostAdapter(Adapter):
    """CatBoost's estimators."""

    needs_class_codes = True
    offset_name = "baseline"

    def clone(self, model: Any) -> Any:
        # scikit-learn's `clone` raises, because CatBoost's `get_params` copies list parameters.
        return type(model)(**deepcopy(model.get_params()))

    def get_seed_params(self, model: Any) -> dict[str, Any]:
        # `get_params` lists only the parameters that the user set.
        return super().get_seed_params(model) or {"random_state": None}

    def get_output_type(self, model: Any) -> OutputType:
        if is_classifier(model):  # the base class has no `predict_proba`, and predicts margins
            return OutputType.PROBABILITY if hasattr(model, "predict_proba") else OutputType.SCORE
        loss, _, options = str(model.get_all_params()["loss_function"]).partition(":")
        if loss in ("Quantile", "Expectile"):
            alpha_match = re.search(r"alpha=([\d.]+)", options)
            return get_quantile_type(float(alpha_match[1]) if alpha_match else 0.5)
        if loss in ("MultiQuantile", "LogLinQuantile"):
            return OutputType.QUANTILE
        if loss in ("Cox", "SurvivalAft"):
            return OutputType.RISK
        return OutputType.MEAN if loss in _MEAN_LOSSES else OutputType.SCORE

    def predict_labels(self, model: Any, X: Any) -> NDArray[Any]:
        if is_classifier(model):
            return np.ravel(model.predict(X, prediction_type="Class"))
        return super().predict_labels(model, X)

    def is_early_stopped(self, model: Any) -> bool:
        has_fewer_trees = model.tree_count_ < model.get_all_params()["iterations"]
        return has_fewer_trees or model.get_best_iteration() is not None

    def get_refit_params(self, model: Any) -> dict[str, Any]:
        user_params = model.get_params()
        iterations = model.get_all_params()["iterations"]
        if model.tree_count_ > iterations:
            raise make_continued_training_error(model.tree_count_, f"iterations={iterations}")
        # These can also be passed to `fit`, in which case `get_params` lacks them.
        column_types = {
            "cat_features": model.get_cat_feature_indices(),
            "text_features": model.get_text_feature_indices(),
            "embedding_features": model.get_embedding_feature_indices(),
        }
        params = {name: x for name, x in column_types.items() if x and name not in user_params}
        if self.is_early_stopped(model):
            round_param_names = (user_params.keys() & _ROUND_COUNT_ALIASES) or ["iterations"]
            params |= dict.fromkeys(round_param_names, model.tree_count_)
            params["use_best_model"] = False
            if "eta" not in user_params:  # the default depends on the number of rounds
                params["learning_rate"] = model.learning_rate_
        return params

    def get_size_params(self, model: Any) -> dict[str, SizeParam]:
        return select_aliases(model.get_params(), _SIZE_PARAMS)

    def resolve_size_defaults(self, model: Any, reference_model: Any) -> dict[str, Any]:
        if reference_model is None:
            return {}
        resolved_params = reference_model.get_all_params()
        return {
            aliases[0]: resolved_params[aliases[0]]
            for aliases in _SIZE_DEFAULT_ALIASES
            if model.get_params().keys().isdisjoint(aliases) and aliases[0] in resolved_params
        }

    def has_validation_split(self, model: Any) -> bool:
        return True  # a row's target statistics and gradients come from the rows before it

    def disable_file_output(self, model: Any, create_directory: Callable[[], str]) -> None:
        super().disable_file_output(model, create_directory)
        model.set_params(allow_writing_files=False)
        if model.get_params().get("save_snapshot"):  # a clone would also resume from the snapshot
            model.set_params(save_snapshot=False)
        if model.get_params().get("output_borders"):
            model.set_params(output_borders=None)

    def get_ignored_columns(self, model: Any) -> list[int]:
        return list(map(int, model.get_all_params().get("ignored_features") or []))

    def predict_raw(self, model: Any, X: Any) -> NDArray[Any]:
        if isinstance(model, sys.modules["catboost"].CatBoostRanker):  # its scores have no link
            return model.predict(X)
        return model.predict(X, prediction_type="RawFormulaVal")

    def extract_representation(
        self, model: Any, validation_rows: Any, raw: bool
    ) -> TreeModel | None:
        if text_columns := model.get_text_feature_indices():
            raise ValueError(f"text_features={text_columns} is not supported")
        if embedding_columns := model.get_embedding_feature_indices():
            raise ValueError(f"embedding_features={embedding_columns} is not supported")
        with TemporaryDirectory() as directory:
            json_path = Path(directory, "model.json")
            model.save_model(str(json_path), format="json")
            model_json = json.loads(_LEAF_FIELDS_PATTERN.sub(b"", json_path.read_bytes()))
        params = model.get_all_params()
        if "oblivious_trees" not in model_json:
            raise ValueError(
                f"only symmetric trees are supported, got grow_policy={params.get('grow_policy')!r}"
            )
        encoder = _SplitEncoder(model_json["features_info"], model)
        trees: list[Tree] = []
        leaf_bounds = np.append(0, np.cumsum(model.get_tree_leaf_counts())).astype(np.intp)
        all_leaf_values = model.get_leaf_values().reshape(leaf_bounds[-1], -1)
        for tree_index, tree in enumerate(model_json["oblivious_trees"]):
            splits = [
                encoder.add_split(split, tree_index, bit_index)
                for bit_index, split in enumerate(tree["splits"] or [])
            ]
            leaf_values = all_leaf_values[leaf_bounds[tree_index] : leaf_bounds[tree_index + 1]]
            trees += _expand_symmetric_tree(splits, leaf_values)
        loss = str(params["loss_function"]).partition(":")[0]
        link = _LOSS_LINKS.get(loss, IDENTITY)
        leaf_scale = model_json["scale_and_bias"][0]
        tree_model = assemble_trees(trees, encoder.encode_columns, link, leaf_multiplier=leaf_scale)
        # Several encoded columns may come from one categorical column.
        encoded_columns = tree_model.columns
        source_columns = np.array(encoder.source_columns or [0])[encoded_columns]
        return replace(
            tree_model,
            columns=source_columns,
            select_columns=lambda X, _: encoder.encode_columns(X, encoded_columns),
        )

    def get_categorical_columns(self, model: Any) -> list[int]:
        return model.get_cat_feature_indices()


class _Split(NamedTuple):
    """The comparison at one level of a symmetric tree."""

    encoded_column: int
    threshold: float
    is_missing_left: bool


class _SplitEncoder:
    """Encodes what the trees compare: each numeric column, then a 0/1 column per categorical split.

    A categorical split compares a statistic (a CTR) that CatBoost looks up by a hash. Its outcome
    is therefore obtained from CatBoost, as one bit of the leaf index in a tree that uses it.

    Attributes
    ----------
    source_columns : list of int
        The input column of each encoded column.
    """

    def __init__(self, features_info: dict[str, Any], model: Any) -> None:
        float_features = features_info.get("float_features", [])
        categorical_features = features_info.get("categorical_features", [])
        self.source_columns = [x["flat_feature_index"] for x in float_features]
        self._model = model
        self._float_features = float_features
        self._categorical_columns = [x["flat_feature_index"] for x in categorical_features]
        self._leaf_bits: list[tuple[int, int]] = []  # (tree index, bit index) per categorical split
        self._split_to_column: dict[int, int] = {}
        # `split_index` counts the borders of floats, then the one-hot values, then the CTR borders.
        n_float_splits = sum(len(x.get("borders") or []) for x in float_features)
        n_one_hot_splits = sum(len(x.get("values", [])) for x in categorical_features)
        self._first_ctr_index = n_float_splits + n_one_hot_splits
        self._ctr_elements = [
            ctr["elements"] for ctr in features_info.get("ctrs", []) for _ in ctr["borders"]
        ]

    def add_split(self, split: dict[str, Any], tree_index: int, bit_index: int) -> _Split:
        """Return a split in terms of the encoded columns, adding a column if it needs one."""
        if split["split_type"] == "FloatFeature":
            column = split["float_feature_index"]
            is_missing_left = self._float_features[column]["nan_value_treatment"] != "AsTrue"
            return _Split(column, float(np.float32(split["border"])), is_missing_left)
        split_index = split["split_index"]
        if split_index not in self._split_to_column:
            elements = [split]
            if split["split_type"] == "OnlineCtr":
                elements = self._ctr_elements[split_index - self._first_ctr_index]
            if len(elements) > 1:
                raise ValueError(
                    f"a categorical split combines {len(elements)} features; fit it with "
                    "max_ctr_complexity=1"
                )
            self._split_to_column[split_index] = len(self.source_columns)
            self.source_columns.append(self._categorical_columns[elements[0]["cat_feature_index"]])
            self._leaf_bits.append((tree_index, bit_index))
        return _Split(self._split_to_column[split_index], threshold=0.5, is_missing_left=True)

    def encode_columns(self, X: Any, columns: Indices) -> NDArray[np.float32]:
        """Return the encoded columns whose indices are `columns`, which must be ascending."""
        n_float_features = len(self._float_features)
        is_float = columns < n_float_features
        encoded = np.zeros((X.shape[0], len(columns)), np.float32)
        if is_float.any():
            float_columns = np.array(self.source_columns)[columns[is_float]]
            encoded[:, is_float] = get_numeric_columns(X, float_columns)
        if self._leaf_bits:
            categorical_splits = columns[~is_float] - n_float_features
            tree_indices, bit_indices = np.transpose(self._leaf_bits)[:, categorical_splits]
            leaf_indices = self._model.calc_leaf_indexes(
                X, ntree_end=int(tree_indices.max()) + 1, thread_count=1
            )
            encoded[:, ~is_float] = (leaf_indices[:, tree_indices] >> bit_indices) & 1
        return encoded


def _expand_symmetric_tree(splits: list[_Split], leaf_values: Floats) -> Iterator[Tree]:
    """Yield a complete binary tree for each output, with its nodes in heap order.

    `splits[0]` gives the lowest bit of a leaf's index, so it is the deepest split.
    """
    nodes = np.arange(2 * len(leaf_values) - 1)
    n_split_nodes = len(leaf_values) - 1
    leaf_placeholder = _Split(encoded_column=0, threshold=0, is_missing_left=True)
    splits_by_depth = np.array([*reversed(splits), leaf_placeholder])
    node_depths = np.log2(nodes + 1).astype(np.intp)
    columns, thresholds, is_missing_left = splits_by_depth[node_depths].T
    left_children = np.where(nodes < n_split_nodes, 2 * nodes + 1, -1)
    for output_index, output_values in enumerate(leaf_values.T):
        yield Tree(
            left_children,
            left_children + 1,
            columns,
            thresholds,
            is_missing_left,
            np.append(np.zeros(n_split_nodes), output_values),
            {},
            output_index,
        )

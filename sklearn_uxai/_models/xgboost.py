"""The adapter for XGBoost, whose trees are extracted from the booster's JSON dump."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray
from sklearn.base import is_classifier

from sklearn_uxai._compiled.links import EXPONENTIAL, IDENTITY, LOGISTIC, SOFTMAX, UNKNOWN
from sklearn_uxai._models.adapter import Adapter, make_continued_training_error
from sklearn_uxai._models.fixed import FixedModel
from sklearn_uxai._models.output_type import (
    OutputType,
    SurvivalCurve,
    SurvivalScale,
    get_quantile_type,
)
from sklearn_uxai._models.representations.tree_assembly import Tree, assemble_trees
from sklearn_uxai._models.representations.trees import TreeModel
from sklearn_uxai._models.size_params import PENALTY, SizeParam, select_aliases
from sklearn_uxai._tables import Table, as_table
from sklearn_uxai._tables.arrays import SparseTable
from sklearn_uxai._tables.profile import get_numeric_columns
from sklearn_uxai._typing import Floats, Indices

# The link from margins to predictions, by objective. Any other objective's is unknown.
_OBJECTIVE_LINKS = {
    "reg:squarederror": IDENTITY,
    "reg:squaredlogerror": IDENTITY,
    "reg:pseudohubererror": IDENTITY,
    "reg:absoluteerror": IDENTITY,
    "reg:quantileerror": IDENTITY,
    "reg:expectileerror": IDENTITY,
    "binary:logitraw": IDENTITY,
    "rank:ndcg": IDENTITY,
    "rank:map": IDENTITY,
    "rank:pairwise": IDENTITY,
    "survival:cox": EXPONENTIAL,
    "survival:aft": EXPONENTIAL,
    "binary:logistic": LOGISTIC,
    "reg:logistic": LOGISTIC,
    "multi:softprob": SOFTMAX,
    "multi:softmax": SOFTMAX,
    "count:poisson": EXPONENTIAL,
    "reg:gamma": EXPONENTIAL,
    "reg:tweedie": EXPONENTIAL,
}
# The objectives under which a classifier's `predict_proba` returns no probabilities.
_CLASSIFIER_OUTPUT_TYPES = {"binary:logitraw": OutputType.SCORE, "binary:hinge": OutputType.LABEL}
# The scale of each survival objective.
_SURVIVAL_SCALES = {"survival:cox": SurvivalScale.HAZARD_RATIO, "survival:aft": SurvivalScale.TIME}
# Arrays with an entry for each node are most of the JSON, and NumPy parses them far faster.
_NODE_ARRAY_PATTERN = re.compile(
    rb'"(base_weights|default_left|left_children|loss_changes|parents|right_children|'
    rb'split_conditions|split_indices|split_type|sum_hessian)":\[([^]]*)],'
)


class NativeXGBoost(FixedModel):
    """Wraps a `Booster`. Like `Booster.predict`, it uses every round, even after early stopping."""

    library = "xgboost"
    missing = np.nan

    def get_booster(self) -> Any:
        return self.model

    def predict(self, X: Any, output_margin: bool = False) -> NDArray[Any]:
        if self._is_linear:  # gblinear has no in-place prediction
            matrix = sys.modules["xgboost"].DMatrix(X)
            return self.model.predict(matrix, output_margin=output_margin)
        return self.model.inplace_predict(X, predict_type="margin" if output_margin else "value")

    @cached_property
    def _is_linear(self) -> bool:
        return _get_learner_config(self)["gradient_booster"]["name"] == "gblinear"


# The aliases and defaults are those of XGBoost's parameter reference, for trees.
_SIZE_PARAMS: dict[tuple[str, ...], SizeParam] = {
    ("gamma", "min_split_loss"): PENALTY,
    ("reg_alpha", "alpha"): PENALTY,
    ("reg_lambda", "lambda"): SizeParam(default=1),
    ("min_child_weight",): SizeParam(default=1),
}


class XGBoostAdapter(Adapter):
    """XGBoost's estimators and boosters."""

    needs_class_codes = True
    absent_is_missing = True
    offset_name = "base_margin"

    def wrap_model(self, model: Any) -> FixedModel:
        return NativeXGBoost(model)

    def get_output_type(self, model: Any) -> OutputType:
        if is_classifier(model):
            return _CLASSIFIER_OUTPUT_TYPES.get(model.objective, OutputType.PROBABILITY)
        objective = _get_learner_config(model)["objective"]
        if objective["name"] in ("reg:quantileerror", "reg:expectileerror"):
            (alpha_text,) = re.findall(r"_alpha': '(.*?)'", str(objective))
            return get_quantile_type([float(x) for x in re.findall(r"[\d.eE-]+", alpha_text)])
        if objective["name"].startswith("survival:"):
            return OutputType.RISK
        is_score = objective["name"].startswith(("rank:", "binary:logitraw"))
        is_custom = callable(getattr(model, "objective", None))
        return OutputType.SCORE if is_score or is_custom else OutputType.MEAN

    def get_survival_scale(self, model: Any) -> SurvivalScale | None:
        if isinstance(model, NativeXGBoost):
            return _SURVIVAL_SCALES.get(_get_learner_config(model)["objective"]["name"])
        return _SURVIVAL_SCALES.get(str(getattr(model, "objective", None)))

    def get_survival_curve(
        self, model: Any, time: float, X: Any, estimate_log_baseline: Callable[[Floats], float]
    ) -> SurvivalCurve:
        objective = _get_learner_config(model)["objective"]
        if objective["name"] == "survival:cox":
            margins = self.predict_raw(model, X).astype(np.float64)
            return SurvivalCurve("gumbel", 1.0, estimate_log_baseline(margins))
        # The logarithm of the time is the margin, plus noise of this distribution and scale.
        params = objective["aft_loss_param"]
        distribution = params["aft_loss_distribution"]
        scale = 1 / float(params["aft_loss_distribution_scale"])
        if distribution == "extreme":
            return SurvivalCurve("gumbel", -scale, scale * np.log(time))
        return SurvivalCurve(distribution, scale, -scale * np.log(time))

    def is_early_stopped(self, model: Any) -> bool:
        return model.get_booster().attr("best_iteration") is not None

    def has_training_params(self, model: Any) -> bool:
        # `load_model` restores no hyperparameters. It sets `base_score` to a list; `fit` does not.
        return not isinstance(model.base_score, list)

    def get_refit_params(self, model: Any) -> dict[str, Any]:
        round_count = model.get_booster().num_boosted_rounds()
        max_rounds = model.get_num_boosting_rounds()
        if self.has_training_params(model) and round_count > max_rounds:
            raise make_continued_training_error(round_count, f"n_estimators={max_rounds}")
        if not self.is_early_stopped(model):
            return {} if round_count == max_rounds else {"n_estimators": round_count}
        callbacks = [x for x in model.callbacks or [] if not hasattr(x, "stopping_history")]
        return {
            "n_estimators": int(model.get_booster().attr("best_iteration")) + 1,
            "early_stopping_rounds": None,
            "callbacks": callbacks or None,
        }

    def get_size_params(self, model: Any) -> dict[str, SizeParam]:
        if model.booster == "gblinear":  # its penalties are relative to the number of rows
            return {}
        return select_aliases(model.get_params(), _SIZE_PARAMS)

    def predict_raw(self, model: Any, X: Any) -> NDArray[Any]:
        return model.predict(X, output_margin=True)

    def predict_valid_rows(self, model: Any, rows: Table, raw: bool) -> NDArray[Any]:
        is_booster_output = raw or not is_classifier(model)
        is_tree_estimator = not isinstance(model, NativeXGBoost) and model.booster != "gblinear"
        numbers = None if isinstance(rows, SparseTable) else rows.to_floats()
        if numbers is None or not (is_booster_output and is_tree_estimator):
            return self.predict_outputs(model, rows.native, raw)
        booster = model.get_booster()
        outputs = booster.inplace_predict(
            numbers,
            iteration_range=(0, int(booster.attr("best_iteration") or -1) + 1),
            predict_type="margin" if raw else "value",
            missing=model.missing,
            validate_features=False,
        )
        if outputs.ndim == 1 and hasattr(type(model), "classes_"):
            return np.column_stack([-outputs, outputs])
        return outputs.reshape(len(rows), -1)

    def extract_representation(
        self, model: Any, validation_rows: Any, raw: bool
    ) -> TreeModel | None:
        node_texts: dict[bytes, list[bytes]] = defaultdict(list)
        fragments = _NODE_ARRAY_PATTERN.split(bytes(model.get_booster().save_raw("json")))
        for name, text in zip(fragments[1::3], fragments[2::3], strict=True):
            node_texts[name].append(text)
        learner = json.loads(b"".join(fragments[::3]))["learner"]
        booster = learner["gradient_booster"]
        if booster["name"] == "gblinear":
            return None
        forest = booster.get("gbtree", booster)["model"]
        n_trees = len(forest["trees"])
        if "best_iteration" in learner["attributes"] and not isinstance(model, NativeXGBoost):
            n_trees = forest["iteration_indptr"][int(learner["attributes"]["best_iteration"]) + 1]
        weights = booster.get("weight_drop") or forest.get("weight_drop") or [1.0] * n_trees
        nodes = _parse_nodes(node_texts)
        bounds = [0, *accumulate(int(tree["tree_param"]["num_nodes"]) for tree in forest["trees"])]
        trees: list[Tree] = []
        for i in range(n_trees):
            tree_nodes = _Nodes._make(array[bounds[i] : bounds[i + 1]] for array in nodes)
            trees += _parse_tree(forest["trees"][i], tree_nodes, weights[i], forest["tree_info"][i])
        column_labels = map(_parse_category_labels, forest.get("cats", {}).get("enc", []))
        categories = {column: labels for column, labels in enumerate(column_labels) if labels}
        _check_category_labels(categories, validation_rows)
        link = _OBJECTIVE_LINKS.get(learner["objective"]["name"], UNKNOWN)
        return assemble_trees(trees, partial(_encode_columns, model.missing, categories), link)

    def get_categorical_columns(self, model: Any) -> list[int]:
        feature_types = model.get_booster().feature_types or []
        return [j for j, feature_type in enumerate(feature_types) if feature_type == "c"]

    def reset_offset(self, model: Any) -> None:
        # Without `base_margin`, `predict` adds an intercept that the fit never used. It is
        # stored on the scale of the predictions.
        link = _OBJECTIVE_LINKS.get(_get_learner_config(model)["objective"]["name"], UNKNOWN)
        prediction_at_zero_margin = {LOGISTIC: 0.5, EXPONENTIAL: 1.0}.get(link, 0.0)
        model.set_params(base_score=prediction_at_zero_margin)


def _get_learner_config(model: Any) -> dict[str, Any]:
    return json.loads(model.get_booster().save_config())["learner"]


class _Nodes(NamedTuple):
    """The nodes of one tree, or of all. The first five fields are those of `Tree`."""

    left: Indices
    right: Indices
    column: Indices
    threshold: NDArray[np.float32]
    is_missing_left: Indices
    value: Floats


def _parse_nodes(node_texts: dict[bytes, list[bytes]]) -> _Nodes:
    """Parse all trees' nodes together, given each tree's text for each array."""

    def parse_array(name: bytes, dtype: type = np.intp) -> NDArray[Any]:
        return np.fromstring(b",".join(node_texts[name]), dtype, sep=",")

    conditions = parse_array(b"split_conditions", float).astype(np.float32)
    return _Nodes(
        left=parse_array(b"left_children"),
        right=parse_array(b"right_children"),
        column=parse_array(b"split_indices"),
        threshold=np.nextafter(conditions, np.float32(-np.inf)),  # XGBoost goes left on `<`
        is_missing_left=parse_array(b"default_left"),
        value=conditions.astype(np.float64),
    )


def _parse_tree(
    tree: dict[str, Any], nodes: _Nodes, weight: float, output_index: int
) -> Iterator[Tree]:
    """Yield the tree, once for each output if its leaves hold vectors."""
    left_category_masks = {}
    for node, start, category_count in zip(
        tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True
    ):
        right_categories = tree["categories"][start : start + category_count]
        # The extra last entry applies to all higher codes, which go left.
        left_category_masks[node] = np.ones(max(right_categories, default=0) + 2, bool)
        left_category_masks[node][right_categories] = False
    node_values = nodes.value[:, None]
    leaf_vector_size = int(tree["tree_param"]["size_leaf_vector"])
    if leaf_vector_size > 1:
        leaf_vectors = np.array(tree["leaf_weights"], np.float32).reshape(-1, leaf_vector_size)
        node_values = leaf_vectors[np.where(nodes.left < 0, nodes.right, 0)].astype(np.float64)
    for output_offset, output_values in enumerate(node_values.T * weight):
        yield Tree(*nodes[:5], output_values, left_category_masks, output_index + output_offset)


def _parse_category_labels(encoding: dict[str, Any]) -> list[Any]:
    """Return one column's labels, which are stored as numbers or as UTF-8 bytes with offsets."""
    values = encoding.get("utf8_bytes", encoding.get("values", []))  # renamed for strings in 3.5
    if "offsets" not in encoding:
        return list(values)
    label_bytes = np.array(values).astype(np.uint8).tobytes()
    return [
        label_bytes[start:end].decode(errors="replace")
        for start, end in pairwise(encoding["offsets"])
    ]


def _check_category_labels(categories: dict[int, list[Any]], validation_rows: Any) -> None:
    """Raise on truncated labels. XGBoost 3.2 stores bytes, but counts offsets in characters."""
    if not as_table(validation_rows).names:
        return
    for column, labels in categories.items():
        if all(str(label).isascii() for label in labels):
            continue
        frame_labels = set(nw.from_native(validation_rows)[:, column].cat.get_categories())
        if unknown_labels := [label for label in labels if label not in frame_labels]:
            raise ValueError(
                f"it stores non-ASCII labels for column {column}, and {unknown_labels[0]!r} is not "
                "a category of that column in X"
            )


def _encode_columns(
    missing_value: float, categories: dict[int, list[Any]], X: Any, columns: Indices
) -> NDArray[np.float32]:
    """Return the values that the trees compare with their thresholds."""
    is_frame = as_table(X).names is not None  # an array holds codes already
    values = get_numeric_columns(
        X, columns, absent_value=np.nan, categories=categories if is_frame else None
    )
    rounded_values = values.astype(np.float32)
    rounded_values[rounded_values == np.float32(missing_value)] = np.nan
    return rounded_values

"""Extracts scikit-learn's trees, forests and boosted trees."""

from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import ensemble
from sklearn.base import ClassifierMixin, is_classifier
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from sklearn_uxai._compiled.links import (
    EXPONENTIAL,
    IDENTITY,
    LOGISTIC,
    NEGATIVE_EXPONENTIAL,
    SOFTMAX,
)
from sklearn_uxai._models.representations.tree_assembly import Tree, assemble_trees, unpack_bitset
from sklearn_uxai._models.representations.trees import ColumnSelector, TreeModel
from sklearn_uxai._tables.profile import get_numeric_columns
from sklearn_uxai._typing import Floats, Indices, Mask

# Ensembles whose output is the mean of their trees' outputs.
_FOREST_TYPES = (
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
)
# Boosting that stores its trees as `DecisionTreeRegressor` instances.
_BOOSTING_TYPES = (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor)
# Boosting that stores its trees as arrays of node records.
_HISTOGRAM_BOOSTING_TYPES = (
    ensemble.HistGradientBoostingClassifier,
    ensemble.HistGradientBoostingRegressor,
)
# The `split_kind` of a categorical split that stores a bitset. The other kind stores a hash seed.
_BITSET_SPLIT = 1


def extract_representation(model: Any) -> TreeModel | None:
    """Return the model's trees, or None if it is not made of trees alone."""
    if isinstance(model, _HISTOGRAM_BOOSTING_TYPES):
        return _extract_histogram_boosting(model)
    encode_columns = partial(encode_as_float32, model)
    if isinstance(model, (DecisionTreeClassifier, DecisionTreeRegressor, *_FOREST_TYPES)):
        estimators = model.estimators_ if isinstance(model, _FOREST_TYPES) else [model]
        trees = [extract_tree(estimator) for estimator in estimators]
        return assemble_trees(trees, encode_columns, IDENTITY, leaf_multiplier=1 / len(trees))
    if isinstance(model, _BOOSTING_TYPES) and model.init in (None, "zero"):
        trees = [
            extract_tree(estimator, output_index)
            for (_, output_index), estimator in np.ndenumerate(model.estimators_)
        ]
        link = _get_boosting_link(model)
        scale = 2.0 if model.loss == "exponential" else 1.0  # its margin is half the log-odds
        return assemble_trees(
            trees, encode_columns, link, scale, leaf_multiplier=model.learning_rate
        )
    if isinstance(model, ensemble.IsolationForest):
        return _extract_isolation_forest(model, encode_columns)
    if isinstance(model, ensemble.AdaBoostClassifier):
        return _extract_adaboost(model, encode_columns)
    return None


def extract_multilabel_forest(model: Any) -> TreeModel | None:
    """Return a tree or a forest whose leaves hold each label's probability, or else None."""
    if not isinstance(model, (DecisionTreeClassifier, *_FOREST_TYPES)):
        return None
    # The positive class is each label's last, unless training never had it.
    class_indices = [len(classes) - 1 for classes in model.classes_]
    has_positives = np.array([classes[-1] == 1 for classes in model.classes_])
    labels = np.arange(len(class_indices))
    trees = [
        extract_tree(x)._replace(value=x.tree_.value[:, labels, class_indices] * has_positives)
        for x in getattr(model, "estimators_", [model])
    ]
    encode_columns = partial(encode_as_float32, model)
    return assemble_trees(trees, encode_columns, IDENTITY, leaf_multiplier=1 / len(trees))


def _has_categorical_splits(model: Any) -> bool:
    """Return whether a tree or a forest takes categories, as it can from scikit-learn 1.10."""
    return getattr(model, "is_categorical_", None) is not None


def read_fitted_bytes(model: Any) -> bytes | None:
    """Return the nodes of a histogram boosting model, or None for another model."""
    if not isinstance(model, _HISTOGRAM_BOOSTING_TYPES):
        return None
    predictors = list(chain.from_iterable(model._predictors))
    category_bitsets = [x.raw_left_cat_bitsets for x in predictors if len(x.raw_left_cat_bitsets)]
    baseline = model._baseline_prediction.tobytes()
    return b"".join([baseline, *(x.nodes for x in predictors), *category_bitsets])


def predict_forest(model: Any, X: Any) -> Floats | None:
    """Return a forest's outputs, without checking `X` for each tree, or None for another model."""
    if not isinstance(model, _FOREST_TYPES):
        return None
    rows = encode_as_float32(model, X, np.arange(X.shape[1]))
    leaf_values = [estimator.tree_.predict(rows) for estimator in model.estimators_]
    return np.mean(leaf_values, axis=0).reshape(len(rows), -1)


def _compute_mean_path_length(row_counts: Any) -> Floats:
    """Return the expected depth at which a random tree isolates one of `row_counts` rows."""
    counts = np.maximum(row_counts, 2)
    lengths = 2 * (np.log(counts - 1) + np.euler_gamma) - 2 * (counts - 1) / counts
    return np.where(row_counts <= 2, row_counts - 1, lengths)


def _extract_isolation_forest(model: Any, encode_columns: ColumnSelector) -> TreeModel:
    """Extract the score `-2 ** -(mean path length / its expectation)`."""
    trees = []
    for estimator, columns in zip(model.estimators_, model.estimators_features_, strict=True):
        nodes = estimator.tree_
        tree = extract_tree(estimator)
        if len(columns) < model.n_features_in_:
            tree = tree._replace(column=columns[nodes.feature.clip(min=0)])
        depths = nodes.compute_node_depths() - 1
        trees.append(tree._replace(value=depths + _compute_mean_path_length(nodes.n_node_samples)))
    expected_length = max(float(_compute_mean_path_length(model.max_samples_)), 1)
    multiplier = -np.log(2) / (len(trees) * expected_length)
    return assemble_trees(trees, encode_columns, NEGATIVE_EXPONENTIAL, leaf_multiplier=multiplier)


def _extract_adaboost(model: Any, encode_columns: ColumnSelector) -> TreeModel | None:
    """Extract the margins: a tree's weight for its class, and an equal share against each other."""
    if any(type(estimator) is not DecisionTreeClassifier for estimator in model.estimators_):
        return None
    n_classes = len(model.classes_)
    weights = model.estimator_weights_ / model.estimator_weights_.sum()
    trees = []
    for estimator, weight in zip(model.estimators_, weights, strict=False):  # it may stop early
        tree = extract_tree(estimator)
        is_predicted = tree.value.argmax(axis=1) == np.arange(n_classes)[:, None]
        votes = np.where(is_predicted, weight, -weight / (n_classes - 1))
        margins = [votes[1] - votes[0]] if n_classes == 2 else votes
        trees += [tree._replace(value=values, output=i) for i, values in enumerate(margins)]
    return assemble_trees(trees, encode_columns, _get_boosting_link(model), 1 / (n_classes - 1))


def _get_boosting_link(model: Any) -> int:
    if is_classifier(model):
        return LOGISTIC if len(model.classes_) == 2 else SOFTMAX
    return EXPONENTIAL if model.loss in ("poisson", "gamma") else IDENTITY


def extract_tree(estimator: Any, output_index: int = 0) -> Tree:
    """Return the nodes of an estimator that has a `tree_`."""
    tree = estimator.tree_
    left_category_masks = {}
    if _has_categorical_splits(estimator):
        split_kinds = tree.split_kind
        bitsets = tree._left_cat_bitset
        columns = tree.feature
        for node in np.flatnonzero(split_kinds > 0):
            if split_kinds[node] == _BITSET_SPLIT:
                left_category_masks[node] = unpack_bitset(bitsets[node])
            else:
                n_categories = tree._n_categories[columns[node]]
                left_category_masks[node] = _hash_categories(bitsets[node, 0], n_categories)
    return Tree(
        tree.children_left,
        tree.children_right,
        tree.feature,
        tree.threshold,
        tree.missing_go_to_left,
        tree.value[:, 0] if isinstance(estimator, ClassifierMixin) else tree.value[:, :, 0],
        left_category_masks,
        output_index,
    )


def _hash_categories(seed: np.uint32, n_categories: int) -> Mask:
    """Mark the codes that go left in an extra tree: the low bit of Wellons' "lowbias32" hash."""
    hashes = np.arange(n_categories + 1, dtype=np.uint32) ^ seed
    for shift, multiplier in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        hashes = (hashes ^ (hashes >> shift)) * np.uint32(multiplier)
    return ((hashes ^ (hashes >> 16)) & 1).astype(bool)


def encode_as_float32(model: Any, X: Any, columns: Indices) -> NDArray[np.float32]:
    """Return the values that the trees compare with their thresholds."""
    if _has_categorical_splits(model):
        X = model._preprocess_X(X, reset=False)
    return get_numeric_columns(X, columns).astype(np.float32)


def _extract_histogram_boosting(model: Any) -> TreeModel:
    # The model reorders its input so that the categorical columns come first.
    reordered_to_input = np.arange(model.n_features_in_)
    if model.is_categorical_ is not None:
        reordered_to_input = np.argsort(~model.is_categorical_, kind="stable")
    trees = []
    for predictors in model._predictors:
        for output_index, predictor in enumerate(predictors):
            nodes = predictor.nodes
            left_category_masks = {
                node: unpack_bitset(predictor.raw_left_cat_bitsets[nodes["bitset_idx"][node]])
                for node in np.flatnonzero(nodes["is_categorical"])
            }
            trees.append(
                Tree(
                    np.where(nodes["is_leaf"], -1, nodes["left"].astype(np.intp)),
                    nodes["right"],
                    reordered_to_input[nodes["feature_idx"]],
                    nodes["num_threshold"],
                    nodes["missing_go_to_left"],
                    nodes["value"],
                    left_category_masks,
                    output_index,
                )
            )
    encode_columns = partial(_encode_reordered_columns, model, np.argsort(reordered_to_input))
    return assemble_trees(trees, encode_columns, _get_boosting_link(model))


def _encode_reordered_columns(
    model: Any, input_to_reordered: Indices, X: Any, columns: Indices
) -> Floats:
    if model.is_categorical_ is None:
        return get_numeric_columns(X, columns)
    return np.asarray(model._preprocess_X(X, reset=False))[:, input_to_reordered[columns]]

"""The adapter for interpret's explainable boosting machines (EBMs).

An EBM's margin is its intercept plus one table entry for each term. A term's table has an axis for
each of its features, on which index 0 is the bin of missing values and the last index that of
unseen ones. The library bins the rows here too, through `eval_terms`, so that every dtype and
container is read as `predict` reads it.
"""

from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sklearn_uxai._compiled.links import EXPONENTIAL, IDENTITY, LOGISTIC, SOFTMAX, UNKNOWN
from sklearn_uxai._models.representations.additive import AdditiveModel
from sklearn_uxai._models.representations.base import Representation
from sklearn_uxai._models.representations.lookup_trees import build_lookup_tree
from sklearn_uxai._models.representations.tree_assembly import assemble_trees
from sklearn_uxai._models.representations.trees import TreeModel
from sklearn_uxai._models.scikit_learn.adapter import ScikitLearnAdapter
from sklearn_uxai._tables import as_table
from sklearn_uxai._tables.pandas_frames import PandasTable
from sklearn_uxai._typing import Floats, Indices

# The link of each value of `link_`.
_LINKS = {"identity": IDENTITY, "log": EXPONENTIAL, "logit": LOGISTIC, "mlogit": SOFTMAX}


class InterpretAdapter(ScikitLearnAdapter):
    """interpret's models, of which the EBMs are extracted, differentially private ones included."""

    offset_name = "init_score"

    def has_validation_split(self, model: Any) -> bool:
        return bool(getattr(model, "validation_size", True))

    def predict_raw(self, model: Any, X: Any) -> NDArray[Any]:
        if getattr(model, "link_", None) == "log":
            return np.log(model.predict(X))
        return super().predict_raw(model, X)

    def extract_representation(
        self, model: Any, validation_rows: Any, raw: bool
    ) -> Representation | None:
        if not getattr(model, "term_features_", None):
            return None
        columns = _find_input_columns(model, validation_rows)
        link = _LINKS.get(model.link_, UNKNOWN)
        if all(len(features) == 1 for features in model.term_features_):
            return _extract_additive_model(model, columns, link)
        return _extract_tree_model(model, columns, link)

    def get_categorical_columns(self, model: Any) -> list[int]:
        feature_types = getattr(model, "feature_types_in_", [])
        return [j for j, name in enumerate(feature_types) if name in ("nominal", "ordinal")]


class _Binning(NamedTuple):
    """The common refinement of a feature's binnings, of which pairs use a coarser one.

    Attributes
    ----------
    bins : ndarray or dict
        The cuts of a continuous feature, or the bin of each category, as in `bins_`.
    level_indices : list of ndarray
        For each of the feature's binnings, the table index of each refined bin.
    """

    bins: Floats | dict[str, int]
    level_indices: list[Indices]


def _refine_binnings(levels: list[Any]) -> _Binning:
    """Return the refinement of one feature's entry in `bins_`."""
    bins: Floats | dict[str, int]
    if isinstance(levels[0], dict):
        categories = dict.fromkeys(category for level in levels for category in level)
        bins = {category: index for index, category in enumerate(categories, start=1)}
        indices = [[level.get(category, -1) for category in bins] for level in levels]
    else:
        bins = np.unique(np.concatenate(levels))
        # A bin includes its lower cut.
        indices = [[1, *(1 + np.searchsorted(cuts, bins, side="right"))] for cuts in levels]
    return _Binning(bins, [np.array([0, *x, -1], np.intp) for x in indices])


def _find_input_columns(model: Any, rows: Any) -> list[int]:
    """Return each feature's column: by name in a pandas frame that has all names, else by index."""
    table = as_table(rows)
    if isinstance(table, PandasTable):
        name_to_column = {str(name): j for j, name in enumerate(table.names)}
        if all(name in name_to_column for name in model.feature_names_in_):
            return [name_to_column[name] for name in model.feature_names_in_]
    return list(range(len(model.feature_names_in_)))


def _get_score_tables(model: Any) -> list[Floats]:
    """Return a copy of each term's table, with a last axis for the margins."""
    return [
        np.array(scores, np.float64).reshape(*scores.shape[: len(features)], -1)
        for features, scores in zip(model.term_features_, model.term_scores_, strict=True)
    ]


def _extract_additive_model(model: Any, columns: list[int], link: int) -> AdditiveModel:
    """Return a model of main effects, with a basis function for each term and margin."""
    snapshot = copy(model)
    snapshot.term_features_ = list(model.term_features_)
    snapshot.term_scores_ = [scores.copy() for scores in model.term_scores_]
    margin_count = np.size(model.intercept_)
    term_columns = [columns[feature] for (feature,) in model.term_features_]
    return AdditiveModel(
        np.tile(np.eye(margin_count), len(term_columns)),
        np.repeat(term_columns, margin_count),
        link,
        evaluate_basis=partial(_evaluate_terms, snapshot),
    )


def _evaluate_terms(model: Any, X: Any) -> Floats:
    scores = model.eval_terms(X)
    return scores.reshape(len(scores), np.prod(scores.shape[1:]))


def _extract_tree_model(model: Any, columns: list[int], link: int) -> TreeModel:
    """Return a tree for each term and margin, which splits on the indices of refined bins."""
    used_features = sorted({j for features in model.term_features_ for j in features})
    binnings = {j: _refine_binnings(model.bins_[j]) for j in used_features}
    trees = []
    for features, table in zip(model.term_features_, _get_score_tables(model), strict=True):
        table_indices = []
        bin_starts = []
        for j in features:
            # A term of k features uses the k-th binning, or the last if there are fewer.
            indices = binnings[j].level_indices[: len(features)][-1]
            bin_starts.append(np.flatnonzero(np.append(True, np.diff(indices))))
            table_indices.append(indices[bin_starts[-1]])
        cells = table[np.ix_(*table_indices)]
        term_columns = [columns[j] for j in features]
        trees += [
            build_lookup_tree(cells[..., margin], term_columns, bin_starts, margin)
            for margin in range(cells.shape[-1])
        ]

    # The terms of this copy are the bin indices of the columns that the trees split on.
    binner = copy(model)
    tree_model = assemble_trees(trees, lambda X, _: binner.eval_terms(X), link)
    column_to_feature = {columns[j]: j for j in used_features}
    # If every table is constant, the one column is arbitrary.
    split_features = [column_to_feature.get(j, used_features[0]) for j in tree_model.columns]
    binner.intercept_ = 0.0
    binner.bins_ = [[binnings[j].bins] if j in binnings else [] for j in range(len(model.bins_))]
    binner.term_features_ = [(j,) for j in split_features]
    binner.term_scores_ = [
        np.arange(len(binnings[j].level_indices[0]), dtype=np.float64) for j in split_features
    ]
    return tree_model

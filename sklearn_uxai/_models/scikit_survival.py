"""The adapter for scikit-survival, whose `predict` returns a risk score or a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import _safe_indexing

from sklearn_uxai._compiled.links import EXPONENTIAL, IDENTITY
from sklearn_uxai._models.adapter import count_rows
from sklearn_uxai._models.output_type import SurvivalCurve, SurvivalScale
from sklearn_uxai._models.representations.base import Representation
from sklearn_uxai._models.representations.linear import LinearModel
from sklearn_uxai._models.representations.tree_assembly import assemble_trees
from sklearn_uxai._models.representations.trees import TreeModel
from sklearn_uxai._models.scikit_learn.adapter import ScikitLearnAdapter
from sklearn_uxai._models.scikit_learn.trees import encode_as_float32, extract_tree
from sklearn_uxai._models.size_params import PENALTY, SizeParam
from sklearn_uxai._typing import Floats, Indices

# Classes are matched by name, so that the library is never imported.
_FOREST_NAMES = {"RandomSurvivalForest", "ExtraSurvivalTrees"}
_COX_NAMES = {"CoxPHSurvivalAnalysis", "CoxnetSurvivalAnalysis"}
# A forest's own methods build a curve over all training times for each row and tree. For more rows
# than this, it is faster to read only the leaves that they reach.
_MAX_LIBRARY_ROWS = 16

# Returns the output of some nodes of a survival tree.
_NodeReader = Callable[[Any, Indices | slice], Floats]


def _has_class(model: Any, names: set[str]) -> bool:
    return not names.isdisjoint(cls.__name__ for cls in type(model).__mro__)


def is_survival_forest(model: Any) -> bool:
    """Return whether a model is a survival tree, or a forest of them."""
    return _has_class(model, {*_FOREST_NAMES, "SurvivalTree"})


class ScikitSurvivalAdapter(ScikitLearnAdapter):
    """scikit-survival's models. Its Cox models, trees, forests and boosting are extracted."""

    def get_survival_scale(self, model: Any) -> SurvivalScale | None:
        if not hasattr(model, "predict"):
            return None
        loss = getattr(model, "loss", None)
        if loss == "coxph" or _has_class(model, _COX_NAMES):
            return SurvivalScale.LOG_HAZARD
        is_regression = loss or getattr(model, "rank_ratio", 1) < 1
        if is_regression or _has_class(model, {"IPCRidge"}):
            return SurvivalScale.TIME
        return SurvivalScale.RISK_SCORE

    def get_size_params(self, model: Any) -> dict[str, SizeParam]:
        size_params = super().get_size_params(model)
        is_penalized = _has_class(model, {"CoxPHSurvivalAnalysis"})
        return size_params | {"alpha": PENALTY} if is_penalized else size_params

    def predict(self, model: Any, X: Any) -> NDArray[Any]:
        return self._predict_by_leaves(model, X, model.predict, _read_risks)

    def predict_raw(self, model: Any, X: Any) -> NDArray[Any]:
        predictions = self.predict(model, X)
        is_time = self.get_survival_scale(model) is SurvivalScale.TIME
        return np.log(predictions) if is_time else predictions

    def predict_survival(self, model: Any, X: Any, time: float) -> Floats:
        is_time = self.get_survival_scale(model) is SurvivalScale.TIME
        if is_time or not hasattr(model, "predict_survival_function"):
            return super().predict_survival(model, X, time)
        time_index = _find_time_index(model, time)

        def predict_with_library(rows: Any) -> Floats:
            curves = model.predict_survival_function(rows, return_array=True)
            return curves[:, time_index] if time_index >= 0 else np.ones(len(curves))

        read_nodes = partial(_read_survival, time_index)
        return self._predict_by_leaves(model, X, predict_with_library, read_nodes)

    def _predict_by_leaves(
        self, model: Any, X: Any, predict: Callable[[Any], Floats], read_nodes: _NodeReader
    ) -> Floats:
        """Return `predict(X)`. A forest's leaves give it, if they agree on the first row."""
        is_forest = _has_class(model, _FOREST_NAMES) and self.uses_library_predict(model)
        if not is_forest or count_rows(X) <= _MAX_LIBRARY_ROWS:
            return predict(X)
        expected = predict(_safe_indexing(X, [0]))
        outputs = np.zeros(count_rows(X))
        for tree, leaves in zip(model.estimators_, model.apply(X).T, strict=True):
            distinct_leaves, inverse = np.unique(leaves, return_inverse=True)
            outputs += read_nodes(tree, distinct_leaves)[inverse] / len(model.estimators_)
        return outputs if np.allclose(outputs[:1], expected) else predict(X)

    def get_survival_curve(
        self, model: Any, time: float, X: Any, estimate_log_baseline: Callable[[Floats], float]
    ) -> SurvivalCurve | None:
        is_proportional = self.get_survival_scale(model) is SurvivalScale.LOG_HAZARD
        if not (is_proportional and self.uses_library_predict(model)):
            return None
        margins = model.predict(X)
        # The median row's hazard neither overflows nor underflows.
        row_index = np.argsort(margins)[len(margins) // 2]
        row = _safe_indexing(X, [row_index])
        (hazards,) = model.predict_cumulative_hazard_function(row, return_array=True)
        time_index = _find_time_index(model, time)
        with np.errstate(divide="ignore"):
            log_hazard = np.log(hazards[time_index] if time_index >= 0 else 0.0)
        return SurvivalCurve("gumbel", 1.0, float(log_hazard - margins[row_index]))

    def extract_survival(self, model: Any, time: float) -> TreeModel | None:
        return _extract_forest(model, partial(_read_survival, _find_time_index(model, time)))

    def extract_representation(
        self, model: Any, validation_rows: Any, raw: bool
    ) -> Representation | None:
        link = EXPONENTIAL if self.get_survival_scale(model) is SurvivalScale.TIME else IDENTITY
        if _has_class(model, {"GradientBoostingSurvivalAnalysis"}):
            trees = [extract_tree(estimator) for estimator in model.estimators_[:, 0]]
            dropout_scales = getattr(model, "_scale", np.ones(len(trees)))
            trees = [x._replace(value=x.value * dropout_scales[i]) for i, x in enumerate(trees)]
            encode_columns = partial(encode_as_float32, model)
            return assemble_trees(trees, encode_columns, link, leaf_multiplier=model.learning_rate)
        if _has_class(model, {"CoxnetSurvivalAnalysis"}):  # it predicts with its last penalty
            coefficients = model.coef_[:, -1]
        elif _has_class(model, {"ComponentwiseGradientBoostingSurvivalAnalysis"}):
            coefficients = model.coef_[1:]  # the first is the intercept
        elif _has_class(model, {"CoxPHSurvivalAnalysis", "IPCRidge"}):
            coefficients = model.coef_
        else:
            return _extract_forest(model, _read_risks)
        return LinearModel.from_coefficients(coefficients, link)


def _find_time_index(model: Any, time: float) -> int:
    """Return the index of the model's last training time up to `time`, or -1."""
    return int(np.searchsorted(model.unique_times_, time, side="right")) - 1


def _read_risks(tree: Any, nodes: Indices | slice) -> Floats:
    """Return the nodes' cumulative hazards, summed over the event times."""
    hazards = tree.tree_.value[nodes, :, 0]
    return hazards[:, 0] if tree.low_memory else hazards @ tree.is_event_time_


def _read_survival(time_index: int, tree: Any, nodes: Indices | slice) -> Floats:
    probabilities = tree.tree_.value[nodes, time_index, 1]
    return probabilities if time_index >= 0 else np.ones_like(probabilities)


def _extract_forest(model: Any, read_nodes: _NodeReader) -> TreeModel | None:
    if not is_survival_forest(model):
        return None
    trees = [
        extract_tree(estimator)._replace(value=read_nodes(estimator, slice(None)))
        for estimator in getattr(model, "estimators_", [model])
    ]
    encode_columns = partial(encode_as_float32, model)
    return assemble_trees(trees, encode_columns, IDENTITY, leaf_multiplier=1 / len(trees))
